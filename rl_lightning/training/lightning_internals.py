"""Every use of Lightning's private interface.

Its loops count batches and epochs of a known length. Ours count environment steps: an epoch is the
stretch between two evaluations, however many blocks that takes.
"""

import contextlib
import functools
import inspect
import re
import signal
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from rl_lightning.experience.progress import Progress

FolderLogger = TensorBoardLogger | CSVLogger


def lift_default_limit(trainer: Trainer) -> None:
    """A Trainer with no limit would warn, and stop after 1,000 epochs. Our budget rules instead."""
    if trainer.fit_loop.max_epochs is None:
        trainer.fit_loop.max_epochs = -1


@contextlib.contextmanager
def without_own_deprecations() -> Iterator[None]:
    """Lightning still uses a class that torch has deprecated, which no user can mend."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", module="lightning")
        yield


@contextlib.contextmanager
def paced_by_steps(trainer: Any, evaluation_due: Callable[[], bool]) -> Iterator[None]:
    """Validates when `evaluation_due`, and not at the start or at every early stop."""
    loop = trainer.fit_loop
    trainer.num_sanity_val_steps = 0
    log_every_n_steps = trainer.log_every_n_steps
    loop.epoch_loop._should_check_val_fx = lambda _: evaluation_due()
    loop._warn_if_modules_in_eval_mode = lambda: None  # Acting is in eval mode on purpose.
    loop._combined_loader = loop.epoch_loop.val_loop._combined_loader = None  # An earlier fit's.
    try:
        yield
    finally:
        trainer.log_every_n_steps = log_every_n_steps
        del loop.epoch_loop._should_check_val_fx, loop._warn_if_modules_in_eval_mode


@contextlib.contextmanager
def before_each_stop_check(trainer: Trainer, agree: Callable[[], None]) -> Iterator[None]:
    """Calls `agree` after all hooks that could set `should_stop`, and before a loop reads it."""
    fit_loop = trainer.fit_loop
    places = [
        (fit_loop, "on_advance_start"),
        (fit_loop.epoch_loop, "on_advance_end"),
        (fit_loop, "on_advance_end"),
    ]

    def then_agree(method: Callable[..., None], *arguments: Any) -> None:
        method(*arguments)
        agree()

    for loop, name in places:
        setattr(loop, name, functools.partial(then_agree, getattr(loop, name)))
    try:
        yield
    finally:
        for loop, name in places:
            delattr(loop, name)


def set_step_counters(trainer: Trainer, progress: Progress) -> None:
    """`global_step` counts updates on both paths, and all curves run over environment steps."""
    epoch_loop = trainer.fit_loop.epoch_loop
    updates = epoch_loop.manual_optimization.optim_step_progress.total
    updates.ready = updates.completed = progress.updates
    epoch_loop._batches_that_stepped = progress.timesteps


def forget_loops(checkpoint: dict[str, Any]) -> None:
    """Lightning's restart logic can repeat or skip a batch or a validation, so we set its counters.

    The clock of `max_time` starts again too, which lets one command be run slice after slice.
    """
    checkpoint.pop("loops", None)
    checkpoint.get("callbacks", {}).pop("Timer", None)


def set_epoch(trainer: Trainer, epoch: int) -> None:
    for tracker in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
        vars(tracker).update(dict.fromkeys(vars(tracker), epoch))


def end_epoch(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def validate_now(trainer: Trainer) -> None:
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def open_log_gate(trainer: Any, is_open: bool) -> None:
    """Decides whether this batch is one whose logged values reach the loggers."""
    trainer.log_every_n_steps = int(is_open)


def flush_logs(trainer: Trainer) -> None:
    """Writes this batch's values now, so before any checkpoint, and never again."""
    connector = trainer._logger_connector
    if connector.should_update_logs:
        connector._callback_metrics.update(connector.metrics["callback"])
        connector.log_metrics(connector.metrics["log"])
        for result in (trainer._results or {}).values():
            result._forward_cache = None
            if trainer.strategy.root_device.type == "cpu":
                # Each `self.log` would search the result for tensors to move: most of its cost.
                vars(result)["to"] = functools.partial(_unmoved, result)


def _unmoved(result: Any, *_: Any, **__: Any) -> Any:
    return result


def checkpoint_to_load() -> Path | None:
    """The `ckpt_path` of the call in progress.

    The Trainer publishes it only once its loggers have made a folder, which a resume must not.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not Trainer._run.__code__:
        frame = frame.f_back
    path = frame.f_locals["ckpt_path"] if frame else None
    return Path(path) if path else None


def has_fixed_version(logger: FolderLogger) -> bool:
    return logger._version is not None


def point_logger_at(logger: FolderLogger, folder: Path) -> None:
    """The logger's next write goes to `folder`."""
    close_logger(logger)
    numbered = re.fullmatch(r"version_(0|[1-9]\d*)", folder.name)
    logger._version = int(numbered[1]) if numbered else folder.name
    if Path(logger.log_dir).resolve() != folder.resolve():
        logger._root_dir, logger._name = str(folder.parent.parent), folder.parent.name
        vars(logger).update(_save_dir=logger._root_dir, _sub_dir=None)


def close_logger(logger: FolderLogger) -> None:
    if logger._experiment is not None:
        logger.finalize("success")
        logger._experiment = None


def cluster_environment(trainer: Trainer) -> object:
    """A strategy for one device does not publish it."""
    return trainer._accelerator_connector.cluster_environment


def kill_launched_ranks(trainer: Trainer) -> None:
    """After a failure, the other ranks would wait for this one for half an hour."""
    if isinstance(trainer.strategy.launcher, _SubprocessScriptLauncher):
        trainer.strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
