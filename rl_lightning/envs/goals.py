"""Goal environments, as gymnasium-robotics defines them: what a step is worth for another goal."""

import collections
import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning import user_code
from rl_lightning.envs.contract import as_flag, as_reward
from rl_lightning.envs.layers import layers_of
from rl_lightning.envs.normalizing import rescales_rewards
from rl_lightning.envs.plain import NotPlain, pack, unpack
from rl_lightning.envs.spaces import ARRAY_SPACES
from rl_lightning.errors import EnvError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_STEPS_OF_DOUBT = 200
"""If in so many steps no goal makes any difference, the methods must be ignoring it."""


class Note(NamedTuple):
    """What only the moment of a step can tell."""

    surplus: float
    """The part of the reward that `compute_reward` leaves out, such as the cost of a crash."""
    ended_by_goal: bool
    best_reward: float
    """Had the achieved goal been the desired one."""
    best_ends: bool
    info: Any
    """Its entries, packed, if the two methods read it."""


class Judge(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps notes on the latest `steps` steps, and asks the environment about other goals."""

    def __init__(self, env: Any, steps: int) -> None:
        require_goal_environment(env)
        super().__init__(env)
        self._notes: collections.deque[Note] = collections.deque(maxlen=steps)
        self._takes_batches: dict[str, bool] = {}
        self._any_goal = _seeded(env.observation_space[DESIRED])
        self._doubt: int | None = 0
        self._methods = {
            name: getattr(_owner_of(name, env), name, _never) for name in (_REWARD, _TERMINATED)
        }
        for method in self._methods.values():
            user_code.check_call(method, f"{ACHIEVED}, {DESIRED} and info", 0, 0, {})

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
        if not math.isfinite(best[0]):
            raise EnvError(f"hindsight needs a finite {_REWARD} at the goal itself, not {best[0]}.")
        if self._doubt is not None:
            self._check_that_goals_matter(achieved, info, best, (explained, ended))
        self._notes.append(Note(paid - explained, ended, *best, info.kept()))
        return result

    def latest_notes(self) -> list[Note]:
        return list(self._notes)

    def judge_goals(
        self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's reward, and whether it would have ended the episode."""
        rows = achieved, desired, np.array([dict(map(unpack, info or ())) for info in infos])
        return self._ask(_REWARD, rows, as_reward), self._ask(_TERMINATED, rows, _as_ending) > 0

    def _check_that_goals_matter(self, achieved: Any, info: Any, best: Any, real: Any) -> None:
        doubt, self._doubt = self._doubt or 0, None
        with contextlib.suppress(Exception):  # Not every point of its space need be a goal.
            if best == real == self._judge_one(achieved, self._any_goal.sample(), info):
                self._doubt = doubt + 1
        if self._doubt == _STEPS_OF_DOUBT:
            raise EnvError(
                f"hindsight needs a {_REWARD} that depends on its arguments {ACHIEVED} and "
                f"{DESIRED}, but in {_STEPS_OF_DOUBT} steps it paid the same for every goal. It "
                "must not take the goal or the success from self or info."
            )

    def _judge_one(self, *row: Any) -> tuple[float, bool]:
        reward, terminated = (method(*row) for method in self._methods.values())
        return as_reward(0, reward), _as_ending(0, terminated)

    def _ask(self, name: str, rows: Any, read: Callable[[int, Any], float]) -> np.ndarray:
        """All rows in one call, once such a call has agreed with varied answers row by row."""
        method, size = self._methods[name], len(rows[0])
        if self._takes_batches.get(name):
            return np.asarray(method(*rows), float).reshape(size)
        singly = np.array([read(0, method(*row)) for row in zip(*rows, strict=True)], float)
        if name not in self._takes_batches and size > 1:
            with contextlib.suppress(Exception):
                together = np.asarray(method(*rows), float).reshape(size)
                if np.allclose(together, singly, 1e-4):
                    if np.ptp(singly):
                        self._takes_batches[name] = True
                    return together
            self._takes_batches[name] = False
        return singly


class _Watched(dict[str, Any]):
    """An `info` that knows whether anything has looked into it."""

    was_read = False

    def kept(self) -> Any:
        """If so, all entries that a checkpoint can hold, packed."""
        entries = []
        for pair in self.items() if self.was_read else ():
            with contextlib.suppress(NotPlain):
                entries.append(pack(pair))
        return entries or None


def _noting(name: str) -> Callable[..., Any]:
    def method(info: _Watched, *arguments: Any) -> Any:
        info.was_read = True
        return getattr(dict, name)(info, *arguments)

    return method


for _name in ("__contains__", "__getitem__", "__iter__", "copy", "get", "items", "keys", "values"):
    setattr(_Watched, _name, _noting(_name))


def require_goal_environment(env: Any) -> None:
    if problem := _why_no_goal_environment(env):
        name = getattr(env.spec, "id", None) or type(env.unwrapped).__name__
        raise EnvError(f"hindsight needs a goal environment, but {name} {problem}.")


def _never(*_: Any) -> bool:
    return False


def _as_ending(index: int, flag: Any) -> bool:
    return as_flag(index, _TERMINATED, flag)


def _owner_of(name: str, env: Any) -> Any:
    return next((layer for layer in layers_of(env) if hasattr(layer, name)), None)


def _why_no_goal_environment(env: Any) -> str:
    if not isinstance(env, gymnasium.Env):
        return "is a vector environment. Give env the function that builds one, with n_envs"
    space = env.observation_space
    if not (isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()):
        return f"has, with its wrappers, no Dict observation with the keys {ACHIEVED} and {DESIRED}"
    if (
        not isinstance(space[ACHIEVED], ARRAY_SPACES)
        or space[ACHIEVED].shape != space[DESIRED].shape
    ):
        return f"has an {ACHIEVED} and a {DESIRED} that are not arrays of one shape"
    if (owner := _owner_of(_REWARD, env)) is None:
        return f"has no method {_REWARD}({ACHIEVED}, {DESIRED}, info)"
    for layer in itertools.takewhile(lambda each: each is not owner, layers_of(env)):
        if rescales_rewards(layer) or _changes_goals(layer):
            return (
                f"is wrapped in {type(layer).__name__}, which changes its goals or rewards unseen "
                f"by {_REWARD}. Give that wrapper a {_REWARD} of its own"
            )
    return ""


def _changes_goals(layer: Any) -> bool:
    if isinstance(layer, gymnasium.ObservationWrapper):
        with contextlib.suppress(Exception):  # It needs a real state, or itself adds the goals.
            given = _seeded(layer.env.observation_space).sample()
            seen = layer.observation(copy.deepcopy(given))
            return not all(
                np.shape(seen[key]) == np.shape(given[key]) and np.allclose(seen[key], given[key])
                for key in (ACHIEVED, DESIRED)
            )
    return False


def _seeded(space: Any) -> Any:
    space = copy.deepcopy(space)
    space.seed(0)
    return space
