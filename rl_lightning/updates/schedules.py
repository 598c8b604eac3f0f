"""Settings that change over a run, and the tensors through which losses read them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import pydantic
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning import user_code


@pydantic.dataclasses.dataclass(
    frozen=True, config=pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
)
class Schedule:
    """Moves from `start` to `end` over the first `fraction` of `total_timesteps`, then stays."""

    start: pydantic.NonNegativeFloat
    end: pydantic.NonNegativeFloat = 0.0
    shape: Literal["linear", "cosine", "exponential"] = "linear"
    fraction: Annotated[float, pydantic.Field(ge=0, le=1)] = 1.0

    def __post_init__(self) -> None:
        if self.shape == "exponential" and not (self.start and self.end):
            raise ValueError("an exponential schedule needs a start and an end above 0")

    def to_data(self) -> dict[str, object]:
        return dict(vars(self))

    def at(self, done: float) -> float:
        """The value once the share `done` of the run has passed."""
        along = done / self.fraction if done < self.fraction else 1.0
        if self.shape == "exponential":
            return float(self.start * (self.end / self.start) ** along)
        if self.shape == "cosine":
            along = (1 - math.cos(math.pi * along)) / 2
        return (1 - along) * self.start + along * self.end


Scheduled = float | Schedule | user_code.Part
"""A constant, a `Schedule`, or a function of the share of the run that is left, or its name."""


def as_function(setting: Scheduled) -> Callable[[float], float]:
    """The setting as a function of the share of the run that has passed."""
    if isinstance(setting, int | float):
        setting = Schedule(setting, setting, fraction=0)
    if isinstance(setting, Schedule):
        return setting.at
    return functools.partial(_of_remaining, user_code.resolve(setting))


def _of_remaining(function: Callable[[float], float], done: float) -> float:
    return float(function(max(0.0, 1 - done)))


def follow_rate(optimizers: Sequence[Optimizer], rate: float, *, overrule: bool = False) -> None:
    """Each group of weights follows `rate` in proportion to the rate that it began with.

    A rate that a callback has set stays, unless `overrule`. Checkpoints keep both notes.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    unit = rate or groups[0]["lr"]
    for group in groups:
        if "lr_share" not in group:
            group.update(lr_share=group["lr"] / unit if unit else 1.0, scheduled_lr=group["lr"])
        if overrule or group["lr"] == group["scheduled_lr"]:
            group["lr"] = group["scheduled_lr"] = group["lr_share"] * rate


class Coefficients(nn.Module):
    """Each setting as a scalar buffer. A compiled loss takes buffers as inputs, so one build
    serves every value."""

    def __init__(self, settings: Mapping[str, Scheduled | None]) -> None:
        super().__init__()
        self._changing = {}
        for name, setting in settings.items():
            if setting is not None:
                function = as_function(setting)
                self.register_buffer(name, torch.tensor(float(function(0.0))), persistent=False)
                if not isinstance(setting, int | float):
                    self._changing[name] = function

    def advance(self, done: float) -> dict[str, float]:
        """Sets the scheduled values for the share `done` of the run, and returns them."""
        values = {name: function(done) for name, function in self._changing.items()}
        for name, value in values.items():
            getattr(self, name).fill_(value)
        return values

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...
