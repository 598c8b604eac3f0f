"""Stops all ranks at the end of one and the same block, whoever or whatever asks."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

from rl_lightning.ranks import Ranks
from rl_lightning.training import lightning_internals

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class BlockEnd(Callback):
    """Runs after the user's callbacks and before all that save.

    Lightning's own handlers would stop in the middle of a block, or talk to the other ranks from
    inside the handler. These only take note. Lightning puts the earlier ones back after the fit.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        """The signal that stopped the run, on any rank."""
        self._interrupted = False
        self._requeue: Callable[[], object] | None = None
        self._is_requeue_due = False

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._is_first_rank = trainer.is_global_zero
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._take_note)
            self._defer_requeue(lightning_internals.cluster_environment(trainer))
        if trainer.received_sigterm:
            self.signal = signal.SIGTERM

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        lightning_internals.flush_logs(trainer)

    def agree(self, trainer: Trainer, ranks: Ranks) -> None:
        wishes = ranks.gather((trainer.should_stop, self.signal, self._is_requeue_due))
        if self._requeue is not None and any(is_due for *_, is_due in wishes):
            self._is_requeue_due = False
            self._requeue()
        for should_stop, number, _ in wishes:
            trainer.should_stop |= should_stop or number is not None
            if number is not None:
                self.signal = number
                trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None

    def _defer_requeue(self, cluster: Any) -> None:
        if (
            isinstance(cluster, SLURMEnvironment)
            and cluster.auto_requeue
            and cluster.requeue_signal
        ):
            number = cluster.requeue_signal
            if callable(handler := signal.getsignal(number)):
                self._requeue = functools.partial(handler, number, None)
                signal.signal(number, lambda *_: setattr(self, "_is_requeue_due", True))

    def _take_note(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        if self.signal is None and self._is_first_rank:
            with contextlib.suppress(OSError):  # `print` is not safe inside a handler.
                os.write(2, b"\nStopping after this block, to save. Ctrl-C again quits at once.\n")
        self.signal = number
