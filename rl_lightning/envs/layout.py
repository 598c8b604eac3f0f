"""Observations of any space as a flat dictionary of arrays, the form that other code sees."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rl_lightning.envs.arrays import (
    Array,
    Device,
    device_of,
    library,
    on,
    to_numpy,
    with_type,
)
from rl_lightning.envs.contract import BadOutput
from rl_lightning.envs.masks import MASK, as_allowed, stack_masks
from rl_lightning.envs.spaces import Path, check_space, dotted, nest, part_at, parts_of

Arrays = dict[str, Array]
"""Arrays by name, each with one row for each environment or step."""

MEMORY = "memory"


class Leaf(NamedTuple):
    """One array inside a possibly nested observation."""

    name: str
    path: Path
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
        return part_at(self.path, observation)


class Layout:
    """Turns raw observations into a policy's inputs.

    The inputs hold one array for each leaf of the space, with an axis of `frames` after the rows
    if frames are stacked. The action mask and a recurrent policy's memory travel as two more
    arrays, so that buffers store them with no code of their own. A mask that is part of the
    observation is there already.
    """

    def __init__(
        self,
        space: Space[Any],
        choices: Sequence[int] = (),
        frames: int = 1,
        memory_size: int = 0,
        *,
        masked: bool = False,
    ) -> None:
        """`choices` are the actions' `choice_counts`. `masked` adds a mask to each observation."""
        check_space("observation", space)
        self.space = space
        self.leaves = [_leaf(path, part) for path, part in parts_of(space)]
        self.choices = list(choices)
        self.masked = masked
        inside = [leaf for leaf in self.leaves if leaf.path[:1] == (MASK,)]
        fits = sum(math.prod(leaf.shape) for leaf in inside) == sum(choices)
        self.mask_leaves = inside if fits else []
        self.origins: Arrays = {}
        """For leaves so far from 0 that 32 bits would lose their detail, what to subtract first."""
        self.frames = frames
        self.memory_size = memory_size

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {leaf.name: leaf.shape for leaf in self.leaves}

    @property
    def needs_no_host(self) -> bool:
        """Masks, choices and origins are dealt with in NumPy, before a network may see them."""
        are_boxes = all(isinstance(leaf.space, spaces.Box) for leaf in self.leaves)
        return are_boxes and not (self.masked or self.mask_leaves or self.origins)

    def stack(self, observations: Sequence[Any], masks: Sequence[Any] = ()) -> Arrays:
        """Copies raw observations, and their masks if any, into new arrays."""
        arrays = {leaf.name: self.stack_leaf(leaf, observations) for leaf in self.leaves}
        if self.masked:
            arrays[MASK] = stack_masks(masks, sum(self.choices))
        return arrays

    def stack_some(self, observations: Sequence[Any], owners: Any) -> Arrays:
        """Without masks. A fault is reported as that of its row among `owners`."""
        try:
            return {leaf.name: self.stack_leaf(leaf, observations) for leaf in self.leaves}
        except BadOutput as fault:
            raise BadOutput(int(owners[fault.index]), fault.problem) from None

    def read_rows(self, batch: Any, count: int, device: Device) -> Arrays:
        """Like `stack_some`, from a vector environment's batch of `count` observations."""
        raw = {}
        for leaf in self.leaves:
            try:
                rows = leaf.pick(batch)
                size = len(rows)
            except (LookupError, TypeError):
                raise BadOutput(0, _fault(leaf, to_numpy(batch), leaf.dtype)) from None
            if size != count:
                raise BadOutput(0, f"an {leaf.name} with {size} rows, for {count} environments.")
            fits = device_of(rows) is not None and rows.shape[1:] == leaf.shape
            if device is not None and fits and (leaf.dtype is np.float32 or rows.itemsize == 1):
                raw[leaf.name] = on(device, with_type(rows, leaf.dtype))
            else:
                raw[leaf.name] = on(device, self.stack_leaf(leaf._replace(path=()), on(None, rows)))
        return raw

    def convert(self, leaf: Leaf, values: Any) -> np.ndarray:
        """A leaf's raw values, in a new array of its `dtype`."""
        if (origin := self.origins.get(leaf.name)) is None:
            return _exact_array(values, leaf.dtype)
        return (_exact_array(values, origin.dtype) - origin).astype(leaf.dtype)

    def restore(self, leaf: Leaf, values: np.ndarray) -> np.ndarray:
        """Undoes `convert`, but for its rounding."""
        origin = self.origins.get(leaf.name)
        return (values if origin is None else values + origin).astype(leaf.space.dtype)

    def first_inputs(self, raw: Arrays) -> Arrays:
        """The inputs at an episode's start: the frame fills the stack, and memory is empty."""
        inputs, first = dict(raw), raw[self.leaves[0].name]
        if self.frames > 1:
            for name, *_ in self.leaves:
                inputs[name] = library(first).stack([raw[name]] * self.frames, 1)
        if self.memory_size:
            blank = np.zeros((len(first), self.memory_size), np.float32)
            inputs[MEMORY] = on(device_of(first), blank)
        return inputs

    def next_inputs(self, previous: Arrays, raw: Arrays, memory: Array | None) -> Arrays:
        """The inputs one step after `previous`."""
        inputs = dict(raw)
        if self.frames > 1:
            for name, *_ in self.leaves:
                frames = [previous[name][:, 1:], raw[name][:, None]]
                inputs[name] = library(raw[name]).concatenate(frames, 1)
        if memory is not None:
            inputs[MEMORY] = memory
        return inputs

    def newest(self, inputs: Arrays) -> Arrays:
        """The last frame of each leaf."""
        stacked = self.frames > 1
        return {name: inputs[name][:, -1] if stacked else inputs[name] for name, *_ in self.leaves}

    def nest(self, values: Sequence[Any], as_dict: type = dict, as_tuple: type = tuple) -> Any:
        """One value for each leaf, arranged like the observation space."""
        return nest(self.space, values, as_dict, as_tuple)

    def mask(self, raw: Arrays) -> np.ndarray | None:
        """The allowed actions, `[rows, choices]`, wherever the environment keeps them."""
        if MASK in raw or not self.mask_leaves:
            return raw.get(MASK)
        parts = [raw[leaf.name].reshape(-1, math.prod(leaf.shape)) for leaf in self.mask_leaves]
        return as_allowed(np.hstack(parts))

    def blank_inputs(self, rows: int) -> Arrays:
        """Inputs of the right shapes and types, with every action allowed."""
        raw = {leaf.name: np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in self.leaves}
        for leaf in self.leaves:
            raw[leaf.name] += np.asarray(getattr(leaf.space, "start", 0), leaf.dtype)
        for leaf in self.mask_leaves:
            raw[leaf.name][...] = 1
        if self.masked:
            raw[MASK] = np.ones((rows, sum(self.choices)), bool)
        return self.first_inputs(raw)

    def row_bytes(self) -> int:
        return sum(array.nbytes for array in self.blank_inputs(1).values())

    def check_values(self, raw: Arrays) -> None:
        """Refuses numbers that no network can take."""
        for name, _, space, _, dtype in self.leaves:
            if dtype is np.uint8:
                continue
            values = raw[name]
            if device_of(values) is not None and values.isfinite().all():
                continue
            values = on(None, values)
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

    def stack_leaf(self, leaf: Leaf, observations: Sequence[Any]) -> np.ndarray:
        origin = self.origins.get(leaf.name)
        dtype = leaf.dtype if origin is None else origin.dtype
        try:
            values = observations
            for key in leaf.path:
                values = [value[key] for value in values]
            stacked = _exact_array(values, dtype)
            if stacked.shape[1:] == leaf.shape:
                return stacked if origin is None else self.convert(leaf, stacked)
        except (LookupError, TypeError, ValueError, OverflowError, RuntimeError):
            pass
        # Only now, off the fast path, find out which observation is at fault.
        faults = ((index, _fault(leaf, value, dtype)) for index, value in enumerate(observations))
        raise BadOutput(*next((index, fault) for index, fault in faults if fault))


def _leaf(path: Path, space: Any) -> Leaf:
    dtype: type[np.generic] = np.uint8 if space.dtype == np.uint8 else np.float32
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        dtype = np.int64
    return Leaf(dotted("observation", path), path, space, space.shape or (), dtype)


def _exact_array(values: Any, dtype: Any) -> np.ndarray:
    """A plain cast to whole numbers would turn 0.5 into 0, and a byte of 300 into 44."""
    if dtype is np.float32 or dtype == np.float64:
        return np.array(values, dtype)
    array = np.array(values)
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if not np.array_equal(cast, array):
        raise ValueError
    return cast


def _fault(leaf: Leaf, value: Any, dtype: Any) -> str:
    try:
        value = leaf.pick(value)
    except (LookupError, TypeError):
        return f"an observation with no '{leaf.name}', which its observation_space declares."
    try:
        shape = _exact_array(value, dtype).shape
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return f"an {leaf.name} that does not fit {leaf.space}: {value!r:.80}."
    if shape != leaf.shape:
        return f"an {leaf.name} of shape {shape}, but observation_space declares {leaf.shape}."
    return ""
