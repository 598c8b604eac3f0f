"""Which folder a fit gets, and how its loggers are led there."""

import contextlib
import csv
import secrets
import shutil
import warnings
from pathlib import Path
from typing import Any

import filelock
from lightning import Trainer
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch.loggers import CSVLogger

from rl_lightning.checkpoints.file import SECTION
from rl_lightning.checkpoints.run_folder import LAST, belongs_to, is_unused, make_numbered_folder
from rl_lightning.checkpoints.run_folder import RunFolder as RunFolder
from rl_lightning.console import say
from rl_lightning.errors import OptionError
from rl_lightning.reports.events import EVENT_FILES, drop_events_after
from rl_lightning.training import lightning_internals
from rl_lightning.training.lightning_internals import FolderLogger
from rl_lightning.training.session import Session

_REQUEUED = "hpc_ckpt_*.ckpt"  # What Lightning saves when SLURM takes a job's machine away.


def reopen(trainer: Trainer, session: Session, checkpoint: dict[str, Any]) -> RunFolder | None:
    """The run of which this is the latest checkpoint. Any other starts a new folder."""
    section, run, path = checkpoint[SECTION], session.run, Path(str(session.ckpt_path)).absolute()
    run.settings["seed_everything"], run.run_id = section["settings"].get("seed_everything"), ""
    home = path.parent.parent if path.parts[-2:] == LAST.parts else None
    if path.match(_REQUEUED) and section["folder"] and SLURMEnvironment.detect():
        home = Path(section["folder"])
    if home is None or not trainer.is_global_zero or not belongs_to(home, section["run_id"]):
        return None
    run.run_id = section["run_id"]
    return session.cleanup.enter_context(contextlib.closing(RunFolder.reopen(home.resolve())))


def claim(
    trainer: Trainer, session: Session, folder: RunFolder | None, checkpoint: dict[str, Any] | None
) -> RunFolder:
    """In a reopened `folder`, the points after `checkpoint` go, since they will be logged again."""
    run, description = session.run, session.algorithm.description
    step = checkpoint[SECTION]["progress"]["timesteps"] if folder and checkpoint else None
    if folder is None:
        stays = session.pacing.finished and not checkpoint and run.folder and run.folder.is_dir()
        folder = RunFolder.reopen(run.folder) if stays and run.folder else _new(trainer, run.run_id)
        session.cleanup.callback(folder.close)
    if folder.is_new or not run.run_id:
        run.run_id = secrets.token_hex(8)
    loggers = _folder_loggers(trainer)
    for logger in [each for each in loggers if each.root_dir == loggers[0].root_dir]:
        lightning_internals.point_logger_at(logger, folder.path)
        if isinstance(logger, CSVLogger):
            _carry_over_rows(logger, step)
    for events in folder.path.rglob(EVENT_FILES) if step is not None else ():
        drop_events_after(events, step or 0)
    folder.label(run.run_id, description.config(run.settings), description.identity)
    run.folder = folder.path
    return folder


def discard_if_unused(trainer: Trainer, folder: RunFolder) -> None:
    if folder.is_new and not any(folder.path.rglob("*.ckpt")):
        for logger in _folder_loggers(trainer):
            lightning_internals.close_logger(logger)
        shutil.rmtree(folder.path, ignore_errors=True)


def _new(trainer: Trainer, run_id: str) -> RunFolder:
    """The folder that the logger asks for, if no run has it; or else the next `version_N`."""
    loggers = _folder_loggers(trainer)
    root = loggers[0].root_dir if loggers else f"{trainer.default_root_dir}/lightning_logs"
    if "://" in root:
        raise OptionError(
            f"A run's folder must be local or mounted, and {root} is not. To save there too, give "
            "it to a ModelCheckpoint as dirpath."
        )
    try:
        if loggers and lightning_internals.has_fixed_version(loggers[0]):
            wanted = Path(loggers[0].log_dir)
            if is_unused(wanted) or belongs_to(wanted, run_id):  # The same Trainer, called again.
                with contextlib.suppress(filelock.Timeout):
                    return RunFolder(wanted, is_new=not wanted.exists())
            say(f"{wanted} is in use, so this run gets a new folder.")
        return RunFolder(make_numbered_folder(Path(root).expanduser(), "version"), is_new=True)
    except OSError as error:
        raise OptionError(
            f"Cannot make a run folder in {root}: {error.strerror}. Set default_root_dir."
        ) from None


def _folder_loggers(trainer: Trainer) -> list[FolderLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, FolderLogger)]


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
