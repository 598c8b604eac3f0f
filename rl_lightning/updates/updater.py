"""One objective's updates, each by the quickest path that gives the right result."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.compiling.programs import Uncompilable
from rl_lightning.compiling.quick import Quick, Watch, Work
from rl_lightning.compiling.recording import Replay
from rl_lightning.console import say
from rl_lightning.experience.batches import columns, with_columns
from rl_lightning.objectives.losses import Loss
from rl_lightning.updates.flat import FlatGroup, FlatStep, settings_of, thawed_groups
from rl_lightning.updates.objective import VETO, Objective, Update, report_of
from rl_lightning.updates.stock import StockStep, weights_in

_EXAMPLE_ROWS = 251  # For a build that takes any number of rows.


class Updater:
    def __init__(
        self,
        name: str,
        objective: Objective,
        optimizers: Sequence[Optimizer],
        stock: StockStep,
        *,
        policy: nn.Module,
        layers: Callable[[], Iterable[nn.Module]],
        watch: Watch,
        obstacle: str,
    ) -> None:
        """`obstacle` is why the Trainer's settings allow only the `stock` step, if so."""
        self.name = name
        self.obstacle = self._lasting_obstacle = obstacle
        self.flat: FlatStep | None = None
        self.quick: Quick | None = None
        self.any_rows = False
        self._objective = objective
        self._optimizers, self._stock = optimizers, stock
        self._policy, self._layers, self._watch = policy, layers, watch
        self._is_shared = stock.ranks.count > 1
        """A flat step then ends at the gradients, and `_apply_mean` does the rest."""
        self._names: list[str] = []
        self._setup: list[Any] = []
        self._form: list[Any] | None = None
        """Of the batches that the quick path takes."""
        self._choose_step()

    def __call__(self, batch: Any, waiting: Sequence[Quick] = ()) -> Update:
        """If this needs a build, those `waiting` are built beside it."""
        if self._watch.tripwire is not None:
            self._look()
        if self._moment != self._watch.moment:
            self._choose_step()
        outputs = None
        if self.flat is not None:
            for group in self.flat.groups:
                group.take_rate()
                if self._watch.is_needed:
                    group.take_weights()
            outputs = self._update_quickly(batch, waiting)
        outputs = outputs or self._update_eagerly(batch)
        report, *errors = self._apply_mean(outputs) if self.flat and self._is_shared else outputs
        is_vetoed = self._names[-1] == VETO and report.tolist()[-1] > 0
        return Update(self.name, not is_vetoed, errors[0] if errors else None, self._names, report)

    @torch.no_grad()
    def weight_sum(self) -> float:
        """It is finite only if every weight is."""
        flats = self.flat and [group.tensors[0] for group in self.flat.groups]
        return float(sum(each.sum() for each in flats or weights_in(self._optimizers)))

    def release(self) -> None:
        for group in self.flat.groups if self.flat else ():
            group.release()
        self.flat = self._form = None

    def _look(self) -> None:
        self._watch.look()
        groups = (group for each in self._optimizers for group in each.param_groups)
        setup = [
            (settings_of(group), [w.requires_grad for w in group["params"]]) for group in groups
        ]
        if setup != self._setup:
            self._setup = setup
            self._watch.touch()

    def _update_eagerly(self, batch: Any) -> Sequence[Tensor]:
        loss = self._loss(batch)
        self._names, outputs = report_of(loss)
        if self.flat is not None:
            gradients = self.flat.gradients(loss.value, self.flat.weights)
            if self._is_shared:
                return [*gradients, *outputs]
            self.flat.apply(gradients, loss.veto, self.flat.state, fused=True)
        else:
            limit = self._objective.max_grad_norm
            outputs[0] = self._stock(loss.value, outputs[0], loss.veto is not None, limit)
        self._after()
        return outputs

    def _apply_mean(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Eagerly, so that ranks stay equal to the bit whichever path each took until here."""
        assert self.flat is not None
        shared = len(self.flat.groups) + 1
        *gradients, report = self._stock.ranks.average(outputs[:shared])
        veto = report[-1] > 0 if self._names[-1] == VETO else None
        self.flat.apply(gradients, veto, self.flat.state, fused=True)
        self._after()
        return [report.clone(), *outputs[shared:]]

    def _update_quickly(self, batch: Any, waiting: Sequence[Quick]) -> Sequence[Tensor] | None:
        """The program is made for the first batch. One of another form is left to eager."""
        quick, inputs = self.quick, columns(batch)
        if quick is None or not all(isinstance(each, Tensor) for each in inputs):
            return None
        form = [(each.shape[self.any_rows :], each.dtype) for each in inputs]
        if self.any_rows and ({each.shape[:1] for each in inputs} != {(max(len(inputs[0]), 2),)}):
            return None
        if form != self._form:
            if quick.history.inputs not in ("", repr(form)):
                return None
            quick.history.inputs, self._form = repr(form), form
            quick.assign(self._work(batch, fused=quick.method != "compiled"))
        if quick.is_due():
            quick.refresh(*waiting)
        if (runner := quick.runner) is None:
            return None
        return runner.function(runner.state + [each.contiguous() for each in inputs])

    def _work(self, batch: Any, *, fused: bool) -> Work:
        flat, inputs = self.flat, [each.detach() for each in columns(batch)]
        assert flat is not None
        if self.any_rows:
            inputs = [each[torch.arange(_EXAMPLE_ROWS) % len(each)] for each in inputs]
        inputs = [each.clone(memory_format=torch.contiguous_format) for each in inputs]

        def trial() -> Tensor:
            loss = self._loss(with_columns(batch, inputs))
            if not self._is_shared:
                self._after()
            return loss.value

        def run(state: Sequence[Tensor], inputs: Sequence[Tensor], replay: Replay) -> list[Tensor]:
            weights = flat.weights_over(state)
            replay.stand_ins.update(zip(map(id, flat.weights), weights, strict=True))
            example = with_columns(batch, inputs)
            with replay:
                loss = self._loss(example)
            self._names, outputs = report_of(loss)
            gradients = flat.gradients(loss.value, weights)
            if self._is_shared:
                return [*gradients, *outputs]
            flat.apply(gradients, loss.veto, state, fused)
            if self._objective.after is not None:
                with flat.lending(state, apart=not fused) as weights:
                    replay.stand_ins.update(zip(map(id, flat.weights), weights, strict=True))
                    with replay:
                        self._after()
            return outputs

        def settings() -> object:
            return [(len(group.weights), group.settings()) for group in flat.groups]

        return Work(
            trial,
            run,
            self._layers,
            flat.state,
            inputs,
            flat.weights,
            settings,
            self.any_rows,
            False,
        )

    def _choose_step(self) -> None:
        """It depends only on how things now stand, so a resumed run chooses alike."""
        self._moment = self._watch.moment
        self._modal = [
            layer for layer in self._policy.modules() if _has_modes(cast(type, type(layer)))
        ]
        try:
            if self._lasting_obstacle:
                raise Uncompilable(self._lasting_obstacle)
            groups = thawed_groups(self._optimizers)
            if not groups:
                raise Uncompilable("all its weights are frozen")
            present = (
                [list(map(id, each.weights)) for each in self.flat.groups] if self.flat else []
            )
            if present != [list(map(id, weights)) for *_, weights in groups]:
                self.release()
                flat_groups = [FlatGroup(*group) for group in groups]
                self.flat = FlatStep(flat_groups, self._objective.max_grad_norm)
            for group in self.flat.groups if self.flat else ():
                group.take_moments()
                group.take_weights()
            self.obstacle = ""
        except Uncompilable as reason:
            if self.quick is not None and not self.obstacle:
                say(f"{self.quick.name} eagerly, because {reason}.")
            self.release()
            self.obstacle = str(reason)

    def _loss(self, batch: Any) -> Loss:
        """The policy is in training mode only here.

        A frozen layer stays as it acts, and so do all for a single row, which has no statistics.
        """
        layers = self._modal if self._modal and columns(batch)[0].shape[:1] != (1,) else []
        for layer in layers:
            thawed = [weight.requires_grad for weight in layer.parameters(recurse=False)]
            layer.training = any(thawed) or not thawed
        try:
            loss = self._objective.loss(batch)
        finally:
            for layer in layers:
                layer.training = False
        return Loss(loss, {}) if isinstance(loss, Tensor) else loss

    def _after(self) -> None:
        if self._objective.after is not None:
            with torch.no_grad():
                self._objective.after()


@functools.cache
def _has_modes(kind: type) -> bool:
    """Whether a layer may learn and act differently, as BatchNorm does."""
    if kind.__module__.startswith("torch."):
        own = (each for base in kind.__mro__[:-2] for each in vars(base).values())
        return any("training" in each.__code__.co_names for each in own if inspect.isfunction(each))
    return not kind.__module__.startswith("rl_lightning.")
