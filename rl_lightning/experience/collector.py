"""The one place that knows about resets, last observations, termination and truncation."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_lightning.envs.arrays import Array, merge_rows, on, take
from rl_lightning.envs.batch import Ending, EnvBatch, Members, Outcome, Snapshot
from rl_lightning.envs.contract import BadOutput
from rl_lightning.envs.layers import Call
from rl_lightning.envs.layout import Arrays, Layout
from rl_lightning.envs.masks import MASK, rows_without_choice
from rl_lightning.errors import EnvError
from rl_lightning.experience.episode_log import EpisodeLog

_ENDLESS_STEPS = 10_000
_NO_CHOICE = "an action mask that forbids every action. Allow one, or end the episode."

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
    actions: Array
    rewards: np.ndarray
    next_observations: Arrays
    endings: dict[int, Ending]
    stepped: Members
    """The environments whose rows are real."""
    lives_lost: Sequence[int]
    scores: Array | None = None

    def real_rows(self, rows: Array) -> Array:
        return rows if len(self.stepped) == len(rows) else take(rows, np.asarray(self.stepped))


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
            fresh = self._start_episodes(lost)
            self._inputs = _replace_rows(self._inputs, lost, fresh) if envs.replayable else fresh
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
        """`count` steps of every environment. Episodes carry on from call to call.

        On a device, all are under way before the host asks for the outcome of the first.
        """
        if self._inputs is None:
            self._inputs = self._start_episodes(self._everyone)
        while count:
            pending: list[Callable[[], Step]] = []
            for _ in range(1 if self._envs.device is None else count):
                self._inputs, finish = self._begin_step(
                    self._inputs, act, self._everyone, len(pending)
                )
                pending.append(finish)
            for finish in pending:
                step = finish()
                if step.endings:
                    self._inputs = self._restart(self._inputs, list(step.endings))
                if len(step.stepped):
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
                inputs, finish = self._begin_step(inputs, act, active)
                step = finish()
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
            state["inputs"] = {n: torch.tensor(on(None, rows)) for n, rows in self._inputs.items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seeds.bit_generator.state = state["seeds"]
        self._log.load_state_dict(state["log"], state["total_steps"])
        self._snapshots = state["snapshots"]
        if "inputs" in state:
            self._inputs = {name: rows.numpy() for name, rows in state["inputs"].items()}

    def _begin_step(
        self, inputs: Arrays, act: Act, active: list[int], ahead: int = 0
    ) -> tuple[Arrays, Callable[[], Step]]:
        """The inputs for the next step, and a function that waits for the rest of this one."""
        actions, env_actions, memory, scores = act(inputs)
        number = self.total_steps + ahead + 1
        try:
            move = self._envs.begin_step(env_actions, active)
            stuck = self._unblock(move.observations)
        except BadOutput as fault:
            raise self._locate(fault, f"its step {number:,}") from None
        following = next_inputs = self.layout.next_inputs(inputs, move.observations, memory)
        if move.fresh is not None:
            self._unblock(move.fresh)
            following = merge_rows(move.renewed, self.layout.first_inputs(move.fresh), next_inputs)

        def finish() -> Step:
            try:
                self._check(outcome := move.outcome(), stuck)
                if move.fresh is not None and move.fresh is not move.observations:
                    self.layout.check_values(move.fresh)
            except BadOutput as fault:
                raise self._locate(fault, f"its step {number:,}") from None
            _, rewards, endings, stepped, lives_lost = outcome
            self._log.record(env_actions if self._envs.replayable else None, rewards, stepped)
            if endings:
                self._count_episodes(endings)
            return Step(inputs, actions, rewards, next_inputs, endings, stepped, lives_lost, scores)

        return following, finish

    def _count_episodes(self, endings: dict[int, Ending], cut: bool = False) -> None:
        log, rows = self._log, list(endings)
        scores, lengths = log.scores[rows].tolist(), log.lengths[rows].tolist()
        self.finished += [
            Episode(score, length, ending.report, cut)
            for score, length, ending in zip(scores, lengths, endings.values(), strict=True)
        ]

    def _cut_long_episodes(self, step: Step, limit: float) -> list[int]:
        lengths = self._log.lengths
        cut = [int(i) for i in step.stepped if lengths[i] >= limit and i not in step.endings]
        if cut:
            reports = self._envs.reports()
            endings = {index: Ending(False, reports[index]) for index in cut}
            step.endings.update(endings)
            self._count_episodes(endings, cut=True)
        return cut

    def _restart(self, inputs: Arrays, indices: list[int]) -> Arrays:
        """After their episodes have ended."""
        if not self._envs.replayable:
            self._log.clear(indices)
            return inputs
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
                for row in self._unblock(raw):
                    raise BadOutput(row, _NO_CHOICE)
            except BadOutput as fault:
                raise BadOutput(indices[fault.index], fault.problem) from None
        except BadOutput as fault:
            raise self._locate(fault, f"a reset after its step {self.total_steps:,}") from None
        return self.layout.first_inputs(raw)

    def _check(self, outcome: Outcome, stuck: list[int]) -> None:
        self.layout.check_values(outcome.observations)
        for index in stuck:
            if index in outcome.stepped and index not in outcome.endings:
                raise BadOutput(index, _NO_CHOICE)

    def _unblock(self, raw: Arrays) -> list[int]:
        """Allows all actions in the rows that allow none, and returns those rows.

        After an episode's end nothing is chosen, but a max is taken.
        """
        layout = self.layout
        if (masks := layout.mask(raw)) is None:
            return []
        rows: list[int] = np.flatnonzero(rows_without_choice(masks, layout.choices)).tolist()
        for name in [MASK] if layout.masked else [leaf.name for leaf in layout.mask_leaves]:
            raw[name][rows] = 1
        return rows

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
