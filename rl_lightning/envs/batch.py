"""Several environments stepped as one. Resetting is left to the collector."""

import inspect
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


class Outcome(NamedTuple):
    """What one step gave, with a row for every environment."""

    observations: Arrays
    """Where an episode ended, its last observation."""
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    stepped: np.ndarray
    """False where the row is no real step. Its reward is then 0, and it ends no episode."""
    reports: dict[int, dict[str, float]]
    """For each environment whose episode ended, the chosen keys of its last `info`."""


class EnvBatch(ABC):
    size: int
    replayable = True
    """Whether each environment takes its own seed, so that an episode can be played again."""

    @abstractmethod
    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Arrays:
        """Starts new episodes, and returns a first observation for each of `indices`."""

    @abstractmethod
    def step(self, actions: np.ndarray, active: np.ndarray) -> Outcome:
        """Steps the environments that `active` marks."""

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

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Arrays:
        for index, seed in zip(indices, seeds, strict=True):
            env = self._envs[index]
            self._observations[index], info = reset_env(env, seed)
            if self._layout.mask_groups:
                self._masks[index] = read_mask(env, info)
        try:
            observations = [self._observations[index] for index in indices]
            return self._layout.stack(observations, [self._masks[index] for index in indices])
        except BadOutput as fault:
            raise BadOutput(indices[fault.index], fault.problem) from None

    def step(self, actions: np.ndarray, active: np.ndarray) -> Outcome:
        observations, masked = self._observations, bool(self._layout.mask_groups)
        rewards = [0.0] * self.size
        terminated, truncated = np.zeros(self.size, bool), np.zeros(self.size, bool)
        reports = {}
        rows = zip(self._envs, split_actions(actions, self._action_space), active.tolist())  # noqa: B905
        for index, (env, action, is_active) in enumerate(rows):
            if not is_active:
                continue
            result = env.step(action)
            if len(result) != 5:
                raise BadOutput(index, f"{len(result)} values from step(), not 5. {OLD_API}")
            observations[index], rewards[index], is_terminal, is_cut, info = result
            if masked:
                self._masks[index] = read_mask(env, info)
            if is_terminal or is_cut:
                terminated[index], truncated[index] = bool(is_terminal), bool(is_cut)
                reports[index] = read_report(index, info, self._info_keys)
        stacked = self._layout.stack(observations, self._masks)
        return Outcome(stacked, _stack_rewards(rewards), terminated, truncated, active, reports)

    def close(self) -> None:
        for env in self._envs:
            env.close()


def reset_env(env: gymnasium.Env[Any, Any], seed: int) -> tuple[Any, dict[str, Any]]:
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
        return list(actions.tolist())
    copies = actions.astype(space.dtype)
    return [copies[index, ...] for index in range(len(copies))]


def _stack_rewards(rewards: list[Any]) -> np.ndarray:
    try:
        return np.fromiter(rewards, np.float64)
    except (TypeError, ValueError):
        # Arithmetic on a one-element action often leaves the reward in an array.
        return np.array([_as_number(index, reward) for index, reward in enumerate(rewards)])


def _as_number(index: int, reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise BadOutput(index, f"a reward that is not one number: {reward!r:.80}.") from None
