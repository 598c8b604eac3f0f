"""Several environments stepped as one. Resetting is left to the collector."""

import inspect
import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from rl_lightning.envs.layout import MASK, Arrays, BadOutput, Layout
from rl_lightning.errors import EnvError

OLD_API = (
    "That is the old Gym API. In Gymnasium, reset(seed=None, options=None) returns (observation, "
    "info), and step(action) returns (observation, reward, terminated, truncated, info)."
)


class Ending(NamedTuple):
    terminated: bool
    """Otherwise it was only truncated."""
    report: dict[str, float]
    """The chosen keys of the last `info`."""


class Outcome(NamedTuple):
    """What one step gave. For a few environments, lists are much cheaper than arrays."""

    observations: Arrays
    """A row for every environment. Where an episode ended, its last observation."""
    rewards: list[float]
    """One for every environment."""
    endings: dict[int, Ending]
    stepped: Sequence[int]
    """The environments that took a real step."""
    lives_lost: Sequence[int] = ()
    """Those whose `info["lives"]` fell."""


class EnvBatch(ABC):
    size: int
    replayable = True
    """Whether each environment takes its own seed, so that an episode can be played again."""
    can_pause = True
    """Otherwise environments that are not active step on unseen, until they are reset."""
    steps_per_seed = 0
    """Where seeding is slow, an episode gets a new seed only this many steps after the last one."""

    @abstractmethod
    def reset(self, indices: Sequence[int], seeds: Sequence[int | None]) -> Arrays:
        """Starts new episodes, and returns a first observation for each of `indices`."""

    @abstractmethod
    def step(self, actions: np.ndarray, active: Sequence[int]) -> Outcome:
        """Steps the `active` environments. `actions` has a row for every one."""

    @abstractmethod
    def close(self) -> None: ...


class LocalEnvs(EnvBatch):
    """Environments in this process, at a fraction of the overhead of `SyncVectorEnv`."""

    def __init__(
        self, envs: Sequence[gymnasium.Env[Any, Any]], layout: Layout, info_keys: Sequence[str]
    ) -> None:
        self.size = len(envs)
        self._envs = envs
        self._layout = layout
        self._info_keys = info_keys
        self._action_space = envs[0].action_space
        self._observations: list[Any] = [None] * self.size
        self._masks: list[Any] = [None] * self.size
        self._lives: dict[int, Any] = {}

    def reset(self, indices: Sequence[int], seeds: Sequence[int | None]) -> Arrays:
        for index, seed in zip(indices, seeds, strict=True):
            env = self._envs[index]
            self._observations[index], info = reset_env(env, seed)
            if isinstance(info.get("lives"), numbers.Real):
                self._lives[index] = info["lives"]
            if self._layout.mask_groups:
                self._masks[index] = read_mask(env, info)
        try:
            observations = [self._observations[index] for index in indices]
            return self._layout.stack(observations, [self._masks[index] for index in indices])
        except BadOutput as fault:
            raise BadOutput(indices[fault.index], fault.problem) from None

    def step(self, actions: np.ndarray, active: Sequence[int]) -> Outcome:
        envs, observations, masked = self._envs, self._observations, bool(self._layout.mask_groups)
        own_actions = split_actions(actions, self._action_space)
        rewards = [0.0] * self.size
        endings, lives, lives_lost = {}, self._lives, []
        for index in active:
            result = envs[index].step(own_actions[index])
            if len(result) != 5:
                raise BadOutput(index, f"{len(result)} values from step(), not 5. {OLD_API}")
            observations[index], reward, terminated, truncated, info = result
            rewards[index] = reward if type(reward) is float else _as_number(index, reward)
            if masked:
                self._masks[index] = read_mask(envs[index], info)
            elif info and MASK in info:
                refuse_late_mask(index, self._action_space)
            if lives and "lives" in info:
                if info["lives"] < lives.get(index, 0):
                    lives_lost.append(index)
                lives[index] = info["lives"]
            if terminated or truncated:
                endings[index] = Ending(bool(terminated), read_report(index, info, self._info_keys))
        stacked = self._layout.stack(observations, self._masks)
        return Outcome(stacked, rewards, endings, active, lives_lost)

    def close(self) -> None:
        for env in self._envs:
            env.close()


def reset_env(env: gymnasium.Env[Any, Any], seed: int | None) -> tuple[Any, dict[str, Any]]:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise EnvError(f"The environment's reset() did not return (observation, info). {OLD_API}")
    return result


def check_reset_signature(env: gymnasium.Env[Any, Any]) -> None:
    try:
        inspect.signature(env.unwrapped.reset).bind(seed=0)
    except TypeError:
        raise EnvError(f"The environment's reset() takes no seed. {OLD_API}") from None


def read_mask(env: gymnasium.Env[Any, Any], info: Mapping[str, Any]) -> Any:
    """The actions that the environment allows now, or `None` if it does not say."""
    if MASK in info:
        return info[MASK]
    return env.get_wrapper_attr("action_masks")() if env.has_wrapper_attr("action_masks") else None


def refuse_late_mask(index: int, action_space: Space[Any]) -> None:
    if not isinstance(action_space, spaces.Box):
        raise BadOutput(index, f"an {MASK} in info, but reset() gave none. Give it there too.")


def read_report(index: int, info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, float]:
    try:
        return {key: float(info[key]) for key in keys if key in info}
    except (TypeError, ValueError):
        found = {key: info.get(key) for key in keys}
        raise BadOutput(
            index, f"{found!r:.200} in info, but info_keys must name numbers."
        ) from None


def split_actions(actions: np.ndarray, space: Space[Any]) -> list[Any]:
    """One action for each row, in the space's own type, sharing no memory with `actions`."""
    if isinstance(space, spaces.Discrete):
        return actions.tolist()
    copies = actions.astype(space.dtype)
    return [copies[index, ...] for index in range(len(copies))]


def _as_number(index: int, reward: Any) -> float:
    try:  # Arithmetic on a one-element action often leaves the reward in an array.
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError):
        raise BadOutput(index, f"a reward that is not one number: {reward!r:.80}.") from None
