"""What a Python object holds: the objects within its reach, and a digest of their values."""

import collections
import dis
import gc
import hashlib
import logging
import os
import secrets
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from rl_lightning.redaction import is_secret

IDENTITY = ".identity"
"""The file in which a run keeps digests of the Python objects among its options."""

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, range, os.PathLike)
_SHARED = (type, ModuleType, logging.Logger)
"""No object owns these, and through them it would reach the whole program."""
_INCIDENTAL = ("_np_random", "_np_random_seed", "_cached_spec", "_abc_impl")
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_PROCESS = secrets.token_hex(8)


def reachable(root: Any, *, through_functions: bool = False) -> Iterator[Any]:
    """A deep copy stops at a function. Calling one also reaches its closure and its globals."""
    seen, pending = {}, [root]
    while pending:
        item = pending.pop()
        if id(item) not in seen and not isinstance(item, (*_SCALARS, *_SHARED)):
            seen[id(item)] = item
            yield item
            if not isinstance(item, FunctionType):
                pending += gc.get_referents(item)
            elif through_functions and not item.__code__.co_filename.startswith(_LIBRARIES):
                pending += surroundings(item)


def fingerprint(value: Any) -> str:
    """The same in every program for equal values and equal code, and different otherwise.

    What cannot be looked into, such as a connection, equals only itself.
    """
    return _Digest(1_000_000, plain=False).of(value) or secrets.token_hex(8)


def plain_attributes(instance: Any) -> dict[str, str]:
    """A digest of each attribute that is a number, a text, or a small collection of those."""
    digests = {
        name: _Digest(1_000, plain=True).of(value) for name, value in _telling(vars(instance))
    }
    return {name: digest for name, digest in digests.items() if digest}


class _Digest:
    def __init__(self, budget: int, *, plain: bool) -> None:
        """`budget` counts values, and kilobytes of arrays."""
        self._budget = budget
        self._plain = plain
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}

    def of(self, value: Any) -> str | None:
        try:
            self._add(value)
        except (OverflowError, RecursionError):
            return None
        return self._hash.hexdigest()[:16]

    def _add(self, *values: Any) -> None:
        for value in values:
            self._budget -= 1 + (value.nbytes // 1000 if isinstance(value, np.ndarray) else 0)
            if self._budget < 0:
                raise OverflowError
            if isinstance(value, _SCALARS):
                self._hash.update(value if isinstance(value, bytes) else ascii(value).encode())
            elif isinstance(value, np.ndarray):
                data = value.tolist() if value.dtype.hasobject else value.tobytes()
                self._add(str(value.dtype), str(value.shape), data)
            elif isinstance(value, dict):
                self._add(len(value), *(part for item in _telling(value) for part in item))
            elif isinstance(value, set | frozenset):
                self._add(len(value), *sorted(value, key=repr))
            elif isinstance(value, list | tuple | collections.deque):
                self._add(len(value), *value)
            elif self._plain:
                raise OverflowError
            elif id(value) in self._seen:
                self._add(self._seen[id(value)][0])
            else:
                self._seen[id(value)] = len(self._seen), value
                self._add(*_parts(value))


def _parts(value: Any) -> list[Any]:
    if isinstance(value, ModuleType | logging.Logger):
        return [getattr(value, "name" if isinstance(value, logging.Logger) else "__name__")]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property | staticmethod | classmethod):
        return gc.get_referents(value)
    home, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    if home != "__main__" and getattr(sys.modules.get(home), str(name), None) is value:
        return [home, name]
    if isinstance(value, FunctionType):
        return [value.__code__, *surroundings(value)]
    if isinstance(value, type):
        own = {key: item for key, item in vars(value).items() if callable(item) or key[:2] != "__"}
        return [name, value.__bases__, own]
    if isinstance(value, np.ufunc):
        return [value.__name__]
    if hasattr(type(value), "numpy"):  # A tensor pickles with its address.
        return [value.detach().cpu().double().numpy()]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return [_PROCESS, id(value)]
    if isinstance(reduced, str):
        return [reduced]
    is_rebuilt = hasattr(value, "_ezpickle_args")  # Its pickle leaves out all later changes.
    items = [list(each or ()) for each in reduced[3:5]]
    return [type(value), vars(value) if is_rebuilt else reduced[1:3], items]


def _telling(entries: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """A weak password could be guessed from its digest."""
    return [
        (key, value)
        for key, value in entries.items()
        if not (isinstance(key, str) and key in _INCIDENTAL)
        and not (isinstance(value, str | int) and is_secret(key, value))
    ]


def surroundings(function: FunctionType) -> list[Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    named = {name: held[0] for name, cell in cells if (held := gc.get_referents(cell))}
    for name in _globals_read(function.__code__):
        if name in function.__globals__:
            named[name] = function.__globals__[name]
    return [named, function.__defaults__, function.__kwdefaults__]


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)
