"""The episodes in progress, kept as a seed and the actions since, so that they can be replayed.

That restores any environment that is deterministic given its seed, with nothing pickled.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rl_lightning.envs.batch import EnvBatch
from rl_lightning.envs.layout import Arrays

MAX_STEPS = 100_000
MAX_BYTES = 2**26
"""An episode whose actions outgrow either limit goes on, but can no longer be replayed."""


class EpisodeLog:
    def __init__(self, size: int) -> None:
        self.seeds = np.zeros(size, np.int64)
        self.scores = np.zeros(size)
        self.lengths = np.zeros(size, np.int64)
        self._clock = 0
        self._actions = np.zeros((0, size))  # A ring of the latest steps, made at the first.

    def begin(self, indices: Sequence[int], seeds: Sequence[int]) -> None:
        for index, seed in zip(indices, seeds, strict=True):
            self.seeds[index], self.scores[index], self.lengths[index] = seed, 0.0, 0

    def record(self, actions: np.ndarray, rewards: np.ndarray, stepped: np.ndarray) -> None:
        self.scores += rewards
        self.lengths += stepped
        self._keep(actions)

    def replay(self, envs: EnvBatch, latest: Arrays) -> list[int]:
        """Plays the episodes again. Returns those that did not arrive at `latest` and their score."""
        everyone = list(range(envs.size))
        if not envs.replayable:
            return everyone
        recent = self._recent_actions()
        on_track = self.lengths <= len(recent)
        scores = np.zeros(envs.size)
        raw = envs.reset(everyone, self.seeds.tolist())
        for steps_left, actions in zip(range(len(recent), 0, -1), recent, strict=True):
            outcome = envs.step(actions, on_track & (self.lengths >= steps_left))
            raw = outcome.observations
            scores += outcome.rewards
            on_track &= ~(outcome.terminated | outcome.truncated)
        on_track &= scores == self.scores
        for name, saved in latest.items():
            on_track &= (raw[name] == saved).reshape(envs.size, -1).all(axis=1)
        return np.flatnonzero(~on_track).tolist()

    def state_dict(self) -> dict[str, Any]:
        arrays = {"seeds": self.seeds, "scores": self.scores, "lengths": self.lengths}
        arrays["actions"] = self._recent_actions()
        return {name: torch.tensor(array) for name, array in arrays.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seeds, self.scores, self.lengths = (
            state[name].numpy() for name in ("seeds", "scores", "lengths")
        )
        self._clock = 0
        for actions in state["actions"].numpy():
            self._keep(actions)

    def _keep(self, actions: np.ndarray) -> None:
        if self._clock == 0:
            capacity = max(1, min(MAX_STEPS, MAX_BYTES // actions.nbytes))
            self._actions = np.zeros((capacity, *actions.shape), actions.dtype)
        self._actions[self._clock % len(self._actions)] = actions
        self._clock += 1

    def _recent_actions(self) -> np.ndarray:
        """`[steps, environments, ...]`, back to the start of the longest episode still whole."""
        whole = self.lengths[self.lengths <= min(self._clock, len(self._actions))]
        steps = np.arange(self._clock - whole.max(initial=0), self._clock)
        return self._actions[steps % max(1, len(self._actions))]
