"""A run's updates: their schedules, their count, and the check that they have not diverged."""

import math
import time
from typing import TYPE_CHECKING, Any

import torch

from rl_lightning import seeding
from rl_lightning.errors import DivergenceError, OptionError
from rl_lightning.training.curves import CurveWriter
from rl_lightning.training.engine import Engine
from rl_lightning.training.update import Update

if TYPE_CHECKING:
    from rl_lightning.algorithms.base import RLModule


class Learner:
    def __init__(self, module: "RLModule", curves: CurveWriter) -> None:
        if module.trainer.lr_scheduler_configs:
            raise OptionError("Nothing would step that scheduler. Give learning_rate a schedule.")
        self.engine = Engine(module, module.stream)
        self.compile_seconds = 0.0
        self._module = module
        self._progress = module.progress
        self._curves = curves
        self._optimizer = module.trainer.optimizers[0]
        self._scheduled_at = -1
        self._has_compiled = False
        if self._progress.updates or module.device.type != "cpu":
            self._compile()

    @property
    def learning_rate(self) -> float:
        return self._optimizer.param_groups[0]["lr"]

    def set_learning_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._progress.scheduled_rates = [rate] * len(self._optimizer.param_groups)

    def update(self, batch: Any) -> Update:
        if not self._has_compiled:
            self._compile()
        if self._scheduled_at != self._progress.timesteps:
            self._scheduled_at = self._progress.timesteps
            if (rate := self._module.advance_schedules().get("learning_rate")) is not None:
                self._follow_schedule(rate)
        update = self.engine.update(batch)
        self._progress.updates += update.applied
        return update

    def take_reports(self) -> tuple[dict[str, float], int]:
        """The mean of each figure since the last call, and the number of updates behind it."""
        reports, count = self.engine.take_reports()
        if count and not math.isfinite(reports["loss"] + self.engine.weight_sum()):
            raise DivergenceError(
                f"By step {self._progress.timesteps:,}, the loss ({reports['loss']}) or the "
                "weights were no longer finite. No checkpoint holds them. Try a lower "
                "learning_rate, or normalize_rewards."
            )
        return reports, count

    def _follow_schedule(self, rate: float) -> None:
        """A rate that a callback has set stays as it is."""
        scheduled = self._progress.scheduled_rates
        for place, group in enumerate(self._optimizer.param_groups):
            if place == len(scheduled):  # A group that was added during the run.
                scheduled.append(group["lr"])
            if group["lr"] == scheduled[place]:
                group["lr"] = scheduled[place] = rate

    def _compile(self) -> None:
        """On a CPU it waits for the first update, so a faulty environment fails without a build."""
        self._has_compiled = True
        began = time.perf_counter()
        setting = self._module.options.compile
        if setting == "auto" and self._module.session.trainer.fast_dev_run:
            return
        with seeding.globals_restored(), torch.autocast("cpu", enabled=False):
            self.engine.compile(setting, self._module.workload())
        self.compile_seconds = time.perf_counter() - began
        self._curves.discount(self.compile_seconds)
