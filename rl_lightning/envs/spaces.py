"""The Gymnasium spaces that we support, and their form as plain data."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_lightning.errors import EnvError

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
MAX_CHOICES = 10_000_000


def check_action_space(space: Space[Any]) -> None:
    if not isinstance(space, ARRAY_SPACES):
        raise EnvError(
            f"The action space {space} is not supported. Use a gymnasium.ActionWrapper that "
            "offers a Box, Discrete, MultiDiscrete or MultiBinary in its place."
        )
    if sum(choice_counts(space)) > MAX_CHOICES:
        raise EnvError(f"{space} has more than {MAX_CHOICES:,} actions. Use a MultiDiscrete.")


def choice_counts(space: Space[Any]) -> list[int]:
    """How many values each component of a discrete space can take. Empty for a `Box`."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [int(count) for count in space.nvec.flat]
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    return []


def space_to_data(space: Space[Any]) -> dict[str, Any]:
    """Plain data, equal for equal spaces, from which `space_from_data` rebuilds the space."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {key: space_to_data(space[key]) for key in space.spaces}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_data(part) for part in space]}
    if isinstance(space, spaces.Box):
        fields = {"low": _compact(space.low), "high": _compact(space.high), "shape": space.shape}
        return {"type": "Box", "dtype": str(space.dtype), **fields}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        fields = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": str(space.dtype), **fields}
    return {"type": "MultiBinary", "shape": tuple(map(int, space.shape or ()))}


def space_from_data(data: dict[str, Any]) -> Space[Any]:
    match data["type"]:
        case "Dict":
            return spaces.Dict(
                [(key, space_from_data(part)) for key, part in data["spaces"].items()]
            )
        case "Tuple":
            return spaces.Tuple([space_from_data(part) for part in data["spaces"]])
        case "Box":
            low = np.full(data["shape"], data["low"], data["dtype"])
            high = np.full(data["shape"], data["high"], data["dtype"])
            return spaces.Box(low, high, dtype=data["dtype"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
        case _:
            return spaces.MultiBinary(data["shape"])


def _compact(bound: np.ndarray) -> Any:
    """One number for a bound that is the same everywhere, as an image's is."""
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()
