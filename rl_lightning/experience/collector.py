"""The one place that knows about resets, last observations, termination and truncation."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_lightning.envs.batch import Ending, EnvBatch, Outcome, Snapshot
from rl_lightning.envs.contract import BadOutput
from rl_lightning.envs.layers import Call
from rl_lightning.envs.layout import Arrays, Layout
from rl_lightning.envs.masks import MASK, rows_without_choice
from rl_lightning.errors import EnvError
from rl_lightning.experience.episode_log import EpisodeLog

_ENDLESS_STEPS = 10_000

Act = Callable[[Arrays], Sequence[Any]]
"""From a policy's inputs to the fields of its `Choice`, as arrays."""


class Episode(NamedTuple):
    score: float
    """The sum of the environment's own rewards."""
    length: int
    report: dict[str, float]
    """The chosen keys of `info`."""
    cut: bool = False
    """We ended it at our own limit."""


class Step(NamedTuple):
    """One step of a batch. Each array has a row for every environment, and never changes."""

    observations: Arrays
    actions: np.ndarray
    rewards: list[float]
    next_observations: Arrays
    endings: dict[int, Ending]
    stepped: Sequence[int]
    """The environments whose rows are real."""
    lives_lost: Sequence[int]
    scores: np.ndarray | None = None

    def real_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows if len(self.stepped) == len(rows) else rows[self.stepped]


class Recovery(NamedTuple):
    """What `attach` could not bring back."""

    lost: list[int]
    """The environments that start a new episode."""
    changed: list[str]
    """Attributes with another value than they had, and calls that were not saved."""


