"""The command line, and the user's own parts through it and through Python."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
import torch
import yaml
from gymnasium import spaces
from helpers import (
    BEST,
    LAST,
    RUN,
    assert_same_run,
    cli,
    curves,
    fit,
    mean_return,
    quiet_fit,
    saved,
    small,
    small_flags,
)
from torch import nn
from toy_envs import Counter, Recall

from rl_lightning import load_policy
from rl_lightning.errors import CheckpointError
from rl_lightning.launch.configs import shipped_configs


def printed_config(capsys, *flags):
    cli("fit", *flags, "--seed_everything=0", "--print_config")
    return yaml.safe_load(capsys.readouterr().out)


def test_fit_with_no_arguments_solves_cartpole_and_test_scores_it(capsys):
    cli("fit", "--seed_everything=0")
    assert "ompil" not in capsys.readouterr().out
    assert mean_return(load_policy(BEST), "CartPole-v1") >= 475
    files = sorted(Path().rglob("*"))
    cli("test", "--ckpt_path", BEST, "--model.n_eval_episodes", "30")
    pattern = (
        r"over 30 episodes: mean (\S+), standard deviation \S+, 95% confidence interval \S+ to"
    )
    assert float(re.search(pattern, capsys.readouterr().out)[1]) >= 475
    assert sorted(Path().rglob("*")) == files


@pytest.mark.parametrize(
    ("config", "steps"), [("dqn/cartpole", 12_000), ("reinforce/cartpole", 60_000)]
)
def test_the_other_algorithms_learn_cartpole(config, steps):
    flags = [f"--model.total_timesteps={steps}", "--model.compile=false", "--seed_everything=0"]
    cli("fit", "--config", config, *flags)
    assert mean_return(load_policy(BEST), "CartPole-v1", 10) >= 150  # A random policy gets 22.


@pytest.mark.parametrize("name", shipped_configs())
@pytest.mark.lowest
def test_every_shipped_config_starts(name, capsys):
    brief = [
        "--model.n_eval_episodes=1",
        "--model.max_eval_episode_steps=20",
        "--model.compile=false",
    ]
    if name in ("sac/fetchreach", "sac/parking"):  # Their packages are not among ours.
        brief += ["--model.env=test_hindsight:Walk", "--model.env_kwargs.continuous=true"]
    if "atari" in name or "pong" in name:
        brief += [
            "--model.n_envs=1",
            "--model.buffer_size=1000" if "dqn" in name else "--model.n_steps=8",
        ]
    cli("fit", "--config", name, "--trainer.fast_dev_run=true", *brief)
    assert f"{name.partition('/')[0]}module on" in capsys.readouterr().out.lower()
    cli("configs")
    assert name in capsys.readouterr().out.split()


def test_the_saved_config_repeats_a_run_with_a_drawn_seed():
    for root in (".", "other"):
        cli("fit", *small_flags("dqn"), f"--trainer.default_root_dir={root}")
    with pytest.raises(AssertionError):
        assert_same_run(RUN, "other" / RUN)
    cli("fit", "--config", RUN / "config.yaml")
    assert_same_run(RUN, RUN.with_name("version_1"))


def test_flags_beat_configs_wherever_they_stand(capsys):
    Path("more.yaml").write_text(
        "model: {gamma: 0.5, tau: 0.5}\ntrainer: {max_steps: 5, devices: 1}"
    )
    config = printed_config(
        capsys,
        "--model.init_args.gamma=0.25",
        "--trainer.max_steps",
        "7",
        "--config",
        "dqn/cartpole",
        "-c",
        "more.yaml",
        "--model.learning_rate.end=1e-5",
    )
    options = config["model"]["init_args"]
    assert (options["gamma"], options["tau"], options["loss"]) == (0.25, 0.5, "mse")
    assert (options["learning_rate"]["start"], options["learning_rate"]["end"]) == (2e-3, 1e-5)
    assert config["trainer"] == {"max_steps": 7, "devices": 1}
    assert not Path("lightning_logs").exists()


@pytest.mark.parametrize("rate", ["1e-4", "lin_1e-4", "{start: 1e-4, end: 0}"])
def test_a_flag_for_a_schedules_end_keeps_its_start(rate, capsys):
    ending = "--model.learning_rate.end=1e-6"
    flags = small_flags("ppo", learning_rate=rate, total_timesteps=32)
    configs = [printed_config(capsys, *flags, ending)]
    cli("fit", *flags, "--seed_everything=0")
    capsys.readouterr()
    configs.append(printed_config(capsys, f"--ckpt_path={LAST}", ending))
    for config in configs:
        schedule = config["model"]["init_args"]["learning_rate"]
        assert (schedule["start"], schedule["end"]) == (1e-4, 1e-6)


def test_naming_an_environment_leaves_cartpoles_settings_out(capsys):
    options = printed_config(capsys, "--model.env=Acrobot")["model"]["init_args"]
    assert (options["total_timesteps"], options["n_envs"]) == (100_000, 8)


CLEAN = """\
model:
  class_path: DQNModule
  init_args:
    total_timesteps: 1000000
    buffer_size: 250000
    learning_starts: 100
    learning_rate: 0.0003
    net_arch: [64]
    layer_norm: true
