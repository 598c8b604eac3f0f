"""Single runs of either side, kept on disk, so that a stopped benchmark goes on."""

import contextlib
import dataclasses
import hashlib
import io
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from peers import peer_python

from rl_lightning.checkpoints.run_folder import BEST, LAST
from rl_lightning.launch.lightning_cli import RLCLI, quiet_lightning
from rl_lightning.launch.settings import Settings
from rl_lightning.studies.parallel import as_they_finish
from rl_lightning.studies.training import score_checkpoint
from rl_lightning.training import host

FOLDER = Path(__file__).with_name(".runs")
TEST_EPISODES = 100


class Run(NamedTuple):
    seconds: float
    steps: int
    curve: list[tuple[int, float, float]]
    """Steps, seconds and mean return at each evaluation."""
    last: float
    """The score of the last policy, on new episodes."""
    best: float | None = None
    """Likewise of `best.ckpt`."""
    success: float | None = None
    """The last policy's mean of `is_success`, if that is in `info_keys`."""


class Job(NamedTuple):
    side: str
    arguments: dict[str, Any]

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(json.dumps(self, sort_keys=True).encode()).hexdigest()
        return FOLDER / self.side / f"{digest[:16]}.json"

    def run(self) -> None:
        run = (_ours if self.side == "ours" else _peer)(**self.arguments)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(run))


def our_job(config: Any, seed: int, **options: Any) -> Job:
    """It names every option, so that a new default means a new run."""
    settings = Settings.of(config, options)
    with quiet_lightning():
        settings.options = RLCLI(settings).model.description.options
    return Job("ours", {"config": settings.to_config(), "seed": seed})


def peer_job(seed: int, **arguments: Any) -> Job:
    return Job("sb3", {"seed": seed, **arguments})


def finish(jobs: list[Job], at_once: int) -> None:
    pending = [job for job in jobs if not job.path.exists()]
    if any(job.side == "sb3" for job in pending):
        peer_python("sb3")  # Installs it, before two jobs could both try.
    for _ in as_they_finish([job.run for job in pending], at_once, None):
        pass


def results_of(jobs: list[Job]) -> list[Run]:
    return [Run(*json.loads(job.path.read_text())) for job in jobs if job.path.exists()]


class _Curve(Callback):
    def __init__(self) -> None:
        self.points: list[tuple[int, float, float]] = []
        self.began = 0.0

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        seconds = time.perf_counter() - self.began
        self.points.append((module.num_timesteps, seconds, module.progress.last_evaluation))


def _ours(config: dict[str, Any], seed: int) -> Run:
    settings, curve = dataclasses.replace(Settings.of(config), seed=seed), _Curve()
    with (
        tempfile.TemporaryDirectory() as root,
        host.threads(1),  # As the peer has.
        quiet_lightning(),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        for warm_up in ({"max_steps": 1, "limit_val_batches": 0}, {}):  # The first makes the build.
            cli = RLCLI(settings)
            trainer: Any = cli.build_trainer(default_root_dir=root, **warm_up)
            silent = [each for each in trainer.callbacks if not isinstance(each, ProgressBar)]
            trainer.callbacks = [*silent, curve]
            curve.began = time.perf_counter()
            trainer.fit(cli.model)
        seconds, model = time.perf_counter() - curve.began, cli.model
        steps, paths = model.num_timesteps, [model.run_folder / name for name in (BEST, LAST)]
        best, last = (score_checkpoint(model, path, TEST_EPISODES) for path in paths)
        success = model.trainer.callback_metrics.get("test/is_success")
    return Run(
        seconds, steps, curve.points, last, best, None if success is None else float(success)
    )


def _peer(**arguments: Any) -> Run:
    script = Path(__file__).with_name("peer_training.py")
    printed = subprocess.check_output([peer_python("sb3"), script, json.dumps(arguments)])
    return Run(**json.loads(printed.splitlines()[-1]))
