"""Joins an algorithm's objectives to the Trainer's optimisers."""

import contextlib
import dataclasses
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from rl_lightning.compiling.choice import WITHOUT_A_BUILD
from rl_lightning.compiling.tripwire import Tripwire
from rl_lightning.errors import OptionError
from rl_lightning.ranks import Ranks
from rl_lightning.training import lightning_internals
from rl_lightning.training.callbacks.hooks import listeners
from rl_lightning.training.refusals import first_override
from rl_lightning.training.session import SessionCallback
from rl_lightning.updates.learner import Learner
from rl_lightning.updates.schedules import follow_rate
from rl_lightning.updates.stock import StockStep, weights_in
from rl_lightning.updates.updater import Updater

_STEP_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "backward")


class Updating(SessionCallback):
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.lr_scheduler_configs:
            raise OptionError("Nothing would step that scheduler. Give learning_rate a schedule.")
        if not self.session.ckpt_path:
            follow_rate(trainer.optimizers, self.algorithm.current_learning_rate())

    def begin(self, trainer: Any, pl_module: LightningModule) -> None:
        session, algorithm, run = self.session, self.algorithm, self.run

        def follow_schedules() -> None:
            if (rate := algorithm.advance_schedules().get("learning_rate")) is not None:
                follow_rate(trainer.optimizers, rate)

        if "learning_rate" in session.changes:
            follow_rate(trainer.optimizers, algorithm.current_learning_rate(), overrule=True)
        inside_blocks = (getattr(pl_module, name).__module__ for name in ("learn", "update"))
        if not all(home.startswith("rl_lightning.") for home in inside_blocks):
            run.watch.tripwire = Tripwire(algorithm.modules())
            session.cleanup.callback(setattr, run.watch, "tripwire", None)
        updaters = self._updaters(trainer, pl_module)
        learner = session.learner = Learner(updaters, self.progress, follow_schedules)
        session.cleanup.callback(learner.close)
        if not (trainer.fast_dev_run and self.options.compile == "auto"):
            actor = session.dataset.stream.actor
            learner.plan(self.options.compile, session.workload, actor, run.watch, run.programs)
        if hooks := listeners("on_update_end", trainer, pl_module, run.watch):
            count = lambda _: lightning_internals.set_step_counters(trainer, self.progress)  # noqa: E731
            learner.listeners = [count, *hooks]
        buffers = pl_module.named_buffers()
        running = [each for name, each in buffers if name.endswith(("running_mean", "running_var"))]
        if running and run.ranks.count > 1:  # A checkpoint holds only one set, as of BatchNorm.
            learner.listeners.insert(0, lambda _: _make_equal(running, run.ranks))

    def _updaters(self, trainer: Trainer, pl_module: LightningModule) -> list[Updater]:
        objectives, wrapped = self.algorithm.objectives(), pl_module.optimizers()
        optimizers: list[Any] = wrapped if isinstance(wrapped, list) else [wrapped]
        is_single = len(objectives) == 1
        shares = [optimizers] if is_single else [[each] for each in optimizers]
        is_paired = len(shares) == len(objectives) and all(
            set(weights_in(share)) <= set(objective.weights)
            for share, objective in zip(shares, objectives.values(), strict=True)
        )
        if not (is_single or is_paired):
            raise OptionError(
                "configure_optimizers must return an optimiser for the weights of each objective, "
                f"in their order: {', '.join(objectives)}."
            )
        strategy, scaler = trainer.strategy, getattr(trainer.precision_plugin, "scaler", None)
        is_parallel = isinstance(strategy, ParallelStrategy)
        unsynced = strategy.block_backward_sync if is_parallel else contextlib.nullcontext  # type: ignore[attr-defined]

        def backward(loss: Tensor, weights: list[Tensor]) -> float:
            with unsynced():
                pl_module.manual_backward(loss, **({} if is_single else {"inputs": weights}))
            return 1.0 if scaler is None else scaler.get_scale()  # Only `step` unscales.

        obstacle, updaters = _obstacle(trainer, pl_module), []
        for (name, objective), share in zip(objectives.items(), shares, strict=True):
            limit = objective.max_grad_norm or self.options.max_grad_norm
            updater = Updater(
                name,
                dataclasses.replace(objective, max_grad_norm=limit),
                [each.optimizer for each in share],
                StockStep(share, backward, self.run.ranks),
                policy=self.algorithm.policy,
                layers=self.algorithm.modules,
                watch=self.run.watch,
                obstacle=obstacle,
            )
            updaters.append(updater)
        return updaters


def _make_equal(tensors: list[Tensor], ranks: Ranks) -> None:
    for own, mean in zip(tensors, ranks.average(tensors), strict=True):
        own.copy_(mean)


def _obstacle(trainer: Any, pl_module: LightningModule) -> str:
    """Why every update must go through Lightning's own backward and step, if so."""
    if pl_module.device.type not in WITHOUT_A_BUILD:
        return "only the CPU and CUDA have a compiled path"
    if trainer.precision != "32-true":
        return f"only precision 32 compiles, not {trainer.precision}"
    if len(weights := weights_in(trainer.optimizers)) > len(set(weights)):
        return "two optimisers share a weight"
    if hook := first_override(trainer, _STEP_HOOKS):
        return f"{hook} must see every step"
    return ""
