"""The same gradient step as one compiled call: the module's `loss`, clipping, and torch's Adam."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from rl_lightning.experience.transitions import columns, with_columns
from rl_lightning.objectives.losses import Loss
from rl_lightning.training.compiler import call_with_state, named_state
from rl_lightning.training.inductor import Program, Runner, Uncompilable
from rl_lightning.training.update import learning_mode, report_of

_ADAM_SETTINGS = ("betas", "eps", "weight_decay", "maximize", "decoupled_weight_decay")


class CompiledUpdate:
    """Keeps all weights in one tensor, and Adam's moments likewise, which makes one loop of Adam.

    The module and the optimiser hold views of those tensors. So checkpoints look the same on both
    paths, and a batch of an odd size can take the eager one.
    """

    def __init__(
        self, module: Any, optimizer: torch.optim.Optimizer, example: Any, *, any_rows: bool
    ) -> None:
        groups = optimizer.param_groups
        is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        if not is_adam or len(groups) > 1 or groups[0]["amsgrad"]:
            raise Uncompilable("only plain Adam and AdamW compile, with one group of parameters")
        self.names: list[str] = []
        self.runner: Runner
        self._module = module
        self._group = groups[0]
        self._example = example
        self._rows = None if any_rows else len(example.actions)
        self._rate = torch.zeros(())
        self._rate_value = 0.0
        self._numbers_read: dict[str, float] = {}

        weights: list[Tensor] = self._group["params"]
        state = named_state(module)
        name_of = {id(tensor): name for name, tensor in state.items()}
        self._shapes = {name_of[id(weight)]: weight.shape for weight in weights}
        self._others = {name: tensor for name, tensor in state.items() if name not in self._shapes}
        self._state = [*_flatten(weights, optimizer), self._rate, *self._others.values()]
        batch = columns(example)
        self.program = Program(self._step, self._state + batch, len(batch) if any_rows else 0)

    def serves(self, batch: Any) -> bool:
        rows = len(batch.actions)
        return rows > 1 if self._rows is None else rows == self._rows

    def changed_number(self) -> str | None:
        """An attribute of the module that the build took for a constant, and that has changed."""
        for name, value in self._numbers_read.items():
            if getattr(self._module, name) != value:
                return name
        return None

    def __call__(self, batch: Any) -> Tensor:
        if self._group["lr"] != self._rate_value:
            self._rate_value = self._group["lr"]
            self._rate.fill_(self._rate_value)
        return self.runner(self._state + [column.contiguous() for column in columns(batch)])[0]

    def _step(self, *tensors: Tensor) -> Sequence[Tensor]:
        weights, means, squares, steps, rate, *rest = tensors
        pieces = weights.split([shape.numel() for shape in self._shapes.values()])
        leaves = {
            name: piece.view(shape).detach().requires_grad_()
            for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)
        }
        state = {**leaves, **dict(zip(self._others, rest, strict=False))}
        batch = with_columns(self._example, rest[len(self._others) :])
        loss: Loss = call_with_state(self._module, state, lambda: self._loss(batch))
        figures = report_of(loss)
        self.names = list(figures)

        parts = torch.autograd.grad(loss.value, list(leaves.values()), materialize_grads=True)
        gradients = torch.cat([part.flatten() for part in parts])
        if (max_norm := state.get("coefficients.max_grad_norm")) is not None:
            gradients = gradients * (max_norm / (gradients.norm() + 1e-6)).clamp(max=1)

        old = [weights, means, squares, steps]
        new = self._adam(old, gradients, rate)
        for target, value in zip(old, new, strict=True):
            target.copy_(value if loss.veto is None else torch.where(loss.veto, target, value))
        return [torch.stack(list(figures.values()))]

    def _adam(self, old: list[Tensor], gradients: Tensor, rate: Tensor) -> list[Tensor]:
        weights, means, squares, steps = (tensor.clone() for tensor in old)
        settings = {name: self._group[name] for name in _ADAM_SETTINGS}
        settings["beta1"], settings["beta2"] = settings.pop("betas")
        # `differentiable` selects the branch that keeps the step count and the rate in tensors.
        adam(
            [weights], [gradients], [means], [squares], [], [steps[0].clone()],
            lr=rate, foreach=False, differentiable=True, amsgrad=False, **settings,
        )  # fmt: skip
        # That branch divides by the rate, which a schedule takes to 0.
        return [torch.where(rate > 0, weights, old[0]), means, squares, steps + 1]

    def _loss(self, batch: Any) -> Loss:
        with learning_mode(self._module), _watch_reads(self._module, self._numbers_read):
            return self._module.loss(batch)


@contextlib.contextmanager
def _watch_reads(module: Any, numbers: dict[str, float]) -> Iterator[None]:
    """A trace freezes Python's numbers, so notes those that a user's loss takes from the module."""
    original = type(module)

    def read(instance: Any, name: str) -> Any:
        if name in ("progress", "trainer", "_trainer"):
            raise Uncompilable("the loss logs, or reads a counter such as num_timesteps")
        value = original.__getattribute__(instance, name)
        if type(value) in (bool, int, float) and name != "training":
            numbers[name] = value
        return value

    module.__class__ = type(original.__name__, (original,), {"__getattribute__": read})
    try:
        yield
    finally:
        module.__class__ = original


def _flatten(weights: list[Tensor], optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Moves weights, both moments and step counts into one tensor each, and leaves views behind."""
    states = [optimizer.state[weight] for weight in weights]
    for weight, state in zip(weights, states, strict=True):
        state.setdefault("step", torch.zeros(()))
        for moment in ("exp_avg", "exp_avg_sq"):
            state.setdefault(moment, torch.zeros_like(weight))

    def merge(tensors: list[Tensor]) -> Tensor:
        whole = torch.cat([tensor.detach().flatten() for tensor in tensors])
        for tensor, piece in zip(tensors, whole.split([t.numel() for t in tensors]), strict=True):
            tensor.data = piece.view(tensor.shape)
        return whole

    moments = [merge([state[key] for state in states]) for key in ("exp_avg", "exp_avg_sq", "step")]
    return [merge(weights), *moments]