class Collector:
    """Runs a batch of environments, and gives every episode a seed of its own from `seeds`.

    It outlives its environments: `attach` brings new ones to where the last ones were.
    """

    def __init__(self, layout: Layout, size: int, seeds: np.random.Generator, role: str) -> None:
        self.layout = layout
        self.size = size
        self.finished: list[Episode] = []
        """Episodes that have ended. Whoever reads them clears the list."""
        self._seeds = seeds
        self._role = role
        self._everyone = list(range(size))
        self._log = EpisodeLog(size)
        self._snapshots: list[Snapshot] = []
        self._inputs: Arrays | None = None
        self.envs: EnvBatch | None = None
        self._envs: EnvBatch

    @property
    def total_steps(self) -> int:
        return self._log.total_steps

    def attach(self, envs: EnvBatch, *, with_calls: bool = True) -> Recovery:
        """Takes over `envs`. `with_calls` repeats the changes that were made to the last ones."""
        self.envs = self._envs = envs
        log, saved, lost = self._log, self._snapshots, self._everyone
        is_watched = any(snapshot.get("attributes") for snapshot in saved)
        if envs.replayable and (self._inputs is not None or (is_watched and log.total_steps)):
            latest = {} if self._inputs is None else self.layout.newest(self._inputs)
            lost = log.replay(envs, saved, latest, with_calls=with_calls)
        elif with_calls:
            log.calls.repeat(envs)
        changed = _changed_attributes(saved, envs.snapshots()) if is_watched else []
        if saved:
            envs.restore(saved, "now")
        if self._inputs is None:
            lost = []
        elif lost:
            self._inputs = _replace_rows(self._inputs, lost, self._start_episodes(lost))
        return Recovery(lost, [*changed, *log.calls.unsaved])

    def remember(self, with_attributes: bool = True) -> None:
        """Notes the state of the environments, for the next `attach`."""
        if self.envs is not None:
            self._snapshots = self.envs.snapshots(with_attributes)

    def detach(self) -> None:
        if self.envs is not None:
            envs, self.envs = self.envs, None
            del self._envs
            envs.close()

    def call(self, call: Call, may_change: bool) -> list[Any]:
        if may_change:
            return self._log.call(self._envs, call)
        return self._envs.apply(call, self._everyone)

    def take_steps(self, count: int, act: Act) -> Iterator[Step]:
        """`count` steps of every environment. Episodes carry on from call to call."""
        if self._inputs is None:
            self._inputs = self._start_episodes(self._everyone)
        while count:
            step = self._step(self._inputs, act, self._everyone)
            self._inputs = step.next_observations
            if step.endings:
                self._inputs = self._restart(self._inputs, list(step.endings))
            if step.stepped:
                count -= 1
                yield step

    def play_episodes(self, count: int, act: Act, limit: float = math.inf) -> Iterator[Step]:
        """`count` whole episodes, each cut at `limit` steps.

        Each environment's share is fixed beforehand. Taking the first `count` to finish would
        favour short episodes.
        """
        remaining = [len(range(index, count, self.size)) for index in self._everyone]
        while active := [index for index in self._everyone if remaining[index]]:
            inputs, began = self._start_episodes(self._everyone), self.total_steps
            while active:
                step = self._step(inputs, act, active)
                inputs = step.next_observations
                may_be_long = self.total_steps - began >= limit
                cut = self._cut_long_episodes(step, limit) if may_be_long else []
                yield step
                if step.endings:
                    for index in step.endings:
                        remaining[index] -= 1
                    # A vector environment resets a member that has not ended only with all others.
                    active = [index for index in active if remaining[index] and index not in cut]
                    if again := [index for index in active if index in step.endings]:
                        inputs = self._restart(inputs, again)

    def state_dict(self) -> dict[str, Any]:
        self.remember()
        state = {
            "seeds": self._seeds.bit_generator.state,
            "total_steps": self.total_steps,
            "log": self._log.state_dict(),
            "snapshots": self._snapshots,
        }
        if self._inputs is not None:
            state["inputs"] = {name: torch.tensor(rows) for name, rows in self._inputs.items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seeds.bit_generator.state = state["seeds"]
        self._log.load_state_dict(state["log"], state["total_steps"])
        self._snapshots = state["snapshots"]
        if "inputs" in state:
            self._inputs = {name: rows.numpy() for name, rows in state["inputs"].items()}

    def _step(self, inputs: Arrays, act: Act, active: list[int]) -> Step:
        actions, env_actions, memory, scores = act(inputs)
        try:
            outcome = self._envs.step(env_actions, active)
            self._check(outcome)
        except BadOutput as fault:
            raise self._locate(fault, f"its step {self.total_steps + 1:,}") from None
        raw, rewards, endings, stepped, lives_lost = outcome
        next_inputs = self.layout.next_inputs(inputs, raw, memory)
        if len(stepped) < len(active):  # These spent the step on a vector environment's reset.
            waking = sorted(set(active) - set(stepped))
            fresh = self.layout.first_inputs({name: rows[waking] for name, rows in raw.items()})
            next_inputs = _replace_rows(next_inputs, waking, fresh)

        log = self._log
        log.record(env_actions, rewards, stepped)
        for index, ending in endings.items():
            self.finished.append(Episode(log.scores[index], log.lengths[index], ending.report))
        return Step(inputs, actions, rewards, next_inputs, endings, stepped, lives_lost, scores)

    def _cut_long_episodes(self, step: Step, limit: float) -> list[int]:
        log = self._log
        cut = [i for i in step.stepped if log.lengths[i] >= limit and i not in step.endings]
        reports = self._envs.reports() if cut else []
        for index in cut:
            step.endings[index] = Ending(False, reports[index])
            self.finished.append(
                Episode(log.scores[index], log.lengths[index], reports[index], True)
            )
        return cut

    def _restart(self, inputs: Arrays, indices: list[int]) -> Arrays:
        """After their episodes have ended."""
        fresh = self._start_episodes(indices, self._envs.steps_per_seed)
        return _replace_rows(inputs, indices, fresh)

    def _start_episodes(self, indices: list[int], steps_per_seed: int = 0) -> Arrays:
        seeds = [
            int(self._seeds.integers(2**31)) if self._log.age(index) >= steps_per_seed else None
            for index in indices
        ]
        self._log.begin(indices, seeds)
        try:
            raw = self._envs.reset(indices, seeds)
            try:
                self.layout.check_values(raw)
                # A vector environment may answer with a last observation, until its next step.
                self._check_masks(raw, range(len(indices) if self._envs.replayable else 0))
            except BadOutput as fault:
                raise BadOutput(indices[fault.index], fault.problem) from None
        except BadOutput as fault:
            raise self._locate(fault, f"a reset after its step {self.total_steps:,}") from None
        return self.layout.first_inputs(raw)

    def _check(self, outcome: Outcome) -> None:
        if not math.isfinite(sum(outcome.rewards)):
            index = int(np.argmin(np.isfinite(outcome.rewards)))
            raise BadOutput(index, f"a reward that is not finite: {outcome.rewards[index]}.")
        self.layout.check_values(outcome.observations)
        if self.layout.masked or self.layout.mask_leaves:
            going_on = [index for index in outcome.stepped if index not in outcome.endings]
            self._check_masks(outcome.observations, going_on)

    def _check_masks(self, raw: Arrays, must_choose: Sequence[int]) -> None:
        layout = self.layout
        if (masks := layout.mask(raw)) is None:
            return
        for row in np.flatnonzero(rows_without_choice(masks, layout.choices)).tolist():
            if row in must_choose:
                problem = "an action mask that forbids every action. Allow one, or end the episode."
                raise BadOutput(row, problem)
            # After an episode's end nothing is chosen, but a max is taken.
            for name in [MASK] if layout.masked else [leaf.name for leaf in layout.mask_leaves]:
                raw[name][row] = 1

    def _locate(self, fault: BadOutput, when: str) -> EnvError:
        return EnvError(f"At {when}, {self._role} environment {fault.index} gave {fault.problem}")


def evaluation_limit(chosen: int | None, time_limit: int | None) -> float:
    """Where evaluation cuts an episode, given the environment's own `time_limit`."""
    return chosen or (math.inf if time_limit else _ENDLESS_STEPS)


def _changed_attributes(saved: Sequence[Snapshot], present: Sequence[Snapshot]) -> list[str]:
    changed = {
        name
        for before, now in zip(saved, present, strict=True)
        for name, digest in before.get("attributes", {}).items()
        if now.get("attributes", {}).get(name) != digest
    }
    return sorted(changed)


def _replace_rows(arrays: Arrays, rows: list[int], new: Arrays) -> Arrays:
    copies = {name: array.copy() for name, array in arrays.items()}
    for name, array in copies.items():
        array[rows] = new[name]
    return copies
