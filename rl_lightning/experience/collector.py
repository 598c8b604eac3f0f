"""The one place that knows about resets, last observations, termination and truncation."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_lightning.envs.batch import EnvBatch, Outcome
from rl_lightning.envs.layout import MASK, Arrays, BadOutput, Layout, rows_without_choice
from rl_lightning.errors import EnvError
from rl_lightning.experience.episode_log import EpisodeLog

Act = Callable[[Arrays, int], tuple[np.ndarray, np.ndarray, np.ndarray | None]]
"""From inputs, and the number of steps so far in this call, to the three arrays of a `Choice`."""


class Episode(NamedTuple):
    score: float
    """The sum of the environment's own rewards."""
    length: int
    report: dict[str, float]
    """The chosen keys of its last `info`."""
    cut: bool = False
    """We ended it at our own limit."""


class Step(NamedTuple):
    """One step of all environments. Each array has a row for each, and is never written again."""

    observations: Arrays
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Arrays
    terminated: np.ndarray
    ended: np.ndarray
    stepped: np.ndarray
    """False for an environment that was idle."""


class Collector:
    """Runs a batch of environments, and gives every episode a seed of its own from `seeds`.

    It outlives its environments: `attach` brings new ones to where the last ones were.
    """

    def __init__(self, layout: Layout, size: int, seeds: np.random.Generator, role: str) -> None:
        self.layout = layout
        self.size = size
        self.finished: list[Episode] = []
        """Episodes that have ended. Whoever reads them clears the list."""
        self.total_steps = 0
        self._seeds = seeds
        self._role = role
        self._everyone = np.ones(size, bool)
        self._log = EpisodeLog(size)
        self._inputs: Arrays | None = None
        self._envs: EnvBatch

    def attach(self, envs: EnvBatch) -> list[int]:
        """Takes over `envs`. Returns those whose episode in progress could not be played again."""
        self._envs = envs
        if self._inputs is None:
            return []
        latest = {
            leaf.name: self._inputs[leaf.name][:, -1]
            if self.layout.frames > 1
            else self._inputs[leaf.name]
            for leaf in self.layout.leaves
        }
        lost = self._log.replay(envs, latest)
        if lost:
            self._inputs = self._restart(self._inputs, lost)
        return lost

    def detach(self) -> None:
        self._envs.close()
        del self._envs

    def take_steps(self, count: int, act: Act) -> Iterator[Step]:
        """`count` steps of every environment. Episodes carry on from call to call."""
        if self._inputs is None:
            self._inputs = self._restart_all()
        taken = 0
        while taken < count:
            step = self._step(self._inputs, act, taken, self._everyone)
            self._inputs = step.next_observations
            if np.count_nonzero(step.ended):
                self._inputs = self._restart(self._inputs, np.flatnonzero(step.ended).tolist())
            if step.stepped is self._everyone or step.stepped.any():
                taken += 1
                yield step

    def play_episodes(self, count: int, act: Act, limit: float = math.inf) -> Iterator[Step]:
        """`count` whole episodes, each cut at `limit` steps.

        Each environment's share is fixed beforehand. Taking the first `count` to finish would
        favour short episodes.
        """
        remaining = (count + np.arange(self.size)[::-1]) // self.size
        active = remaining > 0
        inputs = self._restart_all()
        taken = 0
        while np.count_nonzero(active):
            step = self._step(inputs, act, taken, active, limit)
            inputs = step.next_observations
            taken += 1
            yield step
            if np.count_nonzero(step.ended):
                remaining -= step.ended
                active = remaining > 0
                again = np.flatnonzero(step.ended & active).tolist()
                inputs = self._restart(inputs, again) if again else inputs

    def state_dict(self) -> dict[str, Any]:
        state = {"seeds": self._seeds.bit_generator.state, "total_steps": self.total_steps}
        if self._inputs is not None:
            state["inputs"] = {name: torch.tensor(rows) for name, rows in self._inputs.items()}
            state["log"] = self._log.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seeds.bit_generator.state = state["seeds"]
        self.total_steps = state["total_steps"]
        if "inputs" in state:
            self._inputs = {name: rows.numpy() for name, rows in state["inputs"].items()}
            self._log.load_state_dict(state["log"])

    def _step(
        self, inputs: Arrays, act: Act, taken: int, active: np.ndarray, limit: float = math.inf
    ) -> Step:
        actions, env_actions, memory = act(inputs, taken)
        self.total_steps += 1
        try:
            outcome = self._envs.step(env_actions, active)
            ended = outcome.terminated | outcome.truncated
            self._check(outcome, ended)
        except BadOutput as fault:
            raise self._locate(fault, f"its step {self.total_steps:,}") from None
        next_inputs = self.layout.next_inputs(inputs, outcome.observations, memory)
        if outcome.stepped is not active and (waking := active & ~outcome.stepped).any():
            fresh = self.layout.first_inputs(_rows(outcome.observations, waking))
            next_inputs = _replace_rows(next_inputs, waking, fresh)

        log = self._log
        log.record(env_actions, outcome.rewards, outcome.stepped)
        if taken + 1 >= limit:
            ended = ended | (outcome.stepped & (log.lengths >= limit))
        if np.count_nonzero(ended):
            for index in np.flatnonzero(ended).tolist():
                report = outcome.reports.get(index)
                score, length = float(log.scores[index]), int(log.lengths[index])
                self.finished.append(Episode(score, length, report or {}, cut=report is None))
        return Step(
            inputs,
            actions,
            outcome.rewards,
            next_inputs,
            outcome.terminated,
            ended,
            outcome.stepped,
        )

    def _restart_all(self) -> Arrays:
        return self._start_episodes(list(range(self.size)))

    def _restart(self, inputs: Arrays, indices: list[int]) -> Arrays:
        return _replace_rows(inputs, indices, self._start_episodes(indices))

    def _start_episodes(self, indices: list[int]) -> Arrays:
        seeds = [int(self._seeds.integers(2**31)) for _ in indices]
        self._log.begin(indices, seeds)
        try:
            raw = self._envs.reset(indices, seeds)
            try:
                self._check_observations(raw, needs_choice=self._envs.replayable)
            except BadOutput as fault:
                raise BadOutput(indices[fault.index], fault.problem) from None
        except BadOutput as fault:
            raise self._locate(fault, f"a reset after its step {self.total_steps:,}") from None
        return self.layout.first_inputs(raw)

    def _check(self, outcome: Outcome, ended: np.ndarray) -> None:
        if not math.isfinite(sum(outcome.rewards.tolist())):
            index = int(np.argmin(np.isfinite(outcome.rewards)))
            raise BadOutput(index, f"a reward that is not finite: {outcome.rewards[index]}.")
        needs_choice = outcome.stepped & ~ended if self.layout.mask_groups else False
        self._check_observations(outcome.observations, needs_choice)

    def _check_observations(self, raw: Arrays, needs_choice: np.ndarray | bool) -> None:
        self.layout.check_values(raw)
        if self.layout.mask_groups:
            stuck = rows_without_choice(raw[MASK], self.layout.mask_groups)
            if (stuck & needs_choice).any():
                problem = "an action mask that forbids every action. Allow one, or end the episode."
                raise BadOutput(int(np.argmax(stuck & needs_choice)), problem)
            raw[MASK][stuck] = True  # After an episode's end nothing is chosen, but a max is taken.

    def _locate(self, fault: BadOutput, when: str) -> EnvError:
        return EnvError(f"At {when}, {self._role} environment {fault.index} gave {fault.problem}")


def _rows(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def _replace_rows(arrays: Arrays, rows: list[int] | np.ndarray, new: Arrays) -> Arrays:
    copies = {name: array.copy() for name, array in arrays.items()}
    for name, array in copies.items():
        array[rows] = new[name]
    return copies
