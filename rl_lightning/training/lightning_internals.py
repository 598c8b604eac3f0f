"""Every use of Lightning's private interface, and of its loops.

Its loops count batches and epochs of a known length. Ours count environment steps: an epoch is the
stretch between two evaluations, however many blocks that takes.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from rl_lightning.experience.progress import Progress

FolderLogger = TensorBoardLogger | CSVLogger
Opening = Callable[[Any], contextlib.AbstractContextManager[object]]


def enclose_next_call(trainer: Trainer, opening: Opening) -> None:
    """Runs the `fit`, `test` or other call that has begun inside `opening(ckpt_path)`.

    No hook will do: by the first that knows `ckpt_path`, the loggers have made a new folder.
    """
    vars(trainer)["_run"] = functools.partial(_run_enclosed, trainer, opening)


def _run_enclosed(trainer: Trainer, opening: Opening, model: LightningModule, **given: Any) -> Any:
    del vars(trainer)["_run"]
    with opening(given["ckpt_path"]):
        return trainer._run(model, **given)


@contextlib.contextmanager
def after_all_hooks(loop: object, method: str, action: Callable[[], Any]) -> Iterator[None]:
    """A loop reads `should_stop` right after its `on_advance_start` and `on_advance_end`."""
    original = getattr(loop, method)
    setattr(loop, method, lambda *arguments: (original(*arguments), action()))
    try:
        yield
    finally:
        delattr(loop, method)


def set_step_counters(trainer: Trainer, progress: Progress) -> None:
    """`global_step` counts updates on both paths, and all curves run over environment steps."""
    epoch_loop = trainer.fit_loop.epoch_loop
    updates = epoch_loop.manual_optimization.optim_step_progress.total
    updates.ready = updates.completed = progress.updates
    epoch_loop._batches_that_stepped = progress.timesteps


def set_epoch(trainer: Trainer, epoch: int) -> None:
    for tracker in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
        vars(tracker).update(dict.fromkeys(vars(tracker), epoch))


def end_epoch(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def validate_now(trainer: Trainer) -> None:
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


@contextlib.contextmanager
def saving_past_multiples(saver: ModelCheckpoint, before: Callable[[], int]) -> Iterator[None]:
    """It saves if `global_step % every_n_train_steps` is 0, but a block takes many steps at once.

    `before` gives the step at which the block began.
    """

    class Interval(int):
        def __rmod__(self, step: int) -> int:
            return step // self == before() // self

    interval = saver._every_n_train_steps
    saver._every_n_train_steps = Interval(interval)
    try:
        yield
    finally:
        saver._every_n_train_steps = interval


def has_step_trigger(saver: ModelCheckpoint) -> bool:
    return saver._every_n_train_steps > 0


def has_fixed_version(logger: FolderLogger) -> bool:
    return logger._version is not None


def point_logger_at(logger: FolderLogger, folder: Path) -> None:
    """The logger's next write goes to `folder`."""
    close_logger(logger)
    if has_fixed_version(logger) and Path(logger.log_dir).resolve() == folder.resolve():
        return
    numbered = re.fullmatch(r"version_(0|[1-9]\d*)", folder.name)
    if numbered and Path(logger.root_dir).resolve() == folder.parent.resolve():
        logger._version = int(numbered[1])
    else:  # A whole path wins wherever Lightning joins the three.
        logger._root_dir, logger._name, logger._version = str(folder.parent), "", str(folder)


def close_logger(logger: FolderLogger) -> None:
    if logger._experiment is not None:
        logger.finalize("success")
        logger._experiment = None
