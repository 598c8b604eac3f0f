"""Several environments stepped as one. Resetting is left to the collector."""

import contextlib
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rl_lightning.envs import contract
from rl_lightning.envs.actions import split_actions
from rl_lightning.envs.arrays import Array, Device
from rl_lightning.envs.contract import BadOutput
from rl_lightning.envs.info import InfoKeys, InfoTally, Report
from rl_lightning.envs.layers import Call, Lasting, layers_of
from rl_lightning.envs.layout import Arrays, Layout
from rl_lightning.envs.masks import MASK, read_mask, refuse_late_mask

Members = Sequence[int] | np.ndarray
"""Some environments of a batch, by their places, in order."""
Snapshot = dict[str, Any]
"""Of one environment, as plain data: its state `now` and `at_reset`, and its `attributes`."""


class Ending(NamedTuple):
    terminated: bool
    """Otherwise it was only truncated."""
    report: Report
    """The chosen keys of `info`."""


class Outcome(NamedTuple):
    """What one step gave."""

    observations: Arrays
    """A row for every environment. Where an episode ended, its last observation."""
    rewards: np.ndarray
    """One for every environment."""
    endings: dict[int, Ending]
    stepped: Members
    """The environments that took a real step."""
    lives_lost: Sequence[int] = ()
    """Those whose `info["lives"]` fell."""


class Move(NamedTuple):
    """A step that a device may still be working on. It has all that the next step needs."""

    observations: Arrays
    outcome: Callable[[], Outcome]
    """It waits for the device. Call it once for each move, in their order."""
    renewed: Array | None = None
    """Marks the environments that have started a new episode by themselves."""
    fresh: Arrays | None = None
    """In those rows, their first observations."""


class EnvBatch(ABC):
    size: int
    device: Device = None
    """Where observations and actions stay as tensors. Only a vector environment takes one."""
    replayable = True
    """Whether each environment takes its own seed, so that an episode can be played again.

    Otherwise they can only be reset all together, and each starts its next episode by itself.
    """
    can_pause = True
    """Otherwise environments that are not active step on unseen, until they are reset."""
    steps_per_seed = 0
    """Where seeding is slow, an episode gets a new seed only this many steps after the last one."""
    is_new = True
    """Otherwise they have trained before, and still have the changes that were made to them."""
    _tally: InfoTally

    @abstractmethod
    def reset(self, indices: Sequence[int], seeds: Sequence[int | None]) -> Arrays:
        """Starts new episodes, and returns a first observation for each of `indices`."""

    @abstractmethod
    def step(self, actions: np.ndarray, active: Members) -> Outcome:
        """Steps the `active` environments. `actions` has a row for every one."""

    def begin_step(self, actions: Array, active: Members) -> Move:
        outcome = self.step(actions, active)
        return Move(outcome.observations, lambda: outcome)

    @abstractmethod
    def apply(self, call: Call, indices: Sequence[int]) -> list[Any]:
        """The answer of each of these environments."""

    @abstractmethod
    def close(self) -> None: ...

    def reports(self) -> list[Report]:
        """Of the episodes in progress."""
        return self._tally.reports_so_far()

    def snapshots(self, with_attributes: bool = True) -> list[Snapshot]:
        return [{} for _ in range(self.size)]

    def restore(self, snapshots: Sequence[Snapshot], moment: str) -> None:  # noqa: B027
        """`moment` is `now` or `at_reset`."""


class Turns(NamedTuple):
    """Environments that all run through one series of episodes share it out, by skipping."""

    place: int = 0
    """Of a batch's first environment, among all of the run."""
    players: int = 1


