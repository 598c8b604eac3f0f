"""The training curves: figures averaged between two points, then logged through `self.log`."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from rl_lightning.experience.collector import Episode
from rl_lightning.experience.progress import Progress

OWN_CURVES = (
    "episode_return", "episode_length", "episodes", "loss", "learning_rate", "clip_range",
    "ent_coef", "epsilon", "priority_beta", "q_value", "entropy", "policy_loss", "value_loss",
    "approx_kl", "clip_fraction", "explained_variance",
)  # fmt: skip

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


class CurveWriter:
    def __init__(self, module: Any, means: TagMeans, progress: Progress) -> None:
        self._module = module
        self._means = means
        self._progress = progress
        self._recorded: dict[str, list[float]] = {}
        self.info_keys_seen: set[str] = set()
        self.restart_clock()

    def restart_clock(self) -> None:
        """Speed is measured from here, which leaves evaluations out."""
        self._clock, self._steps_then = time.perf_counter(), self._progress.timesteps

    def discount(self, seconds: float) -> None:
        self._clock += seconds

    def record(self, name: str, value: float) -> None:
        self._recorded.setdefault(f"train/{name}", []).append(value)

    def add_block(
        self, reports: Mapping[str, float], count: int, episodes: Sequence[Episode]
    ) -> None:
        """`reports` are means over `count` updates."""
        figures = {f"train/{name}": (value, float(count)) for name, value in reports.items()}
        self._means.update(figures | _weighted(self._recorded) | episode_figures("train", episodes))
        self._recorded = {}
        self.info_keys_seen.update(*(episode.report for episode in episodes))

    def log_point(self, settings: Mapping[str, float]) -> None:
        """`settings` are logged as they are now, not averaged."""
        progress = self._progress
        values = {f"train/{name}": value for name, value in settings.items()}
        values["train/episodes"] = float(progress.episodes)
        seconds = time.perf_counter() - self._clock
        values["time/steps_per_second"] = (progress.timesteps - self._steps_then) / seconds
        self._module.log_dict(self._means.compute() | values)
        self._means.reset()
        progress.logged_at = progress.timesteps
        self.restart_clock()


def episode_figures(prefix: str, episodes: Sequence[Episode]) -> dict[str, tuple[float, float]]:
    """The mean return, length and `info` values of some episodes."""
    values: dict[str, list[float]] = {}
    for episode in episodes:
        own = {"episode_return": episode.score, "episode_length": episode.length}
        for name, value in {**episode.report, **own}.items():
            values.setdefault(f"{prefix}/{name}", []).append(value)
    return _weighted(values)


def _weighted(values: Mapping[str, list[float]]) -> dict[str, tuple[float, float]]:
    return {tag: (math.fsum(each) / len(each), len(each)) for tag, each in values.items()}
