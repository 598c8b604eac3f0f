"""A run's files say what it was, and give away nothing else."""

import csv
import functools
import os
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from helpers import BEST, LAST, RUN, StopAt, assert_same, cli, fit, saved, small, small_flags
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from toy_envs import Salaried

from rl_lightning import PPOModule, load_policy, plot, train_seeds, tune
from rl_lightning.contents import fingerprint
from rl_lightning.errors import OptionError
from rl_lightning.redaction import is_secret

WORD = "made-up-word-1"


def files_with(text):
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert files
    return [path for path in files if os.fsencode(text) in path.read_bytes()]


def guarded(api_key, wage=1.0):
    assert api_key == WORD
    return Salaried(wage)


class Guard(gymnasium.Wrapper):
    def __init__(self, env, password):
        super().__init__(env)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        *((name, WORD, True) for name in ("key", "apiKey", "HF_TOKEN", "db-password", "auth")),
        ("server", f"tcp://me:{WORD}@localhost", True),
        ("url", f"http://localhost/?token={WORD}", True),
        *(
            (name, WORD, True)
            for name in ("api_key2", "token_prod", "API_KEY_LIVE", "secret_value")
        ),
        ("tokens", [WORD], True),
        ("options", f'{{"api_key": "{WORD}"}}', True),
        ("password", 123456, True),
        ("token_file", "a.txt", False),
        ("goal_key", "desired_goal", False),
        ("pad_token", "<pad>", False),
        ("max_tokens", 4096, False),
        ("has_key", True, False),
        ("server", "tcp://localhost:5555", False),
    ],
)
def test_what_counts_as_a_secret(name, value, expected):
    assert is_secret(name, value) == expected


def test_a_secret_reaches_no_file_and_no_message_by_any_way_in(capsys):
    options = dict(
        env=functools.partial(guarded, api_key=WORD),
        eval_env=Salaried,
        eval_env_kwargs={
            "user": {"token": WORD},
            "words": ["-v", "--token", WORD],
            "pairs": [("api_key", WORD)],
        },
        wrappers=[{"class_path": f"{__name__}:Guard", "init_args": {"password": WORD}}],
        total_timesteps=64,
        n_steps=16,
        n_envs=1,
    )
    tell = StopAt(32)
    tell.on_fit_start = lambda _, module: module.envs.set_attr("token", WORD)
    loggers = [TensorBoardLogger("."), CSVLogger("tables")]
    fit(small("ppo", **options), logger=loggers, callbacks=[tell])
    train_seeds({"model": options}, 1, episodes=1)
    tune({"model": options}, {"gamma": [0.9]}, 1, jobs=1, episodes=1, confirm_seeds=0)
    plot(["."], "curves.csv")
    assert files_with(WORD) == []
    assert WORD not in capsys.readouterr().out


def test_a_command_asks_for_the_secret_again(capsys):
    flags = small_flags("ppo", env=f"{__name__}:guarded", env_kwargs="{wage: 2}")
    secret = f"--model.env_kwargs.api_key={WORD}"
    cli("fit", *flags, secret, "--trainer.max_epochs=1")
    for command in (
        ["test", "--ckpt_path", BEST, "--trust"],
        ["fit", "--ckpt_path", LAST, "--trust"],
        ["fit", "--config", RUN / "config.yaml"],
    ):
        with pytest.raises(SystemExit, match=r"Give it again.*--model.env_kwargs.api_key VALUE"):
            cli(*command)
        cli(*command, secret)
    assert "mean 8.00," in capsys.readouterr().out
    module = PPOModule.load_from_checkpoint(BEST, trust=True, env_kwargs={"api_key": WORD})
    assert module.options.env_kwargs == {"wage": 2, "api_key": WORD}
    assert files_with(WORD) == []


def test_the_best_checkpoint_holds_no_local_path():
    here = Path.cwd()
    fit(small("ppo", Salaried, total_timesteps=1), default_root_dir="donor")
    flags = small_flags("ppo", env="toy_envs:Salaried", init_from=here / "donor" / BEST)
    cli(
        "fit",
        *flags,
        f"--model.env_kwargs.data=--file={here}/a.csv",
        f"--trainer.default_root_dir={here}",
    )
    assert BEST not in files_with(here)
    cli("test", "--ckpt_path", BEST, "--trust")
    shutil.copy(BEST, "shared.ckpt")
    assert_same(load_policy("shared.ckpt").state_dict(), load_policy(BEST).state_dict())
    with pytest.raises(SystemExit, match=r"env_kwargs\.data is a path"):
        cli("test", "--ckpt_path=shared.ckpt", "--trust")
    cli("test", "--ckpt_path=shared.ckpt", "--trust", "--model.env_kwargs.data=b.csv")


def heavy(gravity):
    env = gymnasium.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = gravity
    return env


@pytest.mark.parametrize(
    "make",
    [
        Salaried,
        heavy,
        lambda number: lambda: Salaried(number),
        lambda number: functools.partial(Salaried, table=np.full(3, number)),
        lambda number: {"weights": torch.full((2,), number)},
        lambda number: type("Local", (Salaried,), {"wage": number}),
    ],
)
def test_objects_count_as_the_same_only_if_their_contents_are(make):
    assert fingerprint(make(1.0)) == fingerprint(make(1.0)) != fingerprint(make(2.0))


def test_runs_on_different_objects_are_plotted_apart_and_share_no_folder():
    for seed, wage in enumerate([1.0, 2.0, 1.0]):
        fit(small("ppo", Salaried(wage), seed=seed, total_timesteps=100))
    plot(["lightning_logs"], "curves.csv", tags="train/episode_return")
    with open("curves.csv") as file:
        rows = {(row["value"], row["runs"], row["label"]) for row in csv.DictReader(file)}
    assert sorted(row[:2] for row in rows) == [("4", "2"), ("8", "1")]
    assert len({label for *_, label in rows}) == 2

    config = {"model": dict(total_timesteps=1, n_envs=1, n_steps=4)}
    train_seeds(config, 1, env=lambda: Salaried(1), output="runs", episodes=1)
    with pytest.raises(OptionError, match="other settings"):
        train_seeds(config, 1, env=lambda: Salaried(2), output="runs", episodes=1)


@pytest.mark.parametrize("draws", [0, 3])
def test_any_run_repeats_from_its_config(draws):
    torch.seed() if draws == 0 else torch.rand(draws)
    fit(PPOModule("toy_envs:GlobalNoise", total_timesteps=1, n_steps=4))
    cli("fit", "--config", RUN / "config.yaml")
    again = saved("lightning_logs/version_1/checkpoints/last.ckpt")
    assert_same(again["state_dict"], saved()["state_dict"])


def test_a_finished_model_keeps_its_folder():
    assert fit(fit(small("ppo", total_timesteps=1))).run_folder == RUN.absolute()
    assert list(RUN.parent.iterdir()) == [RUN]


def test_a_config_is_read_and_printed_as_typed(capsys):
    Path("config.yaml").write_text('seed_everything: "3"\nmodel: {class_path: DQNModule, noisy: 1}')
    cli("fit", "--config=config.yaml", "--trainer.default_root_dir=实验", "--print_config")
    printed = capsys.readouterr().out
    config = yaml.safe_load(printed)
    assert "default_root_dir: 实验" in printed
    assert config["seed_everything"] == 3
    assert config["model"]["init_args"]["exploration_initial_eps"] == 0
