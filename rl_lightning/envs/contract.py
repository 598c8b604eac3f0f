"""What Gymnasium asks of an environment, and how near misses are read or refused."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from rl_lightning.envs import arrays
from rl_lightning.envs.arrays import Array, Device
from rl_lightning.errors import EnvError

OLD_API = (
    "That is the old Gym API. In Gymnasium, reset(seed=None, options=None) returns (observation, "
    "info), and step(action) returns (observation, reward, terminated, truncated, info)."
)


class BadOutput(EnvError):
    """One environment of a batch returned something unusable. The collector adds the step."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index = index
        self.problem = problem

    def __str__(self) -> str:
        return f"Got {self.problem}"


def check_class(kind: type, name: str) -> None:
    if issubclass(kind, gymnasium.Env | VectorEnv):
        return
    if any(base.__module__.startswith("pettingzoo.") for base in kind.__mro__):
        raise EnvError(
            f"{name} is a PettingZoo environment, for several agents. Wrap it in a gymnasium.Env "
            "that plays one of them."
        )
    hint = OLD_API if hasattr(kind, "step") else "Give an id, or a function that returns one."
    raise EnvError(f"{name} is not a gymnasium.Env. {hint}")


def check_reset_signature(env: gymnasium.Env[Any, Any]) -> None:
    try:
        inspect.signature(env.unwrapped.reset).bind(seed=0)
    except TypeError:
        raise EnvError(f"The environment's reset() takes no seed. {OLD_API}") from None


def read_reset(result: Any) -> tuple[Any, Mapping[str, Any]]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise EnvError(f"The environment's reset() did not return (observation, info). {OLD_API}")
    if not isinstance(result[1], Mapping | None):
        raise EnvError(
            f"The environment's reset() did not return (observation, info) with a dictionary as "
            f"info, but with {result[1]!r:.80}. {OLD_API}"
        )
    return result[0], result[1] or {}


def not_five_values(index: int, result: Any) -> BadOutput:
    if isinstance(result, tuple | list):
        return BadOutput(index, f"{len(result)} values from step(), not 5. {OLD_API}")
    return BadOutput(index, f"{result!r:.80} from step(), not a tuple of 5 values.")


def as_info(index: int, info: Any) -> Mapping[str, Any]:
    if not isinstance(info, Mapping | None):
        raise BadOutput(index, f"an info that is not a dictionary: {info!r:.80}.")
    return info or {}


def as_reward(index: int, reward: Any) -> float:
    if (number := _only_number(reward)) is None:
        raise BadOutput(index, f"a reward that is not one number: {reward!r:.80}.")
    return float(number)


def not_finite(index: int, reward: float) -> BadOutput:
    return BadOutput(index, f"a reward that is not finite: {reward}.")


def as_flag(index: int, name: str, flag: Any) -> bool:
    """To Python, `(False,)` is true."""
    number = _only_number(flag)
    if number is None or (isinstance(number, float) and number not in (0, 1)):
        raise BadOutput(index, f"a value for {name} that is not one True or False: {flag!r:.80}.")
    return bool(number)


def as_column(name: str, values: Any, size: int, device: Device) -> Array:
    """The rewards or the flags of a vector environment, as `[size]`."""
    is_tensor = arrays.is_tensor(values)
    column = values if is_tensor else np.asarray(values)
    if math.prod(column.shape) != size or not (is_tensor or column.dtype.kind in "biuf"):
        raise BadOutput(0, f"{name} without one value for each of {size}: {values!r:.80}.")
    return arrays.on(device, column.reshape(size))


def _only_number(value: Any) -> float | None:
    """A stray comma, or arithmetic on a one-element action, leaves a number in a container."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple):
        return _only_number(value[0]) if len(value) == 1 else None
    return float(value) if hasattr(value, "__float__") else None
