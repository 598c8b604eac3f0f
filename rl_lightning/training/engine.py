"""Chooses between the eager and the compiled path, and keeps the figures that updates report."""

import functools
from typing import Any, Literal, NamedTuple

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from rl_lightning.console import say
from rl_lightning.experience.stream import ExperienceStream
from rl_lightning.training import compiler, cuda_graphs
from rl_lightning.training.flat_update import FlatUpdate, check_optimizer
from rl_lightning.training.inductor import Program, Uncompilable
from rl_lightning.training.update import VETO, LightningUpdate, Update

_STEP_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")

# Rough costs in seconds. They are constants, not measurements, so that a seed gives one result.
_BUILD = 8.0
_CAPTURE = 0.1
_SAVED_PER_UPDATE = 1e-3
_SAVED_PER_ACTION = 4e-5

_EXAMPLE_ROWS = 251  # For a build that takes any number of rows.

_SMALL_UPDATE = 3e7
"""Up to this many rows times weights, an update is mostly overhead, and one thread is quickest."""


class Workload(NamedTuple):
    """The work that a run's settings plan."""

    updates: float
    actor_calls: float
    rows: int
    """In one update; a typical figure if `rows_vary`."""
    rows_vary: bool = False


def is_small(policy: Any, workload: Workload) -> bool:
    weights = sum(weight.numel() for weight in policy.parameters())
    return not policy.encoder.is_deep and weights * workload.rows <= _SMALL_UPDATE


class Engine:
    def __init__(self, module: Any, stream: ExperienceStream) -> None:
        self._module = module
        self._stream = stream
        self._reports: list[Tensor] = []
        self._step: FlatUpdate | LightningUpdate
        self._obstacle: Uncompilable | None = None
        """Why updates cannot be compiled."""
        try:
            self._check_plain_setup()
            self._step = FlatUpdate(module, module.trainer.optimizers[0])
        except Uncompilable as reason:
            self._obstacle = reason
            self._step = LightningUpdate(module, stream.ranks)

    def compile(self, setting: Literal["auto"] | bool, workload: Workload) -> None:
        """Compiles what can be, if `setting` asks for it or the workload repays the build."""
        module, actor, step = self._module, self._stream.actor, self._step
        if setting is False or (setting == "auto" and not self._repays(workload)):
            return
        on_cuda = module.device.type == "cuda"
        try:
            self._check_device()
            if not on_cuda:
                compiler.require_compiler()
        except Uncompilable as reason:
            say(f"Training eagerly, because {reason}.")
            return

        programs: dict[str, Program] = {}
        if isinstance(step, FlatUpdate):
            rows = _EXAMPLE_ROWS if workload.rows_vary else workload.rows
            example = module.example_batch(rows)
            programs["Updating"] = step.program(example, any_rows=workload.rows_vary)
        else:
            say(f"Updating eagerly, because {self._obstacle}.")
        programs["Acting"] = compiler.program_over(
            actor.policy, actor.choose_into, actor.allocate_buffers()
        )

        build = cuda_graphs.capture_programs if on_cuda else compiler.compile_programs
        for name, result in build(programs).items():
            if isinstance(result, Uncompilable):
                say(f"{name} eagerly, because {result}.")
            elif name == "Acting":
                actor.compiled = functools.partial(result, programs[name].inputs)
            elif isinstance(step, FlatUpdate):
                step.runner = result
        runners = {"acting": actor.compiled, "updates": getattr(step, "runner", None)}
        if parts := [name for name, runner in runners.items() if runner is not None]:
            say(f"Training with compiled {' and '.join(parts)}.")

    def close(self) -> None:
        if isinstance(self._step, FlatUpdate):
            self._step.release()

    def update(self, batch: Any) -> Update:
        step = self._step
        if isinstance(step, FlatUpdate) and (change := step.change()):
            say(f"Updating eagerly from here on, because {change}.")
            self._stream.progress.setup_changes = True
            step.release()
            step = self._step = LightningUpdate(self._module, self._stream.ranks)
        report, *errors = step(batch)
        self._reports.append(report)
        vetoed = step.names[-1] == VETO and report.tolist()[-1] > 0
        return Update(not vetoed, errors[0] if errors else None)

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

    def _repays(self, workload: Workload) -> bool:
        updates = workload.updates if self._obstacle is None else 0
        saved = updates * _SAVED_PER_UPDATE + workload.actor_calls * _SAVED_PER_ACTION
        if self._module.device.type == "cuda":
            return saved > _CAPTURE
        on_cpu = self._module.device.type == "cpu"
        return on_cpu and not self._stream.policy.encoder.is_deep and saved > _BUILD

    def _check_device(self) -> None:
        if self._module.device.type not in ("cpu", "cuda"):
            raise Uncompilable("only the CPU and CUDA have a compiled path")

    def _check_plain_setup(self) -> None:
        trainer = self._module.trainer
        self._check_device()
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
