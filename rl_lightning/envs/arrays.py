"""The few operations that NumPy arrays and torch tensors spell differently.

Torch is looked up only once a tensor has turned up, since workers do without it.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array; or a tensor, where an environment's own stay on their device."""
Device: TypeAlias = Any
"""A tensor's device, or `None` for NumPy."""


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def device_of(array: Array) -> Device:
    return None if isinstance(array, np.ndarray) or not is_tensor(array) else array.device


def library(array: Array) -> Any:
    """For functions that both spell alike, such as `where` and `concatenate`."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def on(device: Device, array: Array) -> Array:
    """It may share memory with `array`. Only the way to NumPy waits for a device."""
    if device is None:
        if isinstance(array, np.ndarray) or not is_tensor(array):
            return array
        is_brief = array.dtype is library(array).bfloat16  # NumPy has no such type.
        return (array.float() if is_brief else array).numpy(force=True)
    tensor = sys.modules["torch"].as_tensor(array)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def empty(device: Device, rows: int, example: np.ndarray) -> Array:
    """With rows like those of `example`."""
    shape = (rows, *example.shape[1:])
    return (
        np.empty(shape, example.dtype) if device is None else on(device, example).new_empty(shape)
    )


def with_type(array: Array, dtype: Any) -> Array:
    """Always a copy. `dtype` is NumPy's."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype)
    return array.detach().to(getattr(library(array), np.dtype(dtype).name), copy=True)


def take(array: Array, rows: np.ndarray) -> Array:
    return array.take(rows, 0) if isinstance(array, np.ndarray) else array[on(array.device, rows)]


def concatenate(parts: Sequence[Array]) -> Array:
    """On the device of the last part. A single part is not copied."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray) and isinstance(parts[-1], np.ndarray):
        return np.concatenate(parts)
    device = device_of(parts[-1])
    return library(parts[-1]).concatenate([on(device, part) for part in parts])


def merge_rows(chosen: Array, first: dict[str, Array], other: dict[str, Array]) -> dict[str, Array]:
    """For each name, the rows of `first` that `chosen` marks, and elsewhere those of `other`."""
    where = library(chosen).where
    return {
        name: rows
        if rows is first[name]
        else where(chosen.reshape(-1, *[1] * (rows.ndim - 1)), first[name], rows)
        for name, rows in other.items()
    }


def sorted_columns(array: Array) -> Array:
    return np.sort(array, 0) if isinstance(array, np.ndarray) else array.sort(0).values


def to_numpy(value: Any) -> Any:
    """Every tensor in it, however nested."""
    return map_nested(lambda each: on(None, each), value)


def map_nested(function: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: map_nested(function, each) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map_nested(function, each) for each in value)
    return function(value)
