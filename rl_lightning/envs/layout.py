"""Observations of any space as a flat dictionary of arrays, the form that other code sees."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rl_lightning.envs.spaces import ARRAY_SPACES
from rl_lightning.errors import EnvError

Arrays = dict[str, np.ndarray]
"""Arrays by name, each with one row for each environment or step."""

MASK = "action_mask"
MEMORY = "memory"


class BadOutput(EnvError):
    """One environment of a batch returned something unusable. The collector adds the step."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index = index
        self.problem = problem

    def __str__(self) -> str:
        return f"Got {self.problem}"


class Leaf(NamedTuple):
    """One array inside a possibly nested observation."""

    name: str
    path: tuple[str | int, ...]
    space: Space[Any]
    shape: tuple[int, ...]
    dtype: type[np.generic]

    @property
    def is_image(self) -> bool:
        """Any `Box` of three axes; of bytes, also a grey picture or a stack of colour ones."""
        if not isinstance(self.space, spaces.Box):
            return False
        if self.dtype is np.uint8 and len(self.shape) == 2:
            return min(self.shape) >= 8
        return len(self.shape) == 3 or (self.dtype is np.uint8 and len(self.shape) == 4)

    def pick(self, observation: Any) -> Any:
        return functools.reduce(operator.getitem, self.path, observation)


class Layout:
    """Turns raw observations into a policy's inputs.

    The inputs hold one array for each leaf of the space, with an axis of `frames` after the rows
    if frames are stacked. The action mask and a recurrent policy's memory travel as two more
    arrays, so that buffers store them with no code of their own.
    """

    def __init__(
        self,
        space: Space[Any],
        mask_groups: Sequence[int] = (),
        frames: int = 1,
        memory_size: int = 0,
    ) -> None:
        self.space = space
        self.leaves = list(_leaves(space, ()))
        self.mask_groups = list(mask_groups)
        self.frames = frames
        self.memory_size = memory_size

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {leaf.name: leaf.shape for leaf in self.leaves}

    def stack(self, observations: Sequence[Any], masks: Sequence[Any] = ()) -> Arrays:
        """Copies raw observations, and their masks if any, into new arrays."""
        arrays = {leaf.name: _stack_leaf(leaf, observations) for leaf in self.leaves}
        if self.mask_groups:
            arrays[MASK] = stack_masks(masks, sum(self.mask_groups))
        return arrays

    def first_inputs(self, raw: Arrays) -> Arrays:
        """The inputs at an episode's start: the frame fills the stack, and memory is empty."""
        inputs = dict(raw)
        if self.frames > 1:
            for leaf in self.leaves:
                inputs[leaf.name] = raw[leaf.name][:, None].repeat(self.frames, axis=1)
        if self.memory_size:
            rows = len(raw[self.leaves[0].name])
            inputs[MEMORY] = np.zeros((rows, self.memory_size), np.float32)
        return inputs

    def next_inputs(self, previous: Arrays, raw: Arrays, memory: np.ndarray | None) -> Arrays:
        """The inputs one step after `previous`."""
        inputs = dict(raw)
        if self.frames > 1:
            for name, *_ in self.leaves:
                inputs[name] = np.concatenate([previous[name][:, 1:], raw[name][:, None]], axis=1)
        if memory is not None:
            inputs[MEMORY] = memory
        return inputs

    def newest(self, inputs: Arrays) -> Arrays:
        """The last frame of each leaf."""
        stacked = self.frames > 1
        return {name: inputs[name][:, -1] if stacked else inputs[name] for name, *_ in self.leaves}

    def nest(self, values: Sequence[Any], as_dict: type = dict, as_tuple: type = tuple) -> Any:
        """One value for each leaf, arranged like the observation space."""
        by_path = {leaf.path: value for leaf, value in zip(self.leaves, values, strict=True)}

        def arrange(space: Space[Any], path: tuple[str | int, ...]) -> Any:
            if isinstance(space, spaces.Dict):
                keys = sorted(space.spaces, key=str)
                return as_dict({key: arrange(space[key], (*path, key)) for key in keys})
            if isinstance(space, spaces.Tuple):
                return as_tuple([arrange(part, (*path, index)) for index, part in enumerate(space)])
            return by_path[path]

        return arrange(self.space, ())

    def blank_inputs(self, rows: int) -> Arrays:
        """Inputs of the right shapes and types, with every action allowed."""
        raw = {leaf.name: np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in self.leaves}
        for leaf in self.leaves:
            raw[leaf.name] += np.asarray(getattr(leaf.space, "start", 0), leaf.dtype)
        if self.mask_groups:
            raw[MASK] = np.ones((rows, sum(self.mask_groups)), bool)
        return self.first_inputs(raw)

    def row_bytes(self) -> int:
        return sum(array.nbytes for array in self.blank_inputs(1).values())

    def check_values(self, raw: Arrays) -> None:
        """Refuses numbers that no network can take."""
        for name, _, space, _, dtype in self.leaves:
            if dtype is np.uint8:
                continue
            values = raw[name]
            if dtype is np.float32:
                good, problem = np.isfinite(values), "that is not finite"
            else:
                offsets = values - space.start  # type: ignore[attr-defined]
                counts = space.n if isinstance(space, spaces.Discrete) else space.nvec  # type: ignore[attr-defined]
                good, problem = (offsets >= 0) & (offsets < counts), f"outside {space}"
            if np.count_nonzero(good) < good.size:
                index = int(np.argwhere(~good)[0, 0])
                shown = np.array2string(values[index], threshold=20)
                raise BadOutput(index, f"an {name} {problem}: {shown}.")


