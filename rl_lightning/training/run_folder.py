"""A run's folder: claimed by one process, and wound back to the checkpoint on resume."""

import contextlib
import csv
import itertools
import json
import re
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import filelock
import yaml
from lightning import Trainer
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch.loggers import CSVLogger

from rl_lightning.checkpoints.file import atomic_write
from rl_lightning.console import say
from rl_lightning.errors import CheckpointError, OptionError
from rl_lightning.reports.events import EVENT_FILES, drop_events_after
from rl_lightning.reports.runs import IDENTITY
from rl_lightning.training import lightning_internals
from rl_lightning.training.lightning_internals import FolderLogger

LAST = Path("checkpoints/last.ckpt")
BEST = Path("checkpoints/best.ckpt")
_REQUEUED = "hpc_ckpt_*.ckpt"  # What Lightning saves when SLURM takes a job's machine away.
_RUN_ID = ".run_id"
_WRITTEN_BY_A_RUN = (_RUN_ID, "config.yaml", "metrics.csv", "checkpoints/*")


class RunFolder:
    def __init__(self, path: Path, *, is_new: bool) -> None:
        """Raises `filelock.Timeout` if another process has the folder."""
        self.path = path
        self.is_new = is_new
        # The system drops the lock when its process ends, even by `kill -9`.
        self._lock = filelock.FileLock(path / ".lock", timeout=0, thread_local=False)
        self._lock.acquire()

    @classmethod
    def reopen(cls, path: Path) -> Self:
        try:
            return cls(path, is_new=False)
        except filelock.Timeout:
            raise CheckpointError(
                f"Another process is writing the run {path}. Stop it first, or resume from a copy "
                "of the checkpoint."
            ) from None
        except OSError as error:
            raise CheckpointError(
                f"Cannot write to the run {path}: {error.strerror}. Resume from a copy of the "
                "checkpoint."
            ) from None

    @classmethod
    def create(cls, trainer: Trainer, run_id: str) -> Self:
        """The folder that the logger asks for, if no run has it; or else the next `version_N`."""
        loggers = _folder_loggers(trainer)
        root = loggers[0].root_dir if loggers else f"{trainer.default_root_dir}/lightning_logs"
        if "://" in root:
            raise OptionError(f"Runs cannot be saved atomically to {root}. Use a mounted folder.")
        try:
            if loggers and lightning_internals.has_fixed_version(loggers[0]):
                wanted = Path(loggers[0].log_dir)
                is_free = not any(any(wanted.glob(name)) for name in _WRITTEN_BY_A_RUN)
                if is_free or _belongs_to(wanted, run_id):  # The same Trainer, called again.
                    with contextlib.suppress(filelock.Timeout):
                        return cls(wanted, is_new=not wanted.exists())
                say(f"{wanted} is in use, so this run gets a new folder.")
            return cls(make_numbered_folder(Path(root).expanduser(), "version"), is_new=True)
        except OSError as error:
            raise OptionError(
                f"Cannot make a run folder in {root}: {error.strerror}. Set default_root_dir."
            ) from None

    def direct_loggers(self, trainer: Trainer, resumed_at: int | None) -> None:
        """Points the loggers here. On resume, drops the points that will be logged again."""
        loggers = _folder_loggers(trainer)
        roots = [logger.root_dir for logger in loggers]
        for logger, root in zip(loggers, roots, strict=True):
            if root == roots[0]:
                lightning_internals.point_logger_at(logger, self.path)
                if isinstance(logger, CSVLogger):
                    _carry_over_rows(logger, resumed_at)
        if resumed_at is not None:
            for events in self.path.glob(EVENT_FILES):
                drop_events_after(events, resumed_at)

    def label(self, run_id: str, config: Mapping[str, Any], identity: Mapping[str, str]) -> None:
        if identity:
            with atomic_write(self.path / IDENTITY) as file:
                file.write(json.dumps(identity).encode())
        with atomic_write(self.path / _RUN_ID) as file:
            file.write(run_id.encode())
        with atomic_write(self.path / "config.yaml") as file:
            yaml.safe_dump(
                dict(config), file, encoding="utf-8", sort_keys=False, allow_unicode=True
            )

    def discard_if_unused(self, trainer: Trainer) -> None:
        if self.is_new and not any(self.path.rglob("*.ckpt")):
            for logger in _folder_loggers(trainer):
                lightning_internals.close_logger(logger)
            shutil.rmtree(self.path, ignore_errors=True)

    def release(self) -> None:
        self._lock.release()


def folder_of(checkpoint: Path, section: Mapping[str, Any]) -> Path | None:
    """The run of which this is the latest checkpoint. Any other starts a new folder."""
    checkpoint = checkpoint.absolute()
    if checkpoint.parts[-2:] == LAST.parts:
        folder = checkpoint.parent.parent.resolve()
    elif checkpoint.match(_REQUEUED) and section["folder"] and SLURMEnvironment.detect():
        folder = Path(section["folder"]).resolve()
    else:
        return None
    return folder if _belongs_to(folder, section["run_id"]) else None


def _belongs_to(folder: Path, run_id: str) -> bool:
    return (folder / _RUN_ID).is_file() and (folder / _RUN_ID).read_bytes() == run_id.encode()


def _folder_loggers(trainer: Trainer) -> list[FolderLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, FolderLogger)]


def make_numbered_folder(root: Path, name: str) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    taken = [re.fullmatch(rf"{name}_(\d+)", entry.name) for entry in root.iterdir()]
    for number in itertools.count(max((int(match[1]) for match in taken if match), default=-1) + 1):
        with contextlib.suppress(FileExistsError):  # Another run got there first.
            (root / f"{name}_{number}").mkdir()
            break
    return root.absolute() / f"{name}_{number}"


def _carry_over_rows(logger: CSVLogger, step: int | None) -> None:
    """A CSVLogger deletes the file that it finds, with a warning, so gets the rows again."""
    path = Path(logger.log_dir, "metrics.csv")
    rows: list[Any] = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
    with warnings.catch_warnings(action="ignore"):
        writer = logger.experiment
    writer.metrics += [
        row for row in rows if row["step"] and (step is None or int(row["step"]) <= step)
    ]
    writer.save()
