"""Hindsight replay (Andrychowicz et al., 2017): steps as if aimed at what they led to."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rl_lightning.envs.goals import ACHIEVED, DESIRED, Note
from rl_lightning.envs.layers import Call
from rl_lightning.experience.collector import Step
from rl_lightning.experience.replay import ReplayBuffer, Sample, SampleRoom
from rl_lightning.experience.stream import ExperienceStream

_UNFINISHED = -1
_LONGEST_HORIZON = 1_000


class HindsightReplay(ReplayBuffer):
    """Holds each step once, and changes its goal as it is read. Environments need a `Judge`.

    All environments step together, so an episode's rows lie `n_envs` apart.
    """

    def __init__(self, stream: ExperienceStream, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.share = 0.8
        """Of the rows that are read, these get another goal."""
        self._stream, self._stride = stream, stream.collector.size
        leaves = {leaf.path: leaf for leaf in self._layout.leaves}
        self._achieved, self._desired = leaves[ACHIEVED,], leaves[DESIRED,]
        self._surplus = np.empty(self.capacity, np.float32)
        self._ended_by_goal = np.empty(self.capacity, bool)
        self._steps_left = np.empty(self.capacity, np.int32)
        self._infos: dict[int, Any] = {}
        self._lengths = [0] * self._stride
        """Of the episodes in progress."""

    def add(self, steps: Sequence[Step]) -> None:
        notes = self._stream.collector.call(Call("latest_notes"), may_change=False)
        for back, step in enumerate(steps, -len(steps)):
            first = self._added
            super().add([step])
            for env, own in enumerate(notes):
                self._keep((first + env) % self.capacity, own[back])
                self._lengths[env] += 1
            self._finish(step.endings)
            self._widen_statistics(step, [own[back] for own in notes])

    def cut(self, envs: Iterable[int]) -> None:
        super().cut(envs := list(envs))
        self._finish(envs)

    def read(
        self, rows: np.ndarray, gamma: float, n_steps: int = 1, into: SampleRoom | None = None
    ) -> Sample:
        """A new goal is what the row's own step achieved, or any later step of its episode."""
        source, into = self._stream.shuffling, into or self.room(len(rows))
        chosen = np.flatnonzero(source.random(len(rows)) < self.share)
        starts = rows[chosen]
        so_far = (self._added - 1 - starts) % self.capacity // self._stride
        left = np.where(self._steps_left[starts] == _UNFINISHED, so_far, self._steps_left[starts])
        goals = self._reached((starts + self._stride * source.integers(left + 1)) % self.capacity)
        self._read(rows, gamma, n_steps, into, functools.partial(self._relabelled, chosen, goals))

        goals = self._layout.convert(self._desired, goals)
        for inputs in (into.arrays.observations, into.arrays.next_observations):
            inputs[self._desired.name][chosen] = (
                goals[:, None] if self._layout.frames > 1 else goals
            )
        return into.tensors

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"infos": dict(self._infos), "lengths": list(self._lengths)}

    def load(self, state: dict[str, Any], fill: Callable[[np.ndarray], None]) -> None:
        super().load(state, fill)
        self._infos, self._lengths = state["infos"], state["lengths"]

    def filled(self) -> list[Any]:
        own: list[np.ndarray] = [self._surplus, self._ended_by_goal, self._steps_left]
        return super().filled() + [array[: len(self)] for array in own]

    def _keep(self, row: int, note: Note) -> None:
        self._surplus[row], self._ended_by_goal[row] = note.surplus, note.ended_by_goal
        self._steps_left[row] = _UNFINISHED
        self._infos.pop(row, None)
        if note.info is not None:
            self._infos[row] = note.info

    def _finish(self, envs: Iterable[int]) -> None:
        for env in envs:
            left = np.arange(self._lengths[env])
            numbers = self._added - self._stride * (left + 1) + env
            is_kept = numbers >= self._added - self.capacity
            self._steps_left[numbers[is_kept] % self.capacity] = left[is_kept]
            self._lengths[env] = 0

    def _widen_statistics(self, step: Step, notes: list[Note]) -> None:
        """The normalisers must suit relabelled goals and rewards too, which no step has."""
        layout, statistics = self._layout, self._stream.statistics
        reached = layout.newest(step.next_observations)[self._achieved.name]
        goals = layout.convert(self._desired, layout.restore(self._achieved, reached))
        horizon = 1 / max(1 - (self._stream.signal.scale_rewards_at or 0), 1 / _LONGEST_HORIZON)
        rewards = self._stream.signal.clipped(np.array([note.best_reward for note in notes]))
        returns = rewards * np.where([note.best_ends for note in notes], 1, horizon)
        statistics.imagine({self._desired.name: goals}, returns)

    def _reached(self, rows: np.ndarray) -> np.ndarray:
        """The goals that these steps achieved, as the environment gave them."""
        frames = self._pool.take(self._achieved.name, self._slots[rows, -1])
        return self._layout.restore(self._achieved, frames)

    def _relabelled(
        self, chosen: np.ndarray, goals: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        rewards, terminated = self._outcomes(rows)
        if len(own := rows[chosen]):
            infos = list(map(self._infos.get, own.tolist()))
            call = Call("judge_goals", (self._reached(own), goals, infos))
            assert self._stream.collector.envs is not None
            ((paid, ended),) = self._stream.collector.envs.apply(call, [0])
            rewards[chosen] = self._stream.signal.clipped(paid + self._surplus[own])
            terminated[chosen] = ended | (terminated[chosen] & ~self._ended_by_goal[own])
        return rewards, terminated
