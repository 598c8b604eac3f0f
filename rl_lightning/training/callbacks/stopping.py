"""Stops all ranks at the end of one and the same block, whoever or whatever asks."""

import contextlib
import os
import signal
import threading
from typing import Any

from lightning import LightningModule, Trainer
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

from rl_lightning.training.session import Session, SessionCallback

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopping(SessionCallback):
    """Lightning's own handlers would stop in the middle of a block, or talk to the other ranks from
    inside the handler. These only take note. Lightning puts the earlier ones back after the fit.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._interrupted = False
        self._earlier = _handlers_under_slurm()
        self._requeuers: dict[int, Any] = {}
        self._requeue_signal: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in _handlers_under_slurm().items():
                if handler != self._earlier[number]:
                    self._requeuers[number] = handler
                    signal.signal(number, lambda got, _: setattr(self, "_requeue_signal", got))
            for number in _SIGNALS:
                signal.signal(number, self._take_note)
        if trainer.received_sigterm:
            self.session.signal = signal.SIGTERM

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.session.signal is not None:
            trainer.strategy.barrier()
            raise SystemExit(128 + self.session.signal)

    def agree(self, trainer: Trainer) -> None:
        own = trainer.should_stop, self.session.signal, self._requeue_signal
        wishes = self.run.ranks.gather(own)
        for number in {number for *_, number in wishes if number is not None}:
            self._requeue_signal = None
            self._requeuers[number](number, None)
        for should_stop, stop_signal, _ in wishes:
            trainer.should_stop |= should_stop or stop_signal is not None
            if stop_signal is not None:
                self.session.signal = stop_signal
                trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None

    def _take_note(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        if self.session.signal is None and not self.run.ranks.index:
            with contextlib.suppress(OSError):  # `print` is not safe inside a handler.
                os.write(2, b"\nStopping after this block, to save. Ctrl-C again quits at once.\n")
        self.session.signal = number


def _handlers_under_slurm() -> dict[int, Any]:
    numbers = signal.valid_signals() if SLURMEnvironment.detect() else ()
    return {number: signal.getsignal(number) for number in numbers}
