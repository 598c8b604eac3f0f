"""A stopped run equals one that never stopped, to the last bit."""

import csv
import shutil
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import (
    ALGORITHMS,
    BEST,
    LAST,
    RUN,
    SWITCHES,
    StopAt,
    assert_same,
    assert_same_run,
    cli,
    curves,
    fit,
    learning_curves,
    quiet_fit,
    saved,
    small,
    small_flags,
    trainer,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning import Callback
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from toy_envs import Counter, GlobalNoise, Masked, Recall, Unseedable

from rl_lightning import PPOModule, load_policy
from rl_lightning.errors import CheckpointError
from rl_lightning.experience import episode_log
from rl_lightning.training.callbacks import saving

UNBROKEN = "unbroken" / RUN
BUSY = dict(
    normalize_observations=True, normalize_rewards=True, learning_rate={"start": 3e-3, "end": 1e-4}
)


def check_resume(build, stops):
    fit(build(), default_root_dir="unbroken")
    for number, stop in enumerate([*stops, 10**9]):
        module = build(seed=number)  # The checkpoint's streams replace this seed's.
        fit(module, LAST if number else None, callbacks=[StopAt(stop)])
    assert_same_run(RUN, UNBROKEN)
    assert [path.name for path in RUN.parent.iterdir()] == ["version_0"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.lowest
def test_five_interruptions_change_nothing(algorithm):
    def build(seed=0):
        return small(algorithm, seed=seed, total_timesteps=900, **BUSY)

    check_resume(build, [10, 190, 330, 400, 700])


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("ppo", "Pendulum-v1", {"target_kl": 0.002, "frame_stack": 3}),
        ("ppo", Recall, {"recurrent": True, "n_steps": 15, "sequence_length": 4}),
        ("ppo", "FrozenLake-v1", {"optimizer": "torch.optim.RMSprop"}),
        ("ppo", "CartPole-v1", {"n_workers": 1}),
        ("dqn", "Taxi-v4", {"tau": 0.1}),
        ("dqn", Masked, {}),
        ("dqn", Recall, {**SWITCHES, "frame_stack": 3}),
        ("reinforce", GlobalNoise, {}),
    ],
)
def test_resume_is_exact_with_every_part(algorithm, env, options):
    check_resume(lambda seed=0: small(algorithm, env, seed=seed, **options), [70, 290])


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(ALGORITHMS),
    st.integers(1, 3),
    st.integers(30, 200),
    st.integers(1, 80),
    st.lists(st.integers(1, 300), min_size=1, max_size=2).map(sorted),
)
def test_resume_is_exact_wherever_it_stops(
    monkeypatch, algorithm, n_envs, eval_freq, log_freq, stops
):
    monkeypatch.chdir(tempfile.mkdtemp(dir="."))
    options = dict(n_envs=n_envs, eval_freq=eval_freq, log_freq=log_freq, total_timesteps=300)
    check_resume(lambda seed=0: small(algorithm, seed=seed, **options, **BUSY), stops)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    "limit", [{"max_steps": 4}, {"max_epochs": 1}, {"max_time": {"milliseconds": 20}}]
)
def test_the_trainers_own_limits_leave_a_resumable_run(algorithm, limit, capsys):
    fit(small(algorithm), default_root_dir="unbroken")
    slow = LambdaCallback(on_train_batch_start=lambda *_: time.sleep(0.01))
    assert 0 < fit(small(algorithm), callbacks=[slow], **limit).num_timesteps < 600
    assert f"fit --ckpt_path {LAST}" in capsys.readouterr().out
    fit(small(algorithm), LAST)
    assert_same_run(RUN, UNBROKEN)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_any_of_lightnings_checkpoints_resumes_in_a_new_folder(algorithm):
    class SaveEveryBlock(Checkpoint):
        def on_train_batch_end(self, trainer, module, *_):
            trainer.save_checkpoint(f"blocks/{module.num_timesteps:04}.ckpt", weights_only=False)

    options = dict(total_timesteps=300, eval_freq=100, log_freq=100)
    fit(small(algorithm, **options), callbacks=[SaveEveryBlock()])
    before = {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()}
    for number, path in enumerate(sorted(Path("blocks").iterdir()), 1):
        fit(small(algorithm, **options), path)
        assert_same_run(RUN.with_name(f"version_{number}"), RUN, with_curves=False)
    assert before == {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()}