class LocalEnvs(EnvBatch):
    """Environments in this process, at a fraction of the overhead of `SyncVectorEnv`."""

    def __init__(
        self,
        envs: Sequence[gymnasium.Env[Any, Any]],
        layout: Layout,
        info_keys: InfoKeys,
        turns: Turns | None = None,
    ) -> None:
        self.size = len(envs)
        self._envs = envs
        self._layout = layout
        self._tally = InfoTally(info_keys, self.size)
        self._action_space = envs[0].action_space
        self._observations: list[Any] = [None] * self.size
        self._masks: list[Any] = [None] * self.size
        self._lives: dict[int, Any] = {}
        self._lasting = [Lasting(list(layers_of(env))) for env in envs]
        self._at_reset: list[Any] = [None] * self.size
        self._turns = turns
        self._skips = [turns.place + index if turns else 0 for index in range(self.size)]

    def reset(self, indices: Sequence[int], seeds: Sequence[int | None]) -> Arrays:
        for index, seed in zip(indices, seeds, strict=True):
            env = self._envs[index]
            self._at_reset[index] = self._state(index)
            if self._turns:
                for _ in range(self._skips[index]):
                    env.reset(seed=seed)
                self._skips[index] = self._turns.players - 1
            self._observations[index], info = contract.read_reset(env.reset(seed=seed))
            self._tally.restart(index)
            self._lives[index] = info.get("lives")
            if self._layout.masked:
                self._masks[index] = read_mask(env, info)
        try:
            observations = [self._observations[index] for index in indices]
            return self._layout.stack(observations, [self._masks[index] for index in indices])
        except BadOutput as fault:
            raise BadOutput(indices[fault.index], fault.problem) from None

    def step(self, actions: np.ndarray, active: Members) -> Outcome:
        envs, observations, masked = self._envs, self._observations, self._layout.masked
        own_actions = split_actions(actions, self._action_space)
        rewards = np.zeros(self.size)
        endings, lives_lost = {}, []
        for index in active:
            result: Any = envs[index].step(own_actions[index])
            try:
                observations[index], reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                raise contract.not_five_values(index, result) from None
            if not isinstance(reward, float):
                reward = contract.as_reward(index, reward)
            if not math.isfinite(reward):
                raise contract.not_finite(index, reward)
            rewards[index] = reward
            if type(info) is not dict:
                info = contract.as_info(index, info)
            if masked:
                self._masks[index] = read_mask(envs[index], info)
            if info:
                if not masked and MASK in info:
                    refuse_late_mask(index, self._action_space)
                if "lives" in info:
                    if has_fallen(self._lives[index], info["lives"]):
                        lives_lost.append(index)
                    self._lives[index] = info["lives"]
                if self._tally.gathered:
                    self._tally.add(index, info)
            if terminated is not False and terminated is not np.False_:
                terminated = contract.as_flag(index, "terminated", terminated)
            if truncated is not False and truncated is not np.False_:
                truncated = contract.as_flag(index, "truncated", truncated)
            if terminated or truncated:
                endings[index] = Ending(bool(terminated), self._tally.report(index, info))
        stacked = self._layout.stack(observations, self._masks)
        return Outcome(stacked, rewards, endings, active, lives_lost)

    def apply(self, call: Call, indices: Sequence[int]) -> list[Any]:
        return [call.on(self._envs[index], index) for index in indices]

    def snapshots(self, with_attributes: bool = True) -> list[Snapshot]:
        return [
            {
                "now": self._state(index),
                "at_reset": self._at_reset[index],
                "attributes": lasting.attributes() if with_attributes else {},
            }
            for index, lasting in enumerate(self._lasting)
        ]

    def restore(self, snapshots: Sequence[Snapshot], moment: str) -> None:
        for index, snapshot in enumerate(snapshots):
            if state := snapshot.get(moment):
                self._lasting[index].restore(state["layers"])
                self._skips[index] = state["skips"]

    def close(self) -> None:
        close_all(self._envs)

    def _state(self, index: int) -> dict[str, Any] | None:
        lasting = self._lasting[index]
        return {"layers": lasting.state(), "skips": self._skips[index]} if lasting.keepers else None


def has_fallen(before: Any, now: Any) -> bool:
    return isinstance(before, numbers.Real) and isinstance(now, numbers.Real) and now < before


def close_all(envs: Sequence[Any]) -> None:
    """Even if one of them raises."""
    with contextlib.ExitStack() as closing:
        for env in envs:
            closing.callback(env.close)
