"""Nothing is lost, and nothing is run."""

import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import (
    BEST,
    DISCRETE,
    LAST,
    RUN,
    StopAt,
    assert_same,
    cli,
    fit,
    saved,
    small,
    small_flags,
)
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from rl_lightning import PPOModule, load_policy
from rl_lightning.checkpoints.file import FORMAT_VERSION
from rl_lightning.errors import CheckpointError, DivergenceError
from rl_lightning.training.callbacks import saving

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def saves_every_block(monkeypatch):
    monkeypatch.setattr(saving, "MIN_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(saving, "SAVING_SHARE", 1e9)


def every_way_to_open(path):
    yield lambda: cli("fit", "--ckpt_path", path)
    yield lambda: cli("test", "--ckpt_path", path)
    yield lambda: PPOModule.load_from_checkpoint(path)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("algorithm", DISCRETE)
@pytest.mark.lowest
def test_stored_checkpoints_keep_opening(algorithm, version):
    path = FIXTURES / f"v{version}/{algorithm}.ckpt"
    expected = json.loads(path.with_suffix(".json").read_text())
    policy = load_policy(path)
    assert policy.value(expected["observation"]) == pytest.approx(expected["value"], abs=1e-4)
    cli("fit", "--ckpt_path", path)
    assert saved(path)["global_step"] < saved()["global_step"]
    assert saved()["rl_lightning"]["progress"]["timesteps"] >= 600


def cut(path):
    path.write_bytes(path.read_bytes()[:-500])


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    weights = saved(path)["state_dict"]["policy.actor.0.weight"].numpy().tobytes()
    data[data.index(weights)] ^= 1
    path.write_bytes(data)


def make_newer(path):
    checkpoint = saved(path)
    checkpoint["rl_lightning"]["format_version"] = FORMAT_VERSION + 1
    torch.save(checkpoint, path)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut, "cut short"),
        (flip_a_weight, "damaged"),
        (make_newer, "newer release"),
        (lambda path: path.write_bytes(b""), "not a checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps(Payload())), "not a checkpoint"),
        (lambda path: torch.save({"state_dict": Payload()}, path), "Python objects"),
        (lambda path: torch.save({"state_dict": {}}, path), "not an rl_lightning checkpoint"),
        (lambda path: zipfile.ZipFile(path, "w").close(), "not a checkpoint"),
        (Path.unlink, "No such file"),
    ],
)
def test_a_bad_file_gets_a_clear_error(spoil, message):
    fit(small("ppo", total_timesteps=10))
    spoil(LAST)
    more = [lambda: load_policy(LAST), lambda: fit(small("ppo"), LAST)]
    for attempt in [*every_way_to_open(LAST), *more]:
        with pytest.raises((CheckpointError, SystemExit), match=message):
            attempt()
    assert not Path("ran").exists()
    assert list(RUN.parent.iterdir()) == [RUN]


def test_best_cannot_be_resumed():
    fit(small("dqn"))
    with pytest.raises(SystemExit, match=r"Resume from last\.ckpt, or .* init_from"):
        cli("fit", "--ckpt_path", BEST)
    assert list(RUN.parent.iterdir()) == [RUN]


