"""Figures averaged between two points of the curves."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from rl_lightning.experience.collector import Episode

Figure = tuple[str, float, int]
"""A name, a mean, and the number of values behind it."""


class TagMeans(Metric):
    """A weighted mean for each tag, in one metric, since each `update` has a fixed cost.

    The ranks already share episodes and reports, so it does not synchronise.
    """

    full_state_update = False
    sums: Tensor

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False)
        self.tags: list[str] = []
        self.add_state("sums", torch.zeros(0, 2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, figures: Iterable[Figure]) -> None:
        """Values that are NaN, such as the explained variance of a constant, are left out."""
        sums = dict(zip(self.tags, self.sums.tolist(), strict=True))
        for name, mean, count in figures:
            if not math.isnan(mean):
                total, weight = sums.get(tag := f"train/{name}", (0, 0))
                sums[tag] = total + mean * count, weight + count
        self.tags, self.sums = list(sums), torch.tensor(list(sums.values()), dtype=torch.float64)

    def compute(self) -> dict[str, float]:
        pairs = zip(self.tags, self.sums.tolist(), strict=True)
        return {tag: total / weight for tag, (total, weight) in pairs}

    def reset(self) -> None:
        super().reset()
        self.tags = []

    def pending(self) -> dict[str, Any]:
        return {"tags": list(self.tags), "sums": self.sums.clone()}

    def restore(self, pending: Mapping[str, Any]) -> None:
        self.tags, self.sums = list(pending["tags"]), pending["sums"]


def episode_figures(episodes: Sequence[Episode]) -> list[Figure]:
    """The mean return, length and `info` values of some episodes."""
    values: dict[str, list[float]] = {}
    for episode in episodes:
        own = {"episode_return": episode.score, "episode_length": episode.length}
        for name, value in {**episode.report, **own}.items():
            values.setdefault(name, []).append(value)
    return [(name, math.fsum(each) / len(each), len(each)) for name, each in values.items()]
