"""Chooses between the eager and the compiled path, and keeps the figures that updates report."""

from typing import Any

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from rl_lightning.console import say
from rl_lightning.experience.stream import ExperienceStream
from rl_lightning.training import compiler
from rl_lightning.training.acceleration import (
    CALLS_WORTH_A_FIRST_TRACE,
    Setting,
    Workload,
    accelerate,
    acting_program,
    choose_method,
    quicken,
    require_device,
)
from rl_lightning.training.constants import Constants
from rl_lightning.training.flat_update import FlatUpdate, check_optimizer
from rl_lightning.training.programs import Uncompilable
from rl_lightning.training.update import VETO, LightningUpdate, Update

_STEP_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")

_EXAMPLE_ROWS = 251  # For a build that takes any number of rows.


class Engine:
    def __init__(self, module: Any, stream: ExperienceStream) -> None:
        self._module = module
        self._stream = stream
        self._reports: list[Tensor] = []
        self._constants: Constants | None = None
        self._step: FlatUpdate | LightningUpdate
        self._obstacle: Uncompilable | None = None
        """Why updates cannot be compiled."""
        try:
            self._check_plain_setup()
            self._step = FlatUpdate(module, module.trainer.optimizers[0])
        except Uncompilable as reason:
            self._obstacle = reason
            self._step = LightningUpdate(module, stream.ranks)

    def compile(self, setting: Setting, workload: Workload) -> None:
        """Speeds up what can be, if `setting` asks for it or the workload repays the cost."""
        actor, step = self._stream.actor, self._step
        if self._stream.progress.setup_changes:
            return
        if self._obstacle is not None:
            workload = workload._replace(updates=0)
        try:
            method = choose_method(setting, actor.policy, workload)
        except Uncompilable as reason:
            say(f"Training eagerly, because {reason}.")
            return
        if method == "compiled" and (missing := compiler.missing_compiler()):
            say(f"There is no C++ compiler ({missing}). With one, training would be quicker.")
            method = "traced"
        if method is None:
            if setting == "auto" and workload.actor_calls > CALLS_WORTH_A_FIRST_TRACE:
                quicken(actor)
            return

        constants = self._constants = Constants(actor.policy)
        programs = {"Acting": acting_program(actor)}
        if not isinstance(step, FlatUpdate):
            say(f"Updating eagerly, because {self._obstacle}.")
        elif method == "compiled" or not workload.rows_vary:
            rows = _EXAMPLE_ROWS if workload.rows_vary else workload.rows
            example = self._module.example_batch(rows)
            update = step.program(
                example, constants, any_rows=workload.rows_vary, fused=method != "compiled"
            )
            programs = {"Updating": update, **programs}  # The longer build starts first.

        for name, result in accelerate(programs, method).items():
            if isinstance(result, Uncompilable):
                say(f"{name} eagerly, because {result}.")
            elif name == "Acting":
                actor.runner = result
                actor.before_acting = self._check_constants if constants.has_users_code else None
            elif isinstance(step, FlatUpdate):
                step.runner = result
        runners = {"acting": actor.runner, "updates": getattr(step, "runner", None)}
        if parts := [name for name, runner in runners.items() if runner is not None]:
            say(f"Training with {method} {' and '.join(parts)}.")

    def close(self) -> None:
        if isinstance(self._step, FlatUpdate):
            self._step.release()

    def update(self, batch: Any) -> Update:
        self._check_constants()
        step = self._step
        report, *errors = step(batch)
        self._reports.append(report)
        vetoed = step.names[-1] == VETO and report.tolist()[-1] > 0
        return Update(not vetoed, errors[0] if errors else None)

    @torch.no_grad()
    def weight_sum(self) -> float:
        """It is finite only if every weight is."""
        return float(sum(weights.sum() for weights in self._step.weights))

    def take_reports(self) -> tuple[dict[str, float], int]:
        """The mean of each figure since the last call, and the number of updates behind it."""
        reports, self._reports = self._reports, []
        if not reports:
            return {}, 0
        means = torch.stack(reports).cpu().double().mean(0).tolist()
        figures = {
            name: mean for name, mean in zip(self._step.names, means, strict=True) if name != VETO
        }
        return figures, len(reports)

    def _check_constants(self) -> None:
        """Leaves the quick paths for good, if something that they took to be fixed has changed."""
        step = self._step
        change = None if self._constants is None else self._constants.change()
        if change is None and isinstance(step, FlatUpdate):
            change = step.change()
        if change is not None:
            say(f"Training eagerly from here on, because {change}.")
            self._stream.progress.setup_changes = True
            self._constants = self._stream.actor.runner = None
            if isinstance(step, FlatUpdate):
                step.release()
                self._step = LightningUpdate(self._module, self._stream.ranks)
                self._step.names = step.names

    def _check_plain_setup(self) -> None:
        trainer = self._module.trainer
        require_device(self._module.device)
        check_optimizer(trainer.optimizers[0])
        if self._stream.progress.setup_changes:
            raise Uncompilable("the loss or the frozen weights change as the run goes")
        if trainer.world_size > 1:
            raise Uncompilable("the ranks must share their gradients")
        if trainer.precision != "32-true":
            raise Uncompilable(f"only precision 32 compiles, not {trainer.precision}")
        listeners = [
            (self._module, LightningModule),
            *((each, Callback) for each in trainer.callbacks),
        ]
        for listener, base in listeners:
            for hook in _STEP_HOOKS:
                if is_overridden(hook, listener, base):
                    raise Uncompilable(f"{type(listener).__name__}.{hook} must see every step")
