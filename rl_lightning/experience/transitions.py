"""Experience as rows, the form that every algorithm learns from."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)
Batch = TypeVar("Batch", bound=tuple[Any, ...])
"""A named tuple whose fields are arrays, or dictionaries of arrays, all with the same rows."""


class Transitions(NamedTuple, Generic[Array]):
    """One row for each step. From the collector, each environment's rows are together, in order."""

    observations: dict[str, Array]
    actions: Array
    rewards: Array
    """The environment's own, not scaled."""
    next_observations: dict[str, Array]
    """At an episode's end, its last observation, and never the next episode's first."""
    terminated: Array
    """Nothing that follows counts: the episode is over, or a life is lost. Not a time limit."""
    ends: Array
    """The next row does not follow on from this one, for whatever reason."""
    resets: Array
    """The episode is over, by termination or truncation."""
    envs: Array
    """Which environment took the step."""


def columns(batch: tuple[Any, ...]) -> list[Any]:
    """The arrays of a batch, in a fixed order."""
    arrays: list[Any] = []
    for field in batch:
        if isinstance(field, dict):
            arrays.extend(field.values())
        else:
            arrays.append(field)
    return arrays


def with_columns(batch: Batch, arrays: Iterable[Any]) -> Batch:
    """A batch like `batch` that holds `arrays`, given in the order of `columns`."""
    source = iter(arrays)
    fields = [
        dict(zip(field, source))  # noqa: B905
        if isinstance(field, dict)
        else next(source)
        for field in batch
    ]
    return type(batch)(*fields)


def map_columns(function: Callable[[Any], Any], batch: tuple[Any, ...]) -> Any:
    return with_columns(batch, map(function, columns(batch)))


def split_rows(batch: Batch, size: int) -> Iterator[Batch]:
    """Consecutive pieces of a batch of tensors. The last may be shorter."""
    for piece in zip(*(column.split(size) for column in columns(batch)), strict=True):
        yield with_columns(batch, piece)


def take_rows(batch: Batch, rows: Tensor) -> Batch:
    return with_columns(batch, [column.index_select(0, rows) for column in columns(batch)])
