"""The numbers behind one line of a plot: a run's moving average, or several seeds' median."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_WINDOW_SHARE = 1 / 25
_MAX_GRID_POINTS = 1000


class Series(NamedTuple):
    """Arrays of one length."""

    x: np.ndarray
    values: np.ndarray
    runs: np.ndarray
    """How many runs reach each point."""
    raw: np.ndarray | None = None
    """Of a single run."""
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    """The quartiles of several."""


def moving_average(values: np.ndarray, window: int | None) -> np.ndarray:
    """The mean of each point and those before it. By default the window is 4% of the points."""
    window = window or max(1, round(len(values) * _WINDOW_SHARE))
    if window == 1:
        return values
    sums = np.concatenate([[0.0], values.cumsum()])
    ends = np.arange(1, len(values) + 1)
    starts = np.maximum(ends - window, 0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def summarize(curves: Sequence[tuple[np.ndarray, np.ndarray]], window: int | None) -> Series:
    """No run counts before its first point, or after its last."""
    if len(curves) == 1:
        x, raw = curves[0]
        return Series(x, moving_average(raw, window), np.ones(len(x), int), raw)
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    if len(grid) > _MAX_GRID_POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, _MAX_GRID_POINTS).round().astype(int)]
    table = np.array(
        [np.interp(grid, x, moving_average(raw, window), np.nan, np.nan) for x, raw in curves]
    )
    low, median, high = np.nanpercentile(table, [25, 50, 75], axis=0)
    return Series(grid, median, np.isfinite(table).sum(0), low=low, high=high)
