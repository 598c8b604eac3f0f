"""Running statistics that bring observations and rewards to a scale that networks learn well."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

LIMIT = 10.0
"""No normalised observation, and no scaled return seen so far, is larger than this."""


class Moments(NamedTuple):
    rows: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, samples: np.ndarray) -> Self:
        """The moments of `[rows, ...]` over its rows."""
        return cls(len(samples), samples.mean(0, np.float64), samples.var(0, np.float64))


class ObservationNormalizer(nn.Module):
    """Standardises each component by the observations seen so far.

    What `observe` learns takes effect only at `refresh`. So the policy that collected a rollout is
    exactly the policy that learns from it, and the one that is then evaluated and saved.
    """

    rows: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("rows", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, observations: Tensor) -> Tensor:
        return ((observations - self.shift) * self.scale).clamp(-LIMIT, LIMIT)

    def observe(self, new: Moments) -> None:
        """Merges new observations into the statistics (Chan et al., 1979)."""
        rows = int(self.rows)
        mean, variance = self.mean.cpu().numpy(), self.variance.cpu().numpy()
        share = new.rows / (rows + new.rows)
        gap = new.mean - mean
        variance = (1 - share) * (variance + share * gap**2) + share * new.variance
        self.mean.copy_(torch.as_tensor(mean + share * gap))
        self.variance.copy_(torch.as_tensor(variance))
        self.rows += new.rows

    def refresh(self) -> None:
        self.shift.copy_(self.mean)
        torch.rsqrt(self.variance + 1e-8, out=self.scale)


class ReturnSummary(NamedTuple):
    rows: int
    mean_square: float
    largest: float

    @classmethod
    def of(cls, returns: np.ndarray) -> Self:
        return cls(len(returns), float(returns @ returns) / len(returns), float(abs(returns).max()))


class RewardScale(nn.Module):
    """Divides rewards by the root mean square of the discounted returns seen so far.

    Rare large returns raise the divisor instead of being clipped, since clipping would change
    which policy is best.
    """

    rows: Tensor
    mean_square: Tensor
    largest: Tensor
    unit: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows", torch.tensor(0))
        self.register_buffer("mean_square", torch.tensor(0.0))
        self.register_buffer("largest", torch.tensor(0.0))
        self.register_buffer("unit", torch.tensor(1.0))

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards / self.unit

    def observe(self, new: ReturnSummary) -> None:
        share = new.rows / (int(self.rows) + new.rows)
        mean_square = (1 - share) * float(self.mean_square) + share * new.mean_square
        largest = max(float(self.largest), new.largest)
        self.rows += new.rows
        self.mean_square.fill_(mean_square)
        self.largest.fill_(largest)
        self.unit.fill_(max(mean_square**0.5, largest / LIMIT) or 1.0)