trainer:
  max_steps: 10000
"""


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("1000000", "1e6")
        .replace("250000", "2.5e5")
        .replace("10000\n", "1e4\n")
        .encode(),
        CLEAN.replace("1000000", "1_000_000").replace("0.0003", "3e-4").encode(),
        CLEAN.replace("1000000", "1000000.0").replace("0.0003", "'3E-4'").encode(),
        CLEAN.replace("1000000", "'1e6'").replace(": 100\n", ": 0100\n").encode(),
        CLEAN.replace("[64]", "64").replace("true", "yes").encode(),
        CLEAN.replace("DQNModule", "rl_lightning.DQNModule")
        .replace("  init_args:\n", "")
        .replace("    ", "  ")
        .encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
    ids=range(8),
)
def test_configs_as_people_write_them(text, capsys):
    Path("clean.yaml").write_text(CLEAN)
    Path("my config é.yaml").write_bytes(text)
    expected = printed_config(capsys, "--config", "clean.yaml")
    assert printed_config(capsys, "--config", "my config é.yaml") == expected


def test_numbers_in_flags(capsys):
    config = printed_config(capsys, "--model.total_timesteps=2e5", "--trainer.max_steps", "1e3")
    assert (config["model"]["init_args"]["total_timesteps"], config["trainer"]["max_steps"]) == (
        200_000,
        1000,
    )


def test_help_lists_the_chosen_algorithms_options(capsys):
    cli("fit", "--model", "DQNModule", "--help")
    printed = capsys.readouterr().out
    assert re.search(r"--model.train_freq 4\n +Steps of each environment", printed)
    assert re.search(r"--model.activation relu\n +relu, tanh", printed)


@pytest.mark.parametrize("command", ["", "plot", "record", "export", "seeds", "tune", "configs"])
def test_help_imports_no_torch(command):
    words = [sys.executable, "-X", "importtime", "-m", "rl_lightning", *command.split(), "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    assert f"usage: python -m rl_lightning {command}" in result.stdout
    assert "torch" not in result.stderr


OWN_PARTS = """
import gymnasium, lightning, pathlib, torch, toy_envs, rl_lightning

gymnasium.register("Own-v0", toy_envs.Counter)

def make(length): return toy_envs.Counter(length)

class Bonus(gymnasium.RewardWrapper):
    def __init__(self, env, bonus):
        super().__init__(env)
        self.bonus = bonus
    def reward(self, reward): return reward + self.bonus

def encoder(space, width): return torch.nn.Linear(space.shape[0], width)

class Note(lightning.Callback):
    def on_train_end(self, *_): pathlib.Path("noted").touch()

class Weighted(rl_lightning.PPOModule):
    def __init__(self, env, *, weight=1.0, **options):
        super().__init__(env, **options)
        self.weight = weight
    def loss(self, batch):
        loss = super().loss(batch)
        return loss._replace(diagnostics={**loss.diagnostics, "weight": torch.tensor(self.weight)})
