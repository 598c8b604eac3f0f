"""Batches, taken apart and put together without knowing their fields."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Batch = TypeVar("Batch")
"""Tuples, named or not, and dictionaries, nested at will, with arrays inside."""


def columns(batch: Any) -> list[Any]:
    """The arrays of a batch, in a fixed order."""
    if not isinstance(batch, tuple | dict):
        return [batch]
    arrays: list[Any] = []
    for field in batch.values() if isinstance(batch, dict) else batch:
        arrays += columns(field) if isinstance(field, (tuple, dict)) else (field,)
    return arrays


def with_columns(batch: Any, arrays: Iterable[Any]) -> Any:
    """A batch like `batch` that holds `arrays`, given in the order of `columns`."""
    source = iter(arrays)
    if isinstance(batch, dict):
        return {key: with_columns(field, source) for key, field in batch.items()}
    if not isinstance(batch, tuple):
        return next(source)
    fields = [
        with_columns(f, source) if isinstance(f, (tuple, dict)) else next(source) for f in batch
    ]
    return tuple.__new__(type(batch), fields)


def map_columns(function: Callable[[Any], Any], batch: Any) -> Any:
    return with_columns(batch, map(function, columns(batch)))


def to_device(batch: Batch, device: torch.device) -> Batch:
    if device.type == "cpu":
        return batch
    on_cuda = device.type == "cuda"  # Elsewhere, the next batch could overtake the copy.
    return map_columns(lambda column: column.to(device, non_blocking=on_cuda), batch)


def split_rows(batch: Batch, size: int) -> Iterator[Batch]:
    """Consecutive pieces of a batch of tensors. The last may be shorter."""
    for piece in zip(*(column.split(size) for column in columns(batch)), strict=True):
        yield with_columns(batch, piece)


def take_rows(batch: Batch, rows: Tensor) -> Batch:
    return with_columns(batch, [column.index_select(0, rows) for column in columns(batch)])
