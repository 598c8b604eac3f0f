"""One run of a study: trained without a word, then scored on new episodes."""

import contextlib
import dataclasses
import io
import math
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from rl_lightning.algorithms.base import RLModule
from rl_lightning.checkpoints.run_folder import BEST, LAST
from rl_lightning.errors import OptionError, require_count
from rl_lightning.launch.lightning_cli import RLCLI, quiet_lightning
from rl_lightning.launch.settings import Config, Settings
from rl_lightning.studies.parallel import count_jobs
from rl_lightning.user_code import identify

Objective = Literal["score", "time"]
Watcher = Callable[[RLModule, float], None]
"""Called after each block with the seconds so far. It may raise, to give the run up."""

_IGNORED = ("default_root_dir", "enable_progress_bar", "enable_checkpointing")


class Result(NamedTuple):
    seed: int
    score: float
    """The mean return of `best.ckpt` on new episodes; of `last.ckpt`, if evaluation is off."""
    steps: int
    seconds: float
    """Of training and evaluating, without compiling. NaN if the run was resumed."""
    solved: bool
    """An evaluation reached `reward_threshold`."""
    folder: Path | None
    episodes: int
    """Behind the score."""


class Task(NamedTuple):
    """Settings that have been checked, for all the runs of a study."""

    settings: Settings
    module: RLModule
    first_seed: int
    root: Path
    identity: dict[str, Any]
    """The config, and digests of the Python objects that it can only describe."""

    def count_jobs(self, jobs: int | None) -> int:
        """An environment that cannot be copied stays in this process."""
        sources = self.module.env_source, self.module.eval_source
        if not any(source.is_users_instance for source in sources):
            return count_jobs(jobs)
        if jobs not in (None, 1):
            raise OptionError("jobs must be 1 for this environment. For more, give env a function.")
        return 1


def prepare(config: Config, options: dict[str, Any], episodes: int) -> Task:
    """Whatever is wrong with the settings shows now, before any process starts."""
    require_count("episodes", episodes, most=1_000_000)
    first_seed = options.pop("seed_everything", None)
    settings = Settings.of(config, options)
    if settings.ckpt_path is not None:
        raise OptionError(
            "ckpt_path resumes one run. To start all from its weights, use init_from."
        )
    settings.seed = (settings.seed or 0) if first_seed is None else first_seed
    objects = identify(settings.options)
    with quiet_lightning():
        cli = RLCLI(settings)
        if cli.build_trainer().world_size > 1:
            raise OptionError("Each of these runs takes one device. Run several at once with jobs.")
    chosen = cli.model.run_state.settings["trainer"]
    root = Path(chosen.get("default_root_dir") or "").expanduser()
    trainer = {name: value for name, value in chosen.items() if name not in _IGNORED}
    plain = dataclasses.replace(settings, trainer=trainer, other_flags=[])
    identity = plain.to_config() | ({"objects": objects} if objects else {})
    return Task(plain, cli.model, settings.seed, root, identity)


def train_and_score(
    settings: Settings, seed: int, root: Path, episodes: int, watch: Watcher | None = None
) -> Result:
    """Goes on from a run that is already under `root`."""
    settings = dataclasses.replace(settings, seed=seed)
    earlier = max(root.glob(f"*/*/{LAST}"), key=lambda path: path.stat().st_mtime, default=None)
    stopwatch = _Stopwatch(watch)
    with quiet_lightning(), contextlib.redirect_stdout(io.StringIO()):
        cli = RLCLI(settings)
        trainer: Any = cli.build_trainer(default_root_dir=root)
        trainer.loggers = _loggers_in(root, trainer.loggers)
        silent = [each for each in trainer.callbacks if not isinstance(each, ProgressBar)]
        trainer.callbacks = [*silent, stopwatch]
        try:
            trainer.fit(cli.model, ckpt_path=earlier)
        except SystemExit as stop:  # The run has saved itself, and the study must stop too.
            raise KeyboardInterrupt if stop.code in (1, 128 + signal.SIGINT) else stop from None
        finally:
            for logger in trainer.loggers:
                if isinstance(logger, WandbLogger):  # Or the next run would join this one's.
                    logger.experiment.finish()
        model, folder = cli.model, cli.model.run_folder
        assert folder is not None
        checkpoint = folder / (BEST if (folder / BEST).exists() else LAST)
        score = score_checkpoint(model, checkpoint, episodes, type(trainer.accelerator)())
    threshold, last = model.options.reward_threshold, model.progress.last_evaluation
    solved = threshold is not None and last is not None and last >= threshold
    seconds = math.nan if earlier else stopwatch.seconds
    return Result(seed, score, model.num_timesteps, seconds, solved, folder, episodes)


def _loggers_in(root: Path, loggers: list[Logger]) -> list[Logger]:
    """A logger that writes a folder would take the run out of the study's own."""
    tables = [CSVLogger(root)] if any(isinstance(each, CSVLogger) for each in loggers) else []
    others = [each for each in loggers if not isinstance(each, CSVLogger | TensorBoardLogger)]
    return [TensorBoardLogger(root), *tables, *others]


def score_checkpoint(
    model: RLModule, checkpoint: Path, episodes: int, accelerator: Any = "cpu"
) -> float:
    """A test draws on a stream of its own, so no episode has helped to choose the checkpoint."""
    model.options = model.options.model_copy(update={"n_eval_episodes": episodes})
    trainer = Trainer(
        accelerator=accelerator,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    return float(trainer.test(model, ckpt_path=checkpoint, verbose=False)[0]["test/episode_return"])


class _Stopwatch(Callback):
    def __init__(self, watch: Watcher | None) -> None:
        self.seconds = 0.0
        self._watch = watch
        self._began = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self.on_validation_end(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, RLModule)
        compiling = pl_module.run_state.watch.build_seconds
        self.seconds = time.perf_counter() - self._began - compiling
        if self._watch is not None:
            self._watch(pl_module, self.seconds)