def stack_masks(masks: Sequence[Any], size: int) -> np.ndarray:
    """Masks as `[rows, size]` booleans. `None` allows everything."""
    stacked = np.ones((len(masks), size), np.float32)
    for index, mask in enumerate(masks):
        if mask is not None:
            flat = np.ravel(mask) if isinstance(mask, np.ndarray) else _flatten(mask)
            if flat.size != size:
                raise BadOutput(index, f"an action mask of {flat.size} entries, not {size}.")
            stacked[index] = flat
    allowed = stacked == 1
    if np.count_nonzero(stacked) != np.count_nonzero(allowed):
        index = int(np.argwhere(stacked != allowed)[0, 0])
        raise BadOutput(index, "an action mask with values other than 1 (allowed) and 0.")
    return allowed


def rows_without_choice(masks: np.ndarray, groups: Sequence[int]) -> np.ndarray:
    """Marks the rows whose mask leaves some component of the action with no value to take."""
    starts = np.cumsum([0, *groups[:-1]]) if len(groups) > 1 else [0]
    return np.asarray(~np.logical_or.reduceat(masks, starts, axis=1).all(axis=1))


def _flatten(mask: Any) -> np.ndarray:
    """Gymnasium writes a MultiDiscrete's mask as one array for each component."""
    if isinstance(mask, list | tuple) and len(mask) and np.ndim(mask[0]):
        return np.concatenate([_flatten(part) for part in mask])
    return np.ravel(mask)


def _leaves(space: Space[Any], path: tuple[str | int, ...]) -> Iterator[Leaf]:
    name = ".".join(str(key).replace(".", r"\.") for key in ("observation", *path))
    if isinstance(space, spaces.Dict) and len(space):
        for key in sorted(space.spaces, key=str):
            yield from _leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple) and len(space):
        for index, part in enumerate(space):
            yield from _leaves(part, (*path, index))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        yield Leaf(name, path, space, space.shape or (), np.int64)
    elif isinstance(space, ARRAY_SPACES):
        dtype = np.uint8 if space.dtype == np.uint8 else np.float32
        yield Leaf(name, path, space, space.shape or (), dtype)
    else:
        raise EnvError(
            f"The space of '{name}' is {space}, which is not supported. Use a wrapper to drop it, "
            "or to turn it into a Box, Discrete, MultiDiscrete or MultiBinary."
        )


def _stack_leaf(leaf: Leaf, observations: Sequence[Any]) -> np.ndarray:
    try:
        values = observations
        for key in leaf.path:
            values = [value[key] for value in values]
        stacked = _exact_array(values, leaf.dtype)
        if stacked.shape[1:] == leaf.shape:
            return stacked
    except (LookupError, TypeError, ValueError, OverflowError):
        pass
    # Only now, off the fast path, find out which observation is at fault.
    faults = ((index, _fault(leaf, value)) for index, value in enumerate(observations))
    raise BadOutput(*next((index, fault) for index, fault in faults if fault))


def _exact_array(values: Any, dtype: type[np.generic]) -> np.ndarray:
    """A plain cast to whole numbers would turn 0.5 into 0, and a byte of 300 into 44."""
    if dtype is np.float32:
        return np.array(values, dtype)
    array = np.array(values)
    return array if array.dtype == dtype else array.astype(dtype, casting="same_value")


def _fault(leaf: Leaf, value: Any) -> str:
    try:
        value = leaf.pick(value)
    except (LookupError, TypeError):
        return f"an observation with no '{leaf.name}', which its observation_space declares."
    try:
        shape = _exact_array(value, leaf.dtype).shape
    except (TypeError, ValueError, OverflowError):
        return f"an {leaf.name} that does not fit {leaf.space}: {value!r:.80}."
    if shape != leaf.shape:
        return f"an {leaf.name} of shape {shape}, but observation_space declares {leaf.shape}."
    return ""
