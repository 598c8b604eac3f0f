"""The Gymnasium spaces that we support, and their form as plain data."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_lightning.errors import EnvError

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
NESTED_SPACES = (spaces.Dict, spaces.Tuple)
MAX_CHOICES = 10_000_000
MAX_DEPTH = 32

Path = tuple[str | int, ...]


def parts_of(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The innermost spaces. Those of a `Dict` come in the alphabetical order of their keys."""
    if len(path) > MAX_DEPTH:
        raise EnvError(f"A space is nested more than {MAX_DEPTH} deep. Flatten it in a wrapper.")
    if isinstance(space, NESTED_SPACES) and len(space):
        for key in _keys(space):
            yield from parts_of(space[key], (*path, key))
    else:
        yield path, space


def nest(
    space: Space[Any], values: Sequence[Any], as_dict: type = dict, as_tuple: type = tuple
) -> Any:
    """One value for each of `parts_of(space)`, arranged like the space."""
    remaining = iter(values)

    def arrange(part: Any) -> Any:
        if not isinstance(part, NESTED_SPACES):
            return next(remaining)
        inner = {key: arrange(part[key]) for key in _keys(part)}
        return as_dict(inner) if isinstance(part, spaces.Dict) else as_tuple(list(inner.values()))

    return arrange(space)


def part_at(path: Path, nested: Any) -> Any:
    """The part of a value that lies at one of its space's paths."""
    return functools.reduce(operator.getitem, path, nested)


def dotted(root: str, path: Path) -> str:
    return ".".join(str(key).replace(".", r"\.") for key in (root, *path))


def check_space(root: str, space: Any) -> None:
    for path, part in parts_of(space):
        if isinstance(part, ARRAY_SPACES):
            continue
        if type(part).__module__.startswith("gym."):
            raise EnvError(
                f"The space of '{dotted(root, path)}' comes from the old package gym. Build it "
                "with gymnasium.spaces instead."
            )
        raise EnvError(
            f"The space of '{dotted(root, path)}' is {part}, which is not supported. Use a wrapper "
            "to drop it, or to turn it into a Box, Discrete, MultiDiscrete or MultiBinary."
        )


def check_action_space(space: Space[Any]) -> None:
    check_space("action", space)
    if sum(choice_counts(space)) > MAX_CHOICES:
        raise EnvError(f"{space} has more than {MAX_CHOICES:,} actions. Use a MultiDiscrete.")
    for path, part in parts_of(space):
        if path and np.abs(getattr(part, "start", 0)).max() > 2**24 - MAX_CHOICES:
            raise EnvError(f"'{dotted('action', path)}' must start nearer to 0 than {part} does.")


def choice_counts(space: Space[Any]) -> list[int]:
    """How many values each component of a discrete space can take. Empty for a `Box`."""
    if isinstance(space, NESTED_SPACES):
        return [count for _, part in parts_of(space) for count in choice_counts(part)]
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


def _keys(space: Any) -> Sequence[Any]:
    return sorted(space.spaces, key=str) if isinstance(space, spaces.Dict) else range(len(space))


def _compact(bound: np.ndarray) -> Any:
    """One number for a bound that is the same everywhere, as an image's is."""
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()
