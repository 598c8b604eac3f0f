"""Running statistics that bring observations and rewards to a scale that networks learn well."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.envs.arrays import Array, device_of, on, sorted_columns, with_type

LIMIT = 10.0
"""No normalised observation, and no scaled return that counts for the scale, is larger."""

_SETTLED_ROWS = 64
_SHORTEST_SPAN = 256
_SPOILT = 100.0
"""A spread this many times that of the later half of all rows comes from something that is over."""
_ROUNDING = 2.0**-25  # Of a 32-bit mean.
_SMALLEST_DEVIATION = 1e-12
_SCALE_OF_A_CONSTANT = 1e4
_CREEP = 0.01


class Moments(NamedTuple):
    rows: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, samples: Array) -> Self:
        """The moments of `[rows, ...]` over its rows."""
        gaps = with_type(samples, np.float64)
        gaps -= (mean := gaps.mean(0))
        gaps *= gaps
        return cls(len(samples), on(None, mean), on(None, gaps.mean(0)))

    def plus(self, new: "Moments") -> "Moments":
        """Those of both sets of rows together (Chan et al., 1979)."""
        share, gap = new.rows / (self.rows + new.rows), new.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * new.variance
        return Moments(self.rows + new.rows, self.mean + share * gap, variance)


class ReturnSummary(NamedTuple):
    rows: int
    mean_square: float
    largest: float

    @classmethod
    def of(cls, returns: np.ndarray) -> Self:
        return cls(len(returns), float(returns @ returns) / len(returns), float(abs(returns).max()))

    @property
    def unit(self) -> float:
        return max(float(self.mean_square**0.5), self.largest / LIMIT)

    def plus(self, new: "ReturnSummary") -> "ReturnSummary":
        share = new.rows / (self.rows + new.rows)
        mean_square = (1 - share) * self.mean_square + share * new.mean_square
        return ReturnSummary(self.rows + new.rows, mean_square, max(self.largest, new.largest))


class _Running(nn.Module):
    """Statistics of all rows so far, and beside them of the recent ones, as a check on the rest."""

    rows: Tensor
    """Of both spans."""
    figures: Tensor
    """For each span, two statistics. Squares are kept as their roots, which cannot overflow."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(2, dtype=torch.int64))
        self.register_buffer("figures", torch.zeros(2, 2, *shape))

    def _read(self) -> tuple[list[int], np.ndarray]:
        return self.rows.tolist(), self.figures.cpu().numpy().astype(float)

    def _write(self, rows: list[int], figures: list[list[object]]) -> None:
        self.rows.copy_(torch.from_numpy(np.array(rows)))
        self.figures.copy_(torch.from_numpy(np.array(figures)))

    @staticmethod
    def _is_check_due(rows: int, recent_rows: int) -> bool:
        return recent_rows >= max(rows / 2, _SHORTEST_SPAN)


class ObservationNormalizer(_Running):
    """Standardises each component by the mean and deviation of the observations seen so far.

    What `observe` learns takes effect only at `refresh`. So the policy that collected a rollout is
    exactly the policy that learns from it, and the one that is then evaluated and saved.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, observations: Tensor) -> Tensor:
        return ((observations - self.shift) * self.scale).clamp(-LIMIT, LIMIT)

    def summarize(self, samples: Array) -> Moments:
        """A wild value counts only as far as the network would see it. Bytes cannot be wild."""
        if samples.dtype in (np.uint8, torch.uint8):
            return Moments.of(samples)
        (rows, _), ((centre, spread), _) = self._read()
        is_known = _varies(centre, spread) & (rows >= _SETTLED_ROWS)
        if not is_known.all():  # For these components, the bulk of the new rows stands in.
            edge = min(-(-len(samples) // 10), (len(samples) - 1) // 2)
            low, high = on(None, sorted_columns(samples)[[edge, -1 - edge]]).astype(float)
            centre = np.where(is_known, centre, (low + high) / 2)
            spread = np.where(is_known, spread, np.where(high > low, high - low, np.inf))
        bounds = np.array([centre - LIMIT * spread, centre + LIMIT * spread])
        return Moments.of(samples.clip(*on(device_of(samples), bounds)))

    def observe(self, new: Moments) -> None:
        whole, recent = (
            Moments(rows, mean, deviation**2).plus(new)
            for rows, (mean, deviation) in zip(*self._read(), strict=True)
        )
        if self._is_check_due(whole.rows, recent.rows):
            is_spoilt = whole.variance > _SPOILT**2 * recent.variance
            is_spoilt &= _varies(recent.mean, recent.variance**0.5)
            whole = Moments(whole.rows, *np.where(is_spoilt, recent[1:], whole[1:]))
            recent = recent._replace(rows=0)
        figures: list[list[object]] = [[each.mean, each.variance**0.5] for each in (whole, recent)]
        self._write([whole.rows, recent.rows], figures)

    def refresh(self, scale_of_a_constant: float = _SCALE_OF_A_CONSTANT) -> None:
        (rows, _), ((mean, deviation), _) = self._read()
        if rows:
            scale = np.full_like(mean, scale_of_a_constant)
            np.divide(1, deviation, scale, where=_varies(mean, deviation))
            self.shift.copy_(self.figures[0, 0])
            self.scale.copy_(torch.as_tensor(scale))

    def creep(self) -> None:
        """A small part of `refresh`, which a network that is already trained can keep up with.

        A component that has never varied has a scale of 0, so it fades in once it does.
        """
        shift, scale = self.shift.clone(), self.scale.clone()
        self.refresh(0.0)
        self.shift.clamp_(shift - _CREEP / scale, shift + _CREEP / scale)
        self.scale.clamp_(scale * (1 - _CREEP), scale + _CREEP * self.scale)


class RewardScale(_Running):
    """Divides rewards by the root mean square of the discounted returns seen so far.

    Rare large returns raise the divisor instead of being clipped, since clipping would change
    which policy is best. Only a reward that does not count for the scale yet can reach the bound.
    """

    unit: Tensor
    bound: Tensor

    def __init__(self) -> None:
        super().__init__(())
        self.register_buffer("unit", torch.tensor(1.0))
        self.register_buffer("bound", torch.tensor(torch.finfo().max))

    def forward(self, rewards: Tensor) -> Tensor:
        return (rewards / self.unit).clamp(-self.bound, self.bound)

    def observe(self, new: ReturnSummary) -> None:
        whole, recent = (
            ReturnSummary(rows, root**2, largest).plus(new) if rows else new
            for rows, (root, largest) in zip(*self._read(), strict=True)
        )
        if self._is_check_due(whole.rows, recent.rows):
            if 0 < _SPOILT * recent.unit < whole.unit:
                whole = recent._replace(rows=whole.rows)
            recent = recent._replace(rows=0)
        figures: list[list[object]] = [
            [each.mean_square**0.5, each.largest] for each in (whole, recent)
        ]
        self._write([whole.rows, recent.rows], figures)
        self.unit.fill_(whole.unit or 1.0)
        if whole.largest:  # One reward can take a return from one extreme to the other.
            self.bound.fill_(2 * whole.largest / whole.unit)


def _varies(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """By more than rounding does."""
    return deviation > np.maximum(_ROUNDING * np.abs(mean), _SMALLEST_DEVIATION)
