"""What the normalisers are yet to be told of the steps that this rank has taken."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_lightning.envs.arrays import Array, concatenate, on
from rl_lightning.envs.layout import Arrays
from rl_lightning.experience.collector import Step
from rl_lightning.policies.normalizers import Moments, ReturnSummary
from rl_lightning.policies.policy import Policy

_ROWS_WORTH_A_SUMMARY = 256

_OCCASIONS = 3
_OCCASION_STEPS = 16
_LEEWAY = 10.0


class Summary(NamedTuple):
    observations: dict[str, Moments]
    returns: ReturnSummary | None

    def show_to(self, policy: Policy) -> None:
        for name, moments in self.observations.items():
            policy.encoder.normalizers[name].observe(moments)
        if self.returns is not None:
            policy.reward_scale.observe(self.returns)


class UsualRewards:
    """A reward far larger than all others counts for the scale only from its third occasion.

    Until then it may be a glitch, beside which all true rewards would shrink to nothing.
    """

    def __init__(self) -> None:
        self.peaks: dict[int, float] = {}
        """The largest sizes so far, by their occasion: a stretch of a few steps."""
        self.steps = 0
        self.ordinary = 0.0
        """A reward up to this size changes nothing here."""

    def bound(self, rewards: np.ndarray) -> np.ndarray:
        self.steps += 1
        if (size := float(np.abs(rewards).max())) <= self.ordinary:
            return rewards
        peaks, occasion = self.peaks, self.steps // _OCCASION_STEPS
        peaks[occasion] = max(size, peaks.get(occasion, 0.0))
        if len(peaks) > _OCCASIONS:
            del peaks[min(peaks, key=peaks.__getitem__)]
        least = min(peaks.values())
        self.ordinary = least if len(peaks) == _OCCASIONS else 0.0
        limit = _LEEWAY * least
        return rewards if size <= limit else rewards.clip(-limit, limit)


class PendingStatistics:
    def __init__(self, policy: Policy, n_envs: int, gamma: float | None) -> None:
        """`gamma` discounts the returns that measure the rewards' size, if those are scaled."""
        self._layout = policy.layout
        self._normalizers = policy.encoder.normalizers
        self._usual = UsualRewards()
        self._gamma = gamma
        self._observations: dict[str, list[Array]] = {
            name: [] for name in policy.encoder.normalizers
        }
        self._returns: list[np.ndarray] = []
        self._running = np.zeros(n_envs)
        self._rows = self._rows_summarized = 0

    def add(self, steps: Sequence[Step]) -> None:
        if not self._observations and self._gamma is None:
            return
        for step in steps:
            self._rows += len(step.stepped)
            if self._observations:
                frames = self._layout.newest(step.observations)
                for name, pending in self._observations.items():
                    pending.append(step.real_rows(frames[name]))
            if self._gamma is not None:
                returns = self._gamma * self._running + self._usual.bound(step.rewards)
                self._returns.append(step.real_rows(returns))
                if step.endings or len(step.stepped) < len(returns):
                    self._running = np.zeros_like(returns)  # An idle one has just ended.
                    self._running[step.stepped] = self._returns[-1]
                    self.restart(list(step.endings))
                else:
                    self._running = returns

    def imagine(self, observations: Arrays, returns: np.ndarray) -> None:
        """Values that learning will meet, though no step had them."""
        for name in observations.keys() & self._observations.keys():
            self._observations[name].append(observations[name])
        if self._gamma is not None:
            self._returns.append(returns)

    def take_summary(self, *, may_wait: bool) -> Summary | None:
        """A few rows move the statistics little, except at first, so they may wait for more."""
        enough = min(self._rows_summarized, _ROWS_WORTH_A_SUMMARY) if may_wait else 0
        if self._rows < max(enough, 1):
            return None
        summary = Summary(
            {
                name: self._normalizers[name].summarize(concatenate(rows))
                for name, rows in self._observations.items()
            },
            ReturnSummary.of(concatenate(self._returns)) if self._returns else None,
        )
        self._observations = {name: [] for name in self._observations}
        self._returns, self._rows, self._rows_summarized = [], 0, self._rows_summarized + self._rows
        return summary

    def restart(self, envs: Sequence[int]) -> None:
        self._running = self._running.copy()  # It may be among the returns.
        self._running[envs] = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "observations": {
                name: [torch.tensor(on(None, concatenate(rows)))] if rows else []
                for name, rows in self._observations.items()
            },
            "returns": [value for each in self._returns for value in each.tolist()],
            "running": self._running.tolist(),
            "rows": (self._rows, self._rows_summarized),
            "usual": {**vars(self._usual), "peaks": dict(self._usual.peaks)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._observations = {
            name: [each.numpy() for each in rows] for name, rows in state["observations"].items()
        }
        self._returns = [np.array(state["returns"])] if state["returns"] else []
        self._running = np.array(state["running"])
        self._rows, self._rows_summarized = state["rows"]
        vars(self._usual).update(state["usual"])