@pytest.fixture
def local_module(monkeypatch):
    """A module in the working directory that leaves a file behind when it is imported."""
    Path("mine.py").write_text(
        "import pathlib, gymnasium, torch, lightning, rl_lightning\n"
        "pathlib.Path('imported').touch()\n"
        "gymnasium.register('Mine-v0', 'gymnasium.envs.classic_control:CartPoleEnv')\n"
        "Wrapper, Adam, Callback = gymnasium.Wrapper, torch.optim.Adam, lightning.Callback\n"
        "class PPO(rl_lightning.PPOModule): pass\n"
        "def encoder(space): return torch.nn.Flatten()\n"
        "def rate(left): return 1e-3\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())

    def forget():
        sys.modules.pop("mine", None)
        sys.modules["gymnasium"].registry.pop("Mine-v0", None)
        Path("imported").unlink(missing_ok=True)

    yield forget
    forget()


@pytest.mark.parametrize(
    "flag",
    [
        "--model.env=mine:Mine-v0",
        "--model.eval_env=mine:Mine-v0",
        "--model.wrappers=[{class_path: mine.Wrapper}]",
        "--model.encoder=mine:encoder",
        "--model.optimizer=mine.Adam",
        "--model.learning_rate=mine:rate",
        "--model=mine:PPO",
    ],
)
def test_the_users_code_is_imported_only_with_consent(flag, local_module, capsys):
    cli("fit", *small_flags("ppo"), flag, "--trainer.max_epochs=1")
    assert f"fit --ckpt_path {LAST} --trust" in capsys.readouterr().out
    local_module()
    for command in ("fit", "test"):
        with pytest.raises(SystemExit, match=f"(?s)mine.*{command} --ckpt_path {LAST} --trust"):
            cli(command, "--ckpt_path", LAST)
    if "encoder" in flag:
        with pytest.raises(CheckpointError, match="trust=True"):
            load_policy(BEST)
    else:
        load_policy(BEST)
    needs_the_code = {
        "export --ckpt_path": ["encoder"],
        "record --ckpt_path": ["encoder", "env=", "wrappers"],
        "plot --policy": ["encoder", "env=", "wrappers"],
    }
    for command, options in needs_the_code.items():
        if any(option in flag for option in options):
            with pytest.raises(SystemExit, match=f"(?s)mine.*{command} {BEST} --trust"):
                cli(*command.split(), BEST)
    if "PPO" not in flag:
        with pytest.raises(CheckpointError, match="trust=True"):
            PPOModule.load_from_checkpoint(BEST)
    assert not Path("imported").exists()

    load_policy(BEST, trust=True)
    cli("test", "--ckpt_path", BEST, "--trust")
    cli("fit", "--ckpt_path", LAST, "--config", RUN / "config.yaml", "--trainer.max_epochs=9")
    assert saved()["rl_lightning"]["progress"]["timesteps"] >= 600


STOPPING = "lightning.pytorch.callbacks.EarlyStopping"


@pytest.mark.parametrize(
    "settings",
    [
        {"callbacks": [{"class_path": "mine.Callback"}]},
        {"callbacks": "mine.Callback"},
        {"callbacks": "{class_path: mine.Callback}"},
        {"callbacks": "other"},
        {"callbacks": ({"class_path": "mine.Callback"},)},
        {"callbacks": [[{"class_path": "mine.Callback"}]]},
        {"callbacks": {"mine.Callback"}},
        {"callbacks+": ["mine.Callback"]},
        {"callbacks.class_path": "mine.Callback"},
        {"logger": "WandbLogger"},
        {"strategy": "mine.Callback"},
        {"callbacks": [{"class_path": STOPPING, "init_args": {"x": {"class_path": "mine.PPO"}}}]},
        {"callbacks": [{"class_path": STOPPING, "dict_kwargs": {"x": "mine.PPO"}}]},
    ],
)
def test_trainer_settings_cannot_smuggle_code_in(settings, local_module):
    Path("other").write_text("class_path: mine.Callback")
    fit(small("ppo"), max_epochs=1)
    checkpoint = saved()
    checkpoint["rl_lightning"]["settings"]["trainer"] = settings
    torch.save(checkpoint, LAST)
    with pytest.raises(SystemExit, match="--trust"):
        cli("fit", "--ckpt_path", LAST)
    assert not Path("imported").exists()


def test_the_short_list_needs_no_consent():
    flags = [
        "--model.wrappers.class_path=gymnasium.wrappers.TimeLimit",
        "--model.wrappers.init_args.max_episode_steps=9",
        "--model.optimizer=torch.optim.AdamW",
        "--trainer.callbacks=LearningRateMonitor",
        "--trainer.logger=CSVLogger",
        "--trainer.logger.save_dir=.",
    ]
    cli("fit", *small_flags("ppo"), *flags, "--trainer.max_epochs=1")
    cli("fit", "--ckpt_path", LAST)
    assert max(saved()["rl_lightning"]["progress"]["recent_scores"]) == 9
    assert "lr-AdamW" in (RUN / "metrics.csv").read_text()


def test_a_full_disk_is_an_error_and_keeps_the_earlier_checkpoint():
    fit(small("dqn", buffer_size=5000), callbacks=[StopAt(100)])
    before = LAST.read_bytes()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    for room in (len(before) // 3, len(before) + 2000):  # Amid the weights, and amid the replay.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(
                CheckpointError, match=r"Could not save .*last\.ckpt: File too large"
            ):
                fit(small("dqn", buffer_size=5000, eval_freq=0), LAST, logger=False)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert LAST.read_bytes() == before
        assert list(LAST.parent.iterdir()) == [LAST]


@pytest.mark.parametrize("algorithm", DISCRETE)
@pytest.mark.parametrize(
    ("fault", "error"), [("raise", KeyError), ("huge reward", DivergenceError)]
)
def test_a_failure_never_replaces_a_good_checkpoint(algorithm, fault, error, saves_every_block):
    options = dict(env_kwargs={"fault": fault, "at": 150}, normalize_rewards=False, eval_freq=0)
    if algorithm == "dqn":
        options["loss"] = "mse"
    with pytest.raises(error):
        fit(small(algorithm, "toy_envs:Faulty", **options))
    assert 100 < saved()["rl_lightning"]["progress"]["timesteps"] < 400
    assert all(tensor.isfinite().all() for tensor in saved()["state_dict"].values())


def test_a_checkpoint_from_the_middle_of_a_block_does_not_resume():
    env = dict(env="toy_envs:Faulty", env_kwargs={"fault": "raise", "at": 40}, eval_freq=0)
    with pytest.raises(KeyError), pytest.warns(match="ckpt_path"):
        fit(small("ppo", **env), callbacks=[OnExceptionCheckpoint(".")])
    with pytest.raises(CheckpointError, match="holds only a policy"):
        fit(small("ppo", **env), "on_exception.ckpt")


def test_two_runs_never_share_a_folder():
    fit(small("ppo"), max_epochs=1)
    first = saved()["state_dict"]

    class Intrude(Callback):
        def on_train_start(self, *_):
            with pytest.raises(CheckpointError, match="Another process is writing"):
                fit(small("ppo"), LAST)
            rival = fit(small("ppo", seed=1), logger=TensorBoardLogger(".", version=0))
            assert rival.run_folder.name == "version_1"
            assert_same(saved()["state_dict"], first)

    assert fit(small("ppo"), LAST, callbacks=[Intrude()]).run_folder.name == "version_0"
    assert fit(small("ppo"), logger=False).run_folder.name == "version_2"


MEMORY_SCRIPT = """
import sys, torch
from helpers import *
from toy_envs import Picture
def encoder(space): return torch.nn.AdaptiveAvgPool1d(1)
module = small("dqn", Picture, encoder=encoder, buffer_size=3000, total_timesteps=3000, eval_freq=0,
               gradient_steps=0, batch_size=1, log_freq=1000)
if sys.argv[1] == "policy":
    from rl_lightning import load_policy
    load_policy(LAST, encoder=encoder)
else:
    fit(module, LAST if sys.argv[1] == "resume" else None)
    assert len(module.replay) == 3000 and module.replay.filled()[-1][:, -1].all()
status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
print(*(int(status[name].split()[0]) * 1024 for name in ("VmHWM", "VmRSS")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's measure of peak memory")
def test_a_large_replay_is_never_held_twice():
    def measure(mode):
        printed = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, mode], text=True)
        return map(int, printed.split()[-2:])

    for mode in ("save", "resume"):
        peak, resting = measure(mode)
        assert peak < resting + 80e6
    peak, _ = measure("policy")
    assert peak < resting - 250e6  # The replay takes 300 MB.
    LAST.unlink()


@pytest.mark.parametrize("logger", [True, "fixed"])
def test_a_folder_that_only_looks_like_a_run_is_left_alone(logger):
    fit(small("ppo"), max_epochs=1, callbacks=[ModelCheckpoint("checkpoints", save_last=True)])
    Path("config.yaml").write_text("mine")
    before = Path("checkpoints/last.ckpt").read_bytes()
    logger = TensorBoardLogger(".", name="", version="") if logger == "fixed" else logger
    with pytest.warns(match="callbacks used to create the checkpoint"):
        module = fit(small("ppo"), "checkpoints/last.ckpt", logger=logger)
    assert module.run_folder.name.startswith("version_")
    assert Path("config.yaml").read_text() == "mine"
    assert Path("checkpoints/last.ckpt").read_bytes() == before


def test_the_users_own_saver_never_writes_over_ours():
    own = ModelCheckpoint(filename="best", save_last=True, save_weights_only=True)
    fit(small("ppo"), callbacks=[own])
    names = {path.stem for path in LAST.parent.iterdir()}
    assert names == {"best", "last", "best-own", "last-own"}


@pytest.mark.parametrize(("bytes_per_second", "saves"), [(1e12, 4), (1e3, 1)])
def test_saves_are_spaced_by_what_they_will_cost(monkeypatch, bytes_per_second, saves):
    """On a clock that each block moves by a second, and that saving does not move."""
    clock, saved_at = types.SimpleNamespace(now=0), set()
    monkeypatch.setattr(saving, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(saving, "_BYTES_PER_SECOND", bytes_per_second)

    class Watch(Callback):
        def on_train_batch_start(self, *_):
            clock.now += 1

        def on_save_checkpoint(self, *_):
            saved_at.add(clock.now)

    fit(small("dqn", eval_freq=0, total_timesteps=480, log_freq=60), callbacks=[Watch()])
    assert sorted(saved_at) == [2, 4, 6, 8][-saves:]