"""
OWN_CONFIG = """
model:
  class_path: own_parts:Weighted
  init_args:
    env: own_parts:{env}
    env_kwargs: {{length: 4}}
    wrappers: [{{class_path: own_parts.Bonus, init_args: {{bonus: 0.5}}}}]
    encoder: {{class_path: own_parts:encoder, init_args: {{width: 5}}}}
    optimizer: {{class_path: torch.optim.SGD, init_args: {{momentum: 0.75}}}}
    info_keys: [success]
    weight: 2.5
    n_steps: 8
    total_timesteps: 128
    eval_freq: 64
trainer:
  callbacks: [{{class_path: own_parts.Note}}]
"""


@pytest.mark.parametrize("env", ["Own-v0", "make"])
def test_own_parts_from_the_working_directory(env):
    Path("own_parts.py").write_text(OWN_PARTS)
    Path("own.yaml").write_text(OWN_CONFIG.format(env=env))
    script = Path(sys.executable).with_name("rl-lightning")
    subprocess.run([script, "fit", "--config=own.yaml", "--trainer.max_epochs=1"], check=True)
    Path("noted").unlink()
    subprocess.run([script, "fit", "--ckpt_path", LAST, "--trust"], check=True)
    assert (
        curves()["train/episode_return"] == curves()["eval/episode_return"] == [(64, 6), (128, 6)]
    )
    assert curves()["train/success"] == [(64, 1), (128, 1)]
    assert curves()["train/weight"] == [(64, 2.5), (128, 2.5)]
    assert saved()["state_dict"]["policy.encoder.custom.weight"].shape == (5, 1)
    assert saved()["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.75
    assert Path("noted").exists()


def test_an_encoder_gets_prepared_tensors_in_the_shape_of_the_space():
    class Encoder(nn.Module):
        def __init__(self, space):
            super().__init__()
            assert isinstance(space, spaces.Dict)
            self.layer = nn.Linear(space["cue"].shape[0] + space["clock"].shape[0], 6)

        def forward(self, observation):
            assert (observation["cue"].sum(1) == 1).all()
            return self.layer(torch.cat([observation["cue"], observation["clock"]], 1))

    module = fit(small("ppo", Recall, encoder=Encoder, total_timesteps=100))
    with pytest.raises(CheckpointError, match="Pass it as encoder="):
        load_policy(BEST, trust=True)
    observation = {"cue": 1, "clock": [0]}
    assert load_policy(BEST, encoder=Encoder).value(observation) == module.policy.value(observation)
    with pytest.raises(SystemExit, match=r"encoder=<Python object .*Give encoder again"):
        cli("test", "--ckpt_path", BEST)


def test_wrappers_and_tuple_arguments_from_python():
    def make(size):
        assert size == (2, 3)
        return Counter(-1)

    limit = functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=4)
    module = quiet_fit(small("reinforce", make, env_kwargs={"size": (2, 3)}, wrappers=[limit]))
    assert set(module.progress.recent_scores) == {module.progress.last_evaluation} == {4}


def test_parts_with_arguments_come_back_from_the_checkpoint_and_the_config():
    reshape = functools.partial(gymnasium.wrappers.ReshapeObservation, shape=(2, 2))
    env = functools.partial(gymnasium.make, id="CartPole-v1")
    fit(small("ppo", env, wrappers=[reshape]), max_epochs=1)
    cli("test", "--ckpt_path", BEST, "--trust")
    cli("fit", "--ckpt_path", LAST, "--config", RUN / "config.yaml")
    assert saved()["state_dict"]["policy.encoder.preparations.0.normalizer.shift"].shape == (2, 2)


def test_a_class_among_arguments_is_not_saved_as_text():
    fit(small("ppo", env_kwargs={"fault": [nn.Tanh]}, env="toy_envs:Faulty", total_timesteps=1))
    with pytest.raises(SystemExit, match="Give env_kwargs again"):
        cli("test", "--ckpt_path", BEST, "--trust")


def test_a_flag_for_one_key_keeps_the_checkpoints_other_keys(capsys):
    env = dict(env="toy_envs:Counter", env_kwargs={"length": 4}, eval_env="toy_envs:Counter")
    fit(small("ppo", total_timesteps=1, **env))
    flags = ["--model.env=toy_envs:Counter", "--model.env_kwargs.ending=truncated"]
    cli("test", "--ckpt_path", BEST, *flags)
    assert "mean 4.00" in capsys.readouterr().out
