"""Batches, taken apart and put together without knowing their fields."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor

Batch = TypeVar("Batch", bound=tuple[Any, ...])
"""A named tuple whose fields are arrays, or dictionaries of arrays, all with the same rows."""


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
