"""From the observations that a user hands a policy to its inputs, with memory as one array."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_lightning.envs.layout import MEMORY, Arrays, Layout
from rl_lightning.envs.masks import MASK, as_allowed, join_parts, rows_without_choice, stack_masks
from rl_lightning.errors import EnvError


def read_one(layout: Layout, observation: Any, mask: Any) -> Arrays:
    """One row. A whole stack, as from Gymnasium's FrameStackObservation, stands in for ours."""
    first = layout.leaves[0]
    is_stack = getattr(observation, "shape", None) == (layout.frames, *first.shape)
    if is_stack and layout.frames > 1:
        raw = {first.name: layout.convert(first, observation)[None]}
    else:
        raw = {leaf.name: layout.stack_leaf(leaf, [observation]) for leaf in layout.leaves}
    if mask is not None:
        raw[MASK] = stack_masks([mask], _count_choices(layout))
    return _checked(layout, raw)


def read_batch(layout: Layout, observations: Any, masks: Any) -> Arrays:
    """From a list of observations, or from arrays of rows that are nested like the space."""
    raw = {}
    for leaf in layout.leaves:
        if leaf.path and isinstance(observations, list):
            raw[leaf.name] = layout.stack_leaf(leaf, observations)
            continue
        try:
            rows = raw[leaf.name] = layout.convert(leaf, _on_host(leaf.pick(observations)))
        except (LookupError, TypeError, ValueError, OverflowError):
            raise EnvError(
                f"The observations have no {leaf.name} that fits {leaf.space}."
            ) from None
        is_stack = layout.frames > 1 and rows.shape[1:] == (layout.frames, *leaf.shape)
        if not rows.ndim or not (is_stack or rows.shape[1:] == leaf.shape):
            raise EnvError(
                f"{leaf.name} has the shape {rows.shape}, but act_batch takes a row of shape "
                f"{leaf.shape} for each episode."
            )
    if len(counts := set(map(len, raw.values()))) > 1:
        raise EnvError(f"The parts of the observations differ in their rows: {sorted(counts)}.")
    if masks is not None:
        raw[MASK] = _read_masks(masks, counts.pop(), _count_choices(layout))
    return _checked(layout, raw)


def with_memory(layout: Layout, raw: Arrays, memory: Any) -> Arrays:
    """A row of memory is a flag that the episode has begun, the GRU's state, and earlier frames."""
    if layout.frames == 1 and not layout.memory_size:
        return raw
    rows, kept = len(raw[layout.leaves[0].name]), layout.frames - 1
    widths = [1, layout.memory_size, *(kept * math.prod(leaf.shape) for leaf in layout.leaves)]
    memory = np.zeros((rows, sum(widths)), np.float32) if memory is None else np.asarray(memory)
    if memory.shape != (rows, sum(widths)):
        raise EnvError(
            f"memory has the shape {memory.shape}, not {(rows, sum(widths))}. Pass what act_batch "
            "last returned, with a row for each observation, or None."
        )
    has_begun, state, *stacks = np.split(memory, np.cumsum(widths[:-1]), 1)
    inputs = {**raw, MEMORY: state.astype(np.float32)} if layout.memory_size else dict(raw)
    for leaf, earlier in zip(layout.leaves, stacks, strict=True):
        if kept and raw[leaf.name].ndim == 1 + len(leaf.shape):
            stack = inputs[leaf.name] = raw[leaf.name][:, None].repeat(layout.frames, 1)
            going_on = has_begun[:, 0] != 0
            stack[going_on, :-1] = earlier[going_on].reshape(-1, kept, *leaf.shape)
    return inputs


def next_memory(layout: Layout, inputs: Arrays, state: np.ndarray | None) -> np.ndarray | None:
    parts = [] if state is None else [state]
    if layout.frames > 1:
        stacks = (inputs[leaf.name][:, 1:] for leaf in layout.leaves)
        parts += (stack.reshape(len(stack), math.prod(stack.shape[1:])) for stack in stacks)
    # Its type is 32-bit floats, unless whole numbers need more.
    return np.hstack([np.ones((len(parts[0]), 1), np.float32), *parts]) if parts else None


def _checked(layout: Layout, raw: Arrays) -> Arrays:
    layout.check_values(raw)
    if MASK in raw or layout.mask_leaves:
        newest = {
            name: rows if rows.ndim == 1 + len(layout.shapes.get(name, (0,))) else rows[:, -1]
            for name, rows in raw.items()
        }
        masks = layout.mask(newest)
        assert masks is not None
        if rows_without_choice(masks, layout.choices).any():
            raise EnvError(f"{MASK} forbids every action.")
    return raw


def _read_masks(masks: Any, rows: int, size: int) -> np.ndarray:
    if isinstance(masks, list) and len(masks) == rows:
        return stack_masks(masks, size)
    masks = masks if isinstance(masks, Mapping | tuple) else _on_host(masks)
    try:
        return as_allowed(join_parts(masks, rows).reshape(rows, size))
    except EnvError:
        raise
    except ValueError:
        raise EnvError(f"{MASK} must have {size} entries for each of {rows} rows.") from None


def _count_choices(layout: Layout) -> int:
    if not layout.choices:
        raise EnvError(f"{MASK} cannot apply to continuous actions.")
    return sum(layout.choices)


def _on_host(values: Any) -> Any:
    return values.detach().cpu().numpy() if hasattr(values, "detach") else values