@pytest.mark.parametrize("logger", [TensorBoardLogger, CSVLogger])
def test_points_after_the_last_checkpoint_are_not_repeated(logger, monkeypatch):
    class Crash(Callback):
        def on_train_batch_end(self, _, module, *__):
            if module.num_timesteps > 450:
                raise OSError("power cut")

    def points(folder):
        if logger is TensorBoardLogger:
            return learning_curves(folder)
        rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
        return [{**row, "time/steps_per_second": None} for row in rows]

    fit(small("dqn"), logger=logger("unbroken"))
    fit(small("dqn"), logger=logger("."), callbacks=[StopAt(100)])
    monkeypatch.setattr(saving, "MIN_SECONDS_BETWEEN_SAVES", 999)
    with pytest.raises(OSError, match="power cut"):
        fit(small("dqn"), LAST, logger=logger("."), callbacks=[Crash()])
    assert saved()["rl_lightning"]["progress"]["timesteps"] == 102
    for events in RUN.glob("events.*"):
        with events.open("ab") as file:
            file.write(b"\x40\0\0\0\0\0\0\0half a record")
    fit(small("dqn"), LAST, logger=logger("."))
    assert_same_run(RUN, UNBROKEN, with_curves=False)
    assert points(RUN) == points(UNBROKEN)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_second_trainer_goes_on_with_the_same_module(algorithm):
    module = quiet_fit(small(algorithm), callbacks=[StopAt(200)])
    assert_same(quiet_fit(module).state_dict(), quiet_fit(small(algorithm)).state_dict())


def test_a_checkpoint_saved_after_the_fit_resumes():
    runner = trainer(callbacks=[StopAt(100)])
    runner.fit(small("dqn"))
    runner.save_checkpoint("later.ckpt")
    assert_same(fit(small("dqn"), "later.ckpt").state_dict(), fit(small("dqn")).state_dict())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_command_line_needs_only_the_checkpoint(algorithm):
    flags = [*small_flags(algorithm), "--seed_everything=5", "--trainer.precision=bf16-mixed"]
    cli("fit", *flags, "--trainer.default_root_dir=unbroken")
    cli("fit", *flags, "--trainer.default_root_dir=my runs", "--trainer.max_steps=3")
    shutil.move("my runs" / RUN, "moved")
    cli("fit", "--ckpt_path", "moved/checkpoints/last.ckpt")
    assert_same_run(Path("moved"), UNBROKEN)
    config = yaml.safe_load(Path("moved/config.yaml").read_text())
    assert (config["seed_everything"], config["trainer"]) == (5, {"precision": "bf16-mixed"})


def test_flags_apply_or_are_refused_by_name():
    cli("fit", *small_flags("dqn"), "--seed_everything=1", "--trainer.max_epochs=1")
    before = LAST.read_bytes()
    for flag, name in [
        ("--model.net_arch=[8]", r"net_arch \(from \[16\] to \[8\]\)"),
        ("--model.n_envs=3", "n_envs"),
        ("--model.env=Acrobot-v1", "env"),
        ("--model.buffer_size=999", "buffer_size"),
        ("--seed_everything=2", "seed_everything"),
    ]:
        with pytest.raises(SystemExit, match=f"cannot change {name}"):
            cli("fit", "--ckpt_path", LAST, flag)
    assert LAST.read_bytes() == before

    Path("slow.yaml").write_text("model: {learning_rate: 0.5, gamma: 0.5}")
    cli("fit", "--ckpt_path", LAST, "--model.learning_rate", "0.002", "--config", "slow.yaml")
    assert saved()["optimizer_states"][0]["param_groups"][0]["lr"] == 0.002
    assert saved()["hyper_parameters"]["gamma"] == 0.5
    assert len(list(RUN.parent.iterdir())) == 1


def test_a_finished_run_goes_on_only_with_a_larger_budget(capsys):
    fit(small("dqn", exploration_fraction=1, exploration_final_eps=0))
    points = curves()
    cli("fit", "--ckpt_path", LAST)
    assert "already finished" in capsys.readouterr().out
    assert curves() == points
    cli("fit", "--ckpt_path", LAST, "--model.total_timesteps=1200")
    assert "new total_timesteps, which sets epsilon to 0.5" in capsys.readouterr().out
    assert saved()["global_step"] == (1200 - 36) / 6
    assert dict(curves()["train/epsilon"])[900] == 0.25


