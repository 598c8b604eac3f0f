"""A score over seeds that one lucky or broken run cannot sway (Agarwal et al., 2021)."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

_RESAMPLES = 10_000


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without its lowest and highest quarter, each rounded down."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


class Estimate(NamedTuple):
    iqm: float
    low: float
    high: float
    """The ends of a 95% percentile bootstrap interval. NaN for one seed."""

    @classmethod
    def of(cls, scores: Sequence[float]) -> Self:
        values = np.array(scores, float)
        if len(values) == 1:
            return cls(scores[0], math.nan, math.nan)
        resamples = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values)))
        low, high = np.quantile(interquartile_mean(resamples), [0.025, 0.975], method="nearest")
        return cls(float(interquartile_mean(values)), float(low), float(high))

    def __str__(self) -> str:
        interval = f" (95% interval {self.low:.4g} to {self.high:.4g})"
        return f"{self.iqm:.4g}{'' if math.isnan(self.low) else interval}"
