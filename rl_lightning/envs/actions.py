"""A batch of actions is one array. Here it takes the form of its space again.

The parts of a `Dict` or `Tuple` action lie side by side in that array, as 32-bit floats.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_lightning.envs.arrays import Array, with_type
from rl_lightning.envs.spaces import NESTED_SPACES, choice_counts, nest, part_at, parts_of


def cut_into_parts(actions: Any, space: Space[Any]) -> Iterator[tuple[Space[Any], Any]]:
    """Each part's space and its `[rows, ...]`, from an array or a tensor."""
    start = 0
    for _, part in parts_of(space):
        shape = part.shape or ()
        yield part, actions[:, start : start + math.prod(shape)].reshape(-1, *shape)
        start += math.prod(shape)


def nest_actions(actions: Array, space: Space[Any]) -> Any:
    """All rows together, as a vector environment takes them."""
    if not isinstance(space, NESTED_SPACES):
        return with_type(actions, space.dtype)
    parts = cut_into_parts(actions, space)
    return nest(space, [with_type(rows, part.dtype) for part, rows in parts])


def split_actions(actions: np.ndarray, space: Space[Any]) -> list[Any]:
    """One action for each row, in the space's own type, sharing no memory with `actions`."""
    if isinstance(space, spaces.Discrete):
        return actions.astype(np.int64, copy=False).tolist()
    if isinstance(space, NESTED_SPACES):
        parts = [split_actions(rows, part) for part, rows in cut_into_parts(actions, space)]
        return [nest(space, row) for row in zip(*parts, strict=True)]
    copies = actions.astype(space.dtype)
    return [copies[index, ...] for index in range(len(copies))]


def join_action(action: Any, space: Space[Any], mask: np.ndarray | None) -> np.ndarray:
    """One action as a row. A `ValueError` says what does not fit the space or the mask."""
    parts, choices = [], []
    for path, part in parts_of(space):
        try:
            given = part_at(path, action)
            values = np.array(given, float).reshape(part.shape or ())
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"an action that does not fit {space}: {action!r:.200}.") from None
        if isinstance(part, spaces.Box):
            fitted = np.clip(values, part.low, part.high)
        else:
            start, counts = getattr(part, "start", 0), np.reshape(choice_counts(part), values.shape)
            fitted = np.clip(values.round(), start, start + counts - 1)
            choices += np.ravel(fitted - start).tolist()
        if not (np.isfinite(values).all() and np.allclose(values, fitted, 1e-6, 1e-6)):
            raise ValueError(f"an action outside {space}: {action!r:.200}.")
        parts.append(fitted.astype(np.float32 if isinstance(part, spaces.Box) else np.int64))
    places = np.cumsum([0, *choice_counts(space)])[:-1] + np.array(choices, int)
    if mask is not None and not mask[places].all():
        raise ValueError(f"an action that the mask forbids: {action!r:.200}.")
    if isinstance(space, NESTED_SPACES):
        return np.hstack(list(map(np.ravel, parts))).astype(np.float32)
    return parts[0]


def random_action(
    space: Space[Any], mask: np.ndarray | None, source: np.random.Generator
) -> np.ndarray:
    """One row of actions that `mask` allows. Amounts are small, if their box has room for that."""
    scores = source.random(sum(choice_counts(space))) + (0 if mask is None else mask)
    parts = []
    for _, part in parts_of(space):
        if isinstance(part, spaces.Box):
            parts.append(np.clip(source.uniform(-1, 1, part.shape), part.low, part.high))
        else:
            *groups, scores = np.split(scores, np.cumsum(choice_counts(part)))
            choices = np.reshape([group.argmax() for group in groups], part.shape or ())
            parts.append(choices + getattr(part, "start", 0))
    return np.hstack(list(map(np.ravel, parts))) if isinstance(space, NESTED_SPACES) else parts[0]