def test_the_saved_options_build_the_same_policy_where_defaults_depend_on_the_run():
    module = PPOModule(recurrent=True, sequence_length=128, total_timesteps=200_000)
    assert module.policy.spec.sequence_length == module.options.n_steps == 128
    assert PPOModule(**module.hparams).policy.spec == module.policy.spec


def test_a_module_from_a_checkpoint_keeps_its_defaults_on_a_larger_budget():
    fit(PPOModule(total_timesteps=512, eval_freq=0, compile=False))
    longer = PPOModule.load_from_checkpoint(LAST, total_timesteps=500_000)
    fit(longer, LAST, max_steps=41)
    assert (longer.options.n_steps, longer.num_timesteps) == (64, 1024)


def test_a_new_run_starts_from_anothers_weights():
    fit(small("dqn", normalize_observations=True))
    options = dict(init_from=BEST, normalize_observations=True)
    module = fit(small("dqn", seed=1, learning_rate=0, total_timesteps=42, **options))
    donor = load_policy(BEST).q_network.state_dict()
    assert_same(module.policy.q_network.state_dict(), donor)
    assert_same(module.target.q_network.state_dict(), donor)
    assert (module.num_timesteps, module.run_folder.name) == (42, "version_1")
    with pytest.raises(CheckpointError, match="activation"):
        fit(small("dqn", activation="tanh", **options))
    with pytest.raises(CheckpointError, match="other spaces"):
        fit(small("dqn", "Acrobot-v1", **options))
    with pytest.raises(CheckpointError, match="from a DQNModule, not a PPOModule"):
        fit(small("ppo", **options))


@pytest.mark.parametrize("env", [lambda: Unseedable(1000), lambda: Counter(-1)])
def test_an_episode_that_cannot_be_replayed_is_cut_cleanly(env, capsys, monkeypatch):
    monkeypatch.setattr(episode_log, "MAX_STEPS", 1000 if type(env()) is Unseedable else 20)
    options = dict(n_envs=1, buffer_size=600, eval_freq=0, train_freq=1)
    first = fit(small("dqn", env, **options), callbacks=[StopAt(100)])
    second = fit(small("dqn", env, **options), LAST, callbacks=[StopAt(150)])
    assert "1 environment(s) could not replay" in capsys.readouterr().out
    before, after = (each.replay.read(np.arange(100), 0.5, n_steps=2) for each in (first, second))
    assert_same(before, after)  # The last row still looks one step ahead, not into the new episode.
    assert second.stream.collector.state_dict()["log"]["lengths"] == [50]
    assert second.num_updates == 110


def test_a_copy_of_last_alone_restores_the_best_policy():
    fit(small("ppo"))
    shutil.copy(LAST, "copy.ckpt")
    fit(small("ppo"), "copy.ckpt")
    assert Path("lightning_logs/version_1/checkpoints/best.ckpt").read_bytes() == BEST.read_bytes()
    assert not any("attachments" in name for name in zipfile.ZipFile(BEST).namelist())


def test_the_environment_sees_the_same_actions_again():
    actions = []

    class Recorder(Counter):
        def step(self, action):
            actions.append(action)
            return super().step(action)

    options = dict(n_envs=1, n_steps=10, eval_freq=0, total_timesteps=20)
    fit(small("ppo", lambda: Recorder(7), **options), callbacks=[StopAt(10)])
    fit(small("ppo", lambda: Recorder(7), **options), LAST)
    assert len(actions) == 23
    assert actions[10:13] == actions[7:10]


def test_a_constant_rate_replaces_a_function_that_the_checkpoint_could_not_hold():
    fit(small("ppo", learning_rate=lambda left: 1e-3 * left))
    cli("fit", "--ckpt_path", LAST, "--model.learning_rate=0.002", "--model.total_timesteps=700")
    assert saved()["optimizer_states"][0]["param_groups"][0]["lr"] == 0.002


def test_one_trainer_called_twice_keeps_its_folder_only_for_the_same_module():
    runner, module = trainer(callbacks=[stop := StopAt(200)]), small("dqn")
    runner.fit(module)
    stop.timesteps = 10**9
    runner.fit(module)
    fit(small("dqn"), default_root_dir="unbroken")
    assert_same_run(RUN, UNBROKEN, with_curves=False)
    assert curves()["train/loss"] == curves(UNBROKEN)["train/loss"]
    runner.fit(other := small("ppo"))
    assert (other.run_folder.name, other.num_timesteps) == ("version_1", 608)
