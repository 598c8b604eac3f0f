"""Each environment's latest seed and the actions since, so that its episode can be played again.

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
        self._earlier = [0] * size
        """The steps between the seed and this episode, where episodes share a seed."""
        self._actions: deque[np.ndarray] = deque()
        """The latest steps, each with a row for every environment."""

    def age(self, index: int) -> int:
        """The steps since this environment was last seeded."""
        return self._earlier[index] + self.lengths[index]

    def begin(self, indices: Sequence[int], seeds: Sequence[int | None]) -> None:
        for index, seed in zip(indices, seeds, strict=True):
            if seed is None:
                self._earlier[index] = self.age(index)
            else:
                self.seeds[index], self._earlier[index] = seed, 0
            self.scores[index], self.lengths[index] = 0.0, 0
        for _ in range(len(self._actions) - max(self.lengths) - max(self._earlier)):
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
        recent, ages = self._recent_actions(), [self.age(index) for index in everyone]
        lost = {index for index in everyone if ages[index] > len(recent)}
        scores = [0.0] * envs.size
        raw = envs.reset(everyone, self.seeds)

        def restart(indices: list[int], seeds: Sequence[int | None]) -> None:
            for name, rows in envs.reset(indices, seeds).items() if indices else ():
                raw[name][indices] = rows
            for index in indices:
                scores[index] = 0.0

        for steps_left in range(len(recent), -1, -1):
            if not envs.can_pause:
                starting = [i for i in everyone if ages[i] == steps_left < len(recent)]
                restart(starting, [self.seeds[index] for index in starting])
            if steps_left == 0:
                break
            active = [i for i in everyone if ages[i] >= steps_left and i not in lost]
            raw, rewards, endings, *_ = envs.step(recent[-steps_left], active)
            for index in active:
                scores[index] += rewards[index]
            lost.update(index for index in endings if steps_left <= self.lengths[index])
            going_on = [index for index in endings if index not in lost]
            restart(going_on, [None] * len(going_on))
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
            "earlier": list(self._earlier),
            "actions": torch.from_numpy(np.array(self._recent_actions())),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seeds, self.scores, self.lengths = state["seeds"], state["scores"], state["lengths"]
        self._earlier = state["earlier"]
        self._actions = deque(state["actions"].numpy())

    def _recent_actions(self) -> list[np.ndarray]:
        """Back to the oldest seed from which all are still here."""
        kept = len(self._actions)
        ages = map(self.age, range(len(self.seeds)))
        return list(self._actions)[kept - max((age for age in ages if age <= kept), default=0) :]
