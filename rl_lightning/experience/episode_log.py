"""The episodes in progress, kept as a seed and the actions since, so that they can be replayed.

That restores any environment that is deterministic given its seed, with nothing pickled.
"""

from collections import deque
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
        self.seeds = [0] * size
        self.scores = [0.0] * size
        self.lengths = [0] * size
        self._actions: deque[np.ndarray] = deque()
        """The latest steps, each with a row for every environment."""

    def begin(self, indices: Sequence[int], seeds: Sequence[int]) -> None:
        for index, seed in zip(indices, seeds, strict=True):
            self.seeds[index], self.scores[index], self.lengths[index] = seed, 0.0, 0
        for _ in range(len(self._actions) - max(self.lengths)):
            self._actions.popleft()

    def record(self, actions: np.ndarray, rewards: list[float], stepped: Sequence[int]) -> None:
        scores, lengths = self.scores, self.lengths
        for index in stepped:
            scores[index] += rewards[index]
            lengths[index] += 1
        self._actions.append(actions)
        if len(self._actions) > MAX_STEPS or len(self._actions) * actions.nbytes > MAX_BYTES:
            self._actions.popleft()

    def replay(self, envs: EnvBatch, latest: Arrays) -> list[int]:
        """Plays the episodes again. Returns those that missed `latest` or their score."""
        everyone = range(envs.size)
        if not envs.replayable:
            return list(everyone)
        recent = self._recent_actions()
        lost = {index for index in everyone if self.lengths[index] > len(recent)}
        scores = [0.0] * envs.size
        raw = envs.reset(everyone, self.seeds)
        for steps_left in range(len(recent), -1, -1):
            starting = [i for i in everyone if self.lengths[i] == steps_left < len(recent)]
            if starting and not envs.can_pause:
                first = envs.reset(starting, [self.seeds[index] for index in starting])
                for name, rows in first.items():
                    raw[name][starting] = rows
            if steps_left == 0:
                break
            active = [i for i in everyone if self.lengths[i] >= steps_left and i not in lost]
            raw, rewards, endings, *_ = envs.step(recent[-steps_left], active)
            lost.update(endings)
            for index in active:
                scores[index] += rewards[index]
        for index in everyone:
            arrived = all(np.array_equal(raw[name][index], latest[name][index]) for name in latest)
            if not arrived or scores[index] != self.scores[index]:
                lost.add(index)
        return sorted(lost)

    def state_dict(self) -> dict[str, Any]:
        return {
            "seeds": list(self.seeds),
            "scores": list(self.scores),
            "lengths": list(self.lengths),
            "actions": torch.from_numpy(np.array(self._recent_actions())),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seeds, self.scores, self.lengths = state["seeds"], state["scores"], state["lengths"]
        self._actions = deque(state["actions"].numpy())

    def _recent_actions(self) -> list[np.ndarray]:
        """Back to the start of the longest episode that is still whole."""
        kept = len(self._actions)
        longest = max((length for length in self.lengths if length <= kept), default=0)
        return list(self._actions)[kept - longest :]
