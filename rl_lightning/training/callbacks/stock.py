"""Makes Lightning's own callbacks do what they promise, although a batch holds many updates."""

import contextlib
import os
import types
from collections.abc import Iterable
from typing import Any

from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    ModelCheckpoint,
    ModelSummary,
    RichModelSummary,
    WeightAveraging,
)

from rl_lightning.training import lightning_internals
from rl_lightning.training.session import SessionCallback

_AUTOMATIC: Any = types.SimpleNamespace(automatic_optimization=True)


class StockAdapter(SessionCallback):
    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        self._timed = []
        for each in trainer.callbacks:
            if getattr(each, "config_filename", None) == "config.yaml":  # Of a user's LightningCLI.
                each.config_filename, each.overwrite = "config-own.yaml", True
            if isinstance(each, ModelCheckpoint) and lightning_internals.has_step_trigger(each):
                saving = lightning_internals.saving_past_multiples(each, lambda: self._step_before)
                self.session.cleanup.enter_context(saving)
            elif isinstance(each, ModelCheckpoint) and not each.every_n_epochs:
                self._timed.append(each)

    def begin(self, trainer: Any, pl_module: LightningModule) -> None:
        averagers = [each for each in trainer.callbacks if isinstance(each, WeightAveraging)]

        def average(_: object) -> None:
            lightning_internals.set_step_counters(trainer, self.progress)
            for averager in averagers:
                averager.on_train_batch_end(trainer, pl_module, None, None, 0)

        self.session.learner.listeners += [average] if averagers else []

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._step_before = self.progress.updates

    def save_by_the_clock(self, trainer: Any) -> None:
        """`ModelCheckpoint` looks at `train_time_interval` only under automatic optimisation."""
        for saver in self._timed:
            saver.on_train_batch_end(trainer, _AUTOMATIC, None, None, 0)


def skip_monitors(trainer: Any, cleanup: contextlib.ExitStack) -> None:
    """After a stop inside an epoch, its end would judge the new weights by an old score."""
    for each in trainer.callbacks:
        if isinstance(each, EarlyStopping | ModelCheckpoint) and each.monitor:
            vars(each)["on_train_epoch_end"] = lambda *_: None
            cleanup.callback(vars(each).pop, "on_train_epoch_end", None)


def amend_states(checkpoint: dict[str, Any], path: str, *, is_branch: bool) -> None:
    """The clock of `max_time` starts again, so that one command can be run slice after slice.

    A run that branches off does not take over the first one's files, which it would delete.
    """
    states = checkpoint.get("callbacks", {})
    for key, state in list(states.items()):
        is_last = os.path.realpath(state.get("last_model_path") or "") == os.path.realpath(path)
        if key == "Timer" or (is_branch and "best_k_models" in state and not is_last):
            del states[key]


def savers_last(callbacks: Iterable[Callback]) -> list[Callback]:
    return sorted(callbacks, key=lambda each: isinstance(each, Checkpoint))


def is_default(callback: Callback) -> bool:
    kind = type(callback)
    is_usual = kind in (ModelCheckpoint, ModelSummary, RichModelSummary)
    return is_usual and vars(kind()).items() <= vars(callback).items()
