"""The figures behind the curves, averaged between two points."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from rl_lightning.experience.collector import Episode

Figures = Mapping[str, tuple[float, float]]
"""For each tag, a value and its weight."""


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

    def update(self, figures: Figures) -> None:
        """Values that are NaN, such as the explained variance of a constant, are left out."""
        rows = {
            tag: (v * weight, weight) for tag, (v, weight) in figures.items() if not math.isnan(v)
        }
        self.tags += [tag for tag in rows if tag not in self.tags]
        sums = torch.tensor([rows.get(tag, (0, 0)) for tag in self.tags], dtype=torch.float64)
        sums[: len(self.sums)] += self.sums if len(self.sums) else 0
        self.sums = sums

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


def episode_figures(prefix: str, episodes: Sequence[Episode]) -> dict[str, tuple[float, float]]:
    """The mean return, length and `info` values of some episodes."""
    values: dict[str, list[float]] = {}
    for episode in episodes:
        own = {"episode_return": episode.score, "episode_length": episode.length}
        for name, value in {**episode.report, **own}.items():
            values.setdefault(f"{prefix}/{name}", []).append(value)
    return {tag: (math.fsum(each) / len(each), len(each)) for tag, each in values.items()}
