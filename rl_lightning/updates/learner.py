"""All the updates of a run: their paths, their count and their figures."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rl_lightning.compiling.choice import (
    Setting,
    Workload,
    choose_method,
    missing_compiler,
)
from rl_lightning.compiling.quick import History, Quick, Watch
from rl_lightning.console import say
from rl_lightning.errors import DivergenceError, OptionError, did_you_mean
from rl_lightning.experience.actor import Actor
from rl_lightning.experience.progress import Progress
from rl_lightning.updates.objective import VETO, Update
from rl_lightning.updates.updater import Updater

_TIDY_INTERVAL = 256
_CALLS_WORTH_A_FIRST_TRACE = 800  # Of an actor. A process's first trace also sets the tracer up.


class Learner:
    def __init__(
        self, updaters: Sequence[Updater], progress: Progress, follow_schedules: Callable[[], None]
    ) -> None:
        """The first objective's updates are the ones that count."""
        self.listeners: list[Callable[[Update], None]] = []
        self.recorded: list[tuple[str, float, int]] = []
        """The algorithm's own figures, beside those of its losses."""
        self._updaters = {updater.name: updater for updater in updaters}
        self._first = updaters[0]
        self._progress = progress
        self._follow_schedules = follow_schedules
        self._scheduled_at = -1
        self._updates: list[Update] = []
        self._start: Callable[[], None] | None = None
        self._waiting: list[Quick] = []

    def plan(
        self,
        setting: Setting,
        workload: Workload,
        actor: Actor,
        watch: Watch,
        histories: dict[str, History],
    ) -> None:
        """Speeds up what can be, if `setting` asks for it or the workload repays the cost."""
        device = actor.policy.device
        free = sum(not updater.obstacle for updater in self._updaters.values())
        workload = workload._replace(updates=free * workload.updates)
        is_deep = actor.policy.encoder.is_deep
        method = choose_method(setting, device, workload, actor.rows, is_deep=is_deep)
        if method == "compiled" and (missing := missing_compiler()):
            say(f"There is no C++ compiler ({missing}). With one, training would be quicker.")
            method = "traced"
        if method is None:
            if setting is True:
                say("Training eagerly, because only the CPU and CUDA have a compiled path.")
            elif setting == "auto" and workload.actor_calls > _CALLS_WORTH_A_FIRST_TRACE:
                actor.quicken(watch)
            return

        def quick(name: str) -> Quick:
            return Quick(name, method, watch, histories.setdefault(name, History()))

        for updater in self._updaters.values():
            name = "Updating" if len(self._updaters) == 1 else f"Updating {updater.name}"
            if updater.obstacle:
                say(f"{name} eagerly, because {updater.obstacle}.")
            if method == "compiled" or not workload.rows_vary:
                updater.quick, updater.any_rows = quick(name), workload.rows_vary
        acting = quick("Acting")
        acting.assign(actor.work())
        # On a CPU it waits for the first update, so a faulty environment fails without a build.
        if self._progress.updates or device.type != "cpu":
            actor.quick = acting
        else:
            self._waiting = [acting]

        def start() -> None:
            actor.quick, self._start, self._waiting = acting, None, []
            if acting.is_due():
                acting.refresh()
            parts = {"acting": acting, "updates": self._first.quick}
            if names := [name for name, each in parts.items() if each and each.runner]:
                say(f"Training with {method} {' and '.join(names)}.")

        self._start = start

    def update(self, batch: Any, name: str | None) -> Update:
        progress, updater = self._progress, self._first if name is None else self._updater(name)
        if self._scheduled_at != progress.timesteps:
            self._scheduled_at = progress.timesteps
            self._follow_schedules()
        if updater is self._first and progress.updates % _TIDY_INTERVAL == 0:
            for each in self._updaters.values():
                for group in each.flat.groups if each.flat else ():
                    group.tidy()
        update = updater(batch, self._waiting)
        if self._start is not None:
            self._start()
        progress.updates += update.applied and updater is self._first
        self._updates.append(update)
        for listener in self.listeners:
            listener(update)
        return update

    def take_figures(self) -> list[tuple[str, float, int]]:
        """Each figure's name, its mean since the last call, and the number of updates behind it."""
        reports: dict[tuple[str, ...], list[torch.Tensor]] = {}
        for update in self._updates:
            reports.setdefault((update.objective, *update.names), []).append(update.values)
        figures, total, self._updates, self.recorded = self.recorded, 0.0, [], []
        for (objective, _, *names), rows in reports.items():
            means = torch.stack(rows).cpu().double().mean(0).tolist()
            names.insert(0, "loss" if objective == self._first.name else f"{objective}_loss")
            figures += [(n, m, len(rows)) for n, m in zip(names, means, strict=True) if n != VETO]
            total += means[0]
        if reports and not math.isfinite(
            total + sum(map(Updater.weight_sum, self._updaters.values()))
        ):
            raise DivergenceError(
                f"By step {self._progress.timesteps:,}, the loss ({total}) or the weights were no "
                "longer finite. No checkpoint holds them. Try a lower learning_rate, or "
                "normalize_rewards."
            )
        return figures

    def close(self) -> None:
        for updater in self._updaters.values():
            updater.release()

    def _updater(self, name: str) -> Updater:
        if name not in self._updaters:
            raise OptionError(
                f"There is no objective '{name}'.{did_you_mean(name, self._updaters)}"
            )
        return self._updaters[name]
