"""What an algorithm minimises, and what one step on it gives back."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.objectives.losses import Loss

VETO = "veto"

OptimizerFactory = Callable[..., torch.optim.Optimizer]


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss, the weights that it trains, and how."""

    loss: Callable[[Any], Loss | Tensor]
    """From a batch, in plain PyTorch."""
    weights: Iterable[nn.Parameter]
    """They get an optimiser of their own. The loss changes no others."""
    after: Callable[[], None] | None = None
    """Runs after each update, without gradients. It is compiled with the loss."""
    optimizer: OptimizerFactory | None = None
    """Called with the weights and `lr`, in place of the option of that name."""
    max_grad_norm: float | None = None
    """In place of the option of that name. `math.inf` turns clipping off."""


class Update(NamedTuple):
    objective: str
    applied: bool
    """False if the loss vetoed it."""
    errors: Tensor | None
    """The `errors` of the loss."""
    names: list[str]
    values: Tensor

    @property
    def figures(self) -> dict[str, float]:
        """The loss and its diagnostics."""
        pairs = zip(self.names, self.values.tolist(), strict=True)
        return {name: value for name, value in pairs if name != VETO}


def report_of(loss: Loss) -> tuple[list[str], list[Tensor]]:
    """The names of an update's figures; then their values in one tensor, and any errors."""
    figures = {"loss": loss.value, **loss.diagnostics}
    if loss.veto is not None:
        figures[VETO] = loss.veto
    with torch.no_grad():
        errors = [] if loss.errors is None else [loss.errors.detach()]
        return list(figures), [torch.stack(list(figures.values())).float(), *errors]


@torch.no_grad()
def move_towards(target: nn.Module, source: nn.Module, share: float | Tensor) -> None:
    """Polyak averaging. Buffers, such as a normaliser's statistics, are always copied whole."""
    is_copy = not isinstance(share, Tensor) and share == 1
    for own, other in zip(target.parameters(), source.parameters(), strict=True):
        own.copy_(other) if is_copy else own.lerp_(other, share)
    for buffer, original in zip(target.buffers(), source.buffers(), strict=True):
        buffer.copy_(original)
