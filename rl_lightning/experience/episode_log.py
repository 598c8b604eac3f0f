"""Each environment's latest seed and the actions since, so that its episode can be played again.

That restores any environment that is deterministic given its seed, with nothing pickled.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rl_lightning.envs.batch import EnvBatch, Members, Snapshot
from rl_lightning.envs.layers import Call
from rl_lightning.envs.layout import Arrays
from rl_lightning.experience.calls import CallLog

_MOST_UNTALLIED = 256
MAX_STEPS = 100_000
MAX_BYTES = 2**26
"""An episode whose actions outgrow either limit goes on, but can no longer be replayed."""


class EpisodeLog:
    def __init__(self, size: int) -> None:
        self.seeds = [0] * size
        self._scores, self._lengths = np.zeros(size), np.zeros(size, np.int64)
        self._untallied: list[np.ndarray] = []
        """The rewards of whole steps. They are added up only when asked for, which is quicker."""
        self.calls = CallLog()
        self.total_steps = 0
        self._earlier = [0] * size
        """The steps between the seed and this episode, where episodes share a seed."""
        self._seeded_at = [0] * size
        self._calls_before = [0] * size
        """How many calls there had been when each environment was last seeded."""
        self._actions: deque[np.ndarray] = deque()
        """The latest steps, each with a row for every environment."""

    @property
    def scores(self) -> np.ndarray:
        self._tally()
        return self._scores

    @property
    def lengths(self) -> np.ndarray:
        self._tally()
        return self._lengths

    def age(self, index: int) -> int:
        """The steps that this environment has taken since it was last seeded."""
        return self._earlier[index] + int(self.lengths[index])

    def begin(self, indices: Sequence[int], seeds: Sequence[int | None]) -> None:
        for index, seed in zip(indices, seeds, strict=True):
            if seed is None:
                self._earlier[index] = self.age(index)
            else:
                self.seeds[index], self._earlier[index] = seed, 0
                self._seeded_at[index] = self.total_steps
                self._calls_before[index] = self.calls.count
            self.scores[index], self.lengths[index] = 0.0, 0
        for _ in range(len(self._actions) - self.total_steps + min(self._seeded_at)):
            self._actions.popleft()

    def clear(self, indices: list[int]) -> None:
        """For episodes that start by themselves."""
        self.scores[indices] = self.lengths[indices] = 0

    def record(self, actions: np.ndarray | None, rewards: np.ndarray, stepped: Members) -> None:
        """Without `actions`, the step cannot be played again."""
        if len(stepped) == len(rewards) and len(self._untallied) < _MOST_UNTALLIED:
            self._untallied.append(rewards)
        else:
            self.scores[stepped] += rewards[stepped]
            self.lengths[stepped] += 1
        self.total_steps += 1
        if actions is None:
            return
        self._actions.append(actions)
        if len(self._actions) > MAX_STEPS or len(self._actions) * actions.nbytes > MAX_BYTES:
            self._actions.popleft()

    def call(self, envs: EnvBatch, call: Call) -> list[Any]:
        settled = min(self._calls_before) if envs.replayable else None
        return self.calls.apply(envs, call, self.total_steps, settled)

    def replay(
        self, envs: EnvBatch, snapshots: Sequence[Snapshot], latest: Arrays, *, with_calls: bool
    ) -> list[int]:
        """Plays the episodes again. Returns those that missed `latest` or their score."""
        everyone = range(envs.size)
        recent, ages = self._recent_actions(), [self.age(index) for index in everyone]
        lost = {index for index in everyone if ages[index] > len(recent)}
        scores, calls = [0.0] * envs.size, self.calls.by_step() if with_calls else {}
        if with_calls:
            self.calls.repeat(envs, self._calls_before)
        envs.restore(snapshots, "at_reset")
        raw = envs.reset(everyone, self.seeds)

        def restart(indices: list[int], seeds: Sequence[int | None]) -> None:
            for name, rows in envs.reset(indices, seeds).items() if indices else ():
                raw[name][indices] = rows
            for index in indices:
                scores[index] = 0.0

        for steps_left in range(self.total_steps - min(self._seeded_at), -1, -1):
            if not envs.can_pause:
                starting = [i for i in everyone if ages[i] == steps_left < len(recent)]
                restart(starting, [self.seeds[index] for index in starting])
            for number, call in calls.get(self.total_steps - steps_left, ()):
                if later := [i for i in everyone if number >= self._calls_before[i]]:
                    envs.apply(call, later)
            if not 0 < steps_left <= len(recent):
                continue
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
            "scores": self.scores.tolist(),
            "lengths": self.lengths.tolist(),
            "earlier": list(self._earlier),
            "actions": torch.from_numpy(self._recent_actions()),
            "calls": self.calls.state_dict(),
            "calls_before": list(self._calls_before),
        }

    def load_state_dict(self, state: dict[str, Any], total_steps: int) -> None:
        self.seeds = state["seeds"]
        self.scores[:], self.lengths[:] = state["scores"], state["lengths"]
        self._earlier, self._calls_before = state["earlier"], state["calls_before"]
        self._actions = deque(state["actions"].numpy())
        self.calls.load_state_dict(state["calls"])
        self.total_steps = total_steps
        self._seeded_at = [total_steps - self.age(index) for index in range(len(self.seeds))]

    def _tally(self) -> None:
        if self._untallied:  # In order, so that the last bit does not depend on when.
            self._scores = sum(self._untallied, self._scores)
            self._lengths += len(self._untallied)
            self._untallied = []

    def _recent_actions(self) -> np.ndarray:
        """`[steps, environments, ...]`, back to the oldest seed from which all are still here.

        An environment that has waited since its last episode is moved up, to end with the others.
        """
        kept, ages = len(self._actions), list(map(self.age, range(len(self.seeds))))
        actions = np.array(self._actions)
        for index, age in enumerate(ages if kept else ()):
            if waited := self.total_steps - self._seeded_at[index] - age:
                actions[:, index] = np.roll(actions[:, index], waited, 0)
        return actions[kept - max((age for age in ages if age <= kept), default=0) :]
