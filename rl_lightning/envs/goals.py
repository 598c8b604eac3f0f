"""Goal environments, as gymnasium-robotics defines them: what a step is worth for another goal."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.envs.contract import as_flag, as_reward
from rl_lightning.envs.layers import layers_of
from rl_lightning.envs.plain import NotPlain, pack, unpack
from rl_lightning.envs.spaces import ARRAY_SPACES
from rl_lightning.errors import EnvError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"


class Note(NamedTuple):
    """What only the moment of a step can tell."""

    surplus: float
    """The part of the reward that `compute_reward` leaves out, such as the cost of a crash."""
    ended_by_goal: bool
    best_reward: float
    """Had the achieved goal been the desired one."""
    best_ends: bool
    info: Any
    """The entries that the two methods read, packed; or `None`."""


class Judge(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps notes on the latest `steps` steps, and asks the environment about other goals."""

    def __init__(self, env: Any, steps: int) -> None:
        require_goal_environment(env)
        super().__init__(env)
        self._notes: collections.deque[Note] = collections.deque(maxlen=steps)
        self._takes_batches: dict[str, bool] = {}

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        self._goal = np.array(observation[DESIRED])
        return observation, info

    def step(self, action: Any) -> Any:
        observation, reward, _, _, given = result = self.env.step(action)
        achieved, info = observation[ACHIEVED], _Watched(given or {})
        before, self._goal = self._goal, np.array(observation[DESIRED])
        # Where the goal has just moved, some environments pay for the old one, and some the new.
        goals = [before] if np.array_equal(before, self._goal) else [self._goal, before]
        own = [self._judge_one(achieved, goal, info) for goal in goals]
        paid = as_reward(0, reward)
        explained, ended = min(own, key=lambda each: abs(paid - each[0]))
        best = self._judge_one(achieved, achieved, info)
        self._notes.append(Note(paid - explained, ended, *best, info.packed_reads()))
        return result

    def latest_notes(self) -> list[Note]:
        return list(self._notes)

    def judge_goals(
        self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's reward, and whether it would have ended the episode."""
        rows = achieved, desired, np.array([unpack(info) or {} for info in infos])
        return self._ask(_REWARD, rows, as_reward), self._ask(_TERMINATED, rows, _as_ending) > 0

    def _judge_one(self, *row: Any) -> tuple[float, bool]:
        reward, terminated = (self._method(name)(*row) for name in (_REWARD, _TERMINATED))
        return as_reward(0, reward), _as_ending(0, terminated)

    def _ask(self, name: str, rows: Any, read: Callable[[int, Any], float]) -> np.ndarray:
        """All rows in one call, if the first such call agreed with a call for each row."""
        method, size = self._method(name), len(rows[0])
        if self._takes_batches.get(name):
            return np.asarray(method(*rows), float).reshape(size)
        singly = np.array([read(0, method(*row)) for row in zip(*rows, strict=True)], float)
        if name not in self._takes_batches and size > 1:
            self._takes_batches[name] = False
            with contextlib.suppress(Exception):
                together = np.asarray(method(*rows), float).reshape(size)
                self._takes_batches[name] = np.allclose(together, singly, 1e-4)
                return together if self._takes_batches[name] else singly
        return singly

    def _method(self, name: str) -> Any:
        owner = _owner_of(name, self.env)
        return getattr(owner, name) if owner is not None else lambda *_: False


class _Watched(dict[str, Any]):
    """An `info` that knows which of its entries were asked for."""

    def __init__(self, info: Any) -> None:
        super().__init__(info)
        self._asked: dict[Any, None] = {}

    def __contains__(self, key: Any) -> bool:
        self._asked[key] = None
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self._asked[key] = None
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def packed_reads(self) -> Any:
        entries = {key: value for key, value in self.items() if key in self._asked}
        try:
            return pack(entries) if entries else None
        except NotPlain as kind:
            raise EnvError(
                f"{_REWARD} reads a {kind} from info, which the replay cannot keep. Put numbers "
                "or arrays there."
            ) from None


def require_goal_environment(env: Any) -> None:
    if problem := _why_no_goal_environment(env):
        name = getattr(env.spec, "id", None) or type(env.unwrapped).__name__
        raise EnvError(f"hindsight needs a goal environment, but {name} {problem}.")


def _as_ending(index: int, flag: Any) -> bool:
    return as_flag(index, _TERMINATED, flag)


def _owner_of(name: str, env: Any) -> Any:
    return next((layer for layer in layers_of(env) if hasattr(layer, name)), None)


def _goal_spaces(env: Any) -> list[Any]:
    parts = env.observation_space if isinstance(env.observation_space, spaces.Dict) else {}
    return [dict(parts).get(key) for key in (ACHIEVED, DESIRED)]


def _why_no_goal_environment(env: Any) -> str:
    if not isinstance(env, gymnasium.Env):
        return "is a vector environment. Give env the function that builds one, with n_envs"
    achieved, desired = _goal_spaces(env)
    if achieved is None or desired is None:
        return f"has no Dict observation with the keys {ACHIEVED} and {DESIRED}"
    if not isinstance(achieved, ARRAY_SPACES) or achieved.shape != desired.shape:
        return f"has an {ACHIEVED} and a {DESIRED} that are not arrays of one shape"
    if (owner := _owner_of(_REWARD, env)) is None:
        return f"has no method {_REWARD}({ACHIEVED}, {DESIRED}, info)"
    for layer in layers_of(env):
        if layer is owner:
            break
        if isinstance(layer, gymnasium.RewardWrapper) or (
            isinstance(layer, gymnasium.ObservationWrapper)
            and _goal_spaces(layer) != _goal_spaces(layer.env)
        ):
            return (
                f"is wrapped in {type(layer).__name__}, which changes its goals or rewards unseen "
                f"by {_REWARD}. Give that wrapper a {_REWARD} of its own"
            )
    return ""
