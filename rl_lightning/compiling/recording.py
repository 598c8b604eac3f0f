"""The torch calls that a piece of Python makes. They are all that a program keeps of it.

So if two recordings agree, the program still does what the Python would, whatever that reads.
"""

import contextlib
import functools
import hashlib
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl_lightning.compiling.programs import Uncompilable

_NUMBERS = (int, float, np.integer, np.floating)


class _Call(NamedTuple):
    func: Any
    values: tuple[Any, ...]
    keywords: tuple[str, ...]
    places: dict[int, str]
    """Of the numbers among the values."""
    result: Any


class _Departure(BaseException):
    """No `except Exception` of the user's may catch it."""


class Recording(TorchFunctionMode):
    """On leaving, it undoes what the calls wrote into tensors from before."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.outside: list[Tensor] = []
        """The tensors that it read beside those `given`, such as weights and buffers."""
        self.calls: list[_Call] = []
        """They keep all tensors alive, so that no id is used twice."""
        self.made: list[weakref.ref[Tensor]] = []
        self.numbers: dict[str, float] = {}
        """The Python numbers in the calls, by their place."""
        self._given = {id(tensor): number for number, tensor in enumerate(given)}
        self._names: dict[int, int] = {}
        self._before: list[tuple[Tensor, Tensor]] = []
        self._lines: list[Any] = []
        self._results = 0

    @functools.cached_property
    def structure(self) -> str:
        """A digest of all but the numbers."""
        return hashlib.sha256(repr(self._lines).encode()).hexdigest()

    def is_repeated_by(self, python: Callable[[], object]) -> bool:
        """Whether it makes these very calls again. If so, `numbers` are brought up to date."""
        with contextlib.suppress(_Departure), _Rehearsal(self) as rehearsal:
            python()
            return next(rehearsal.calls, None) is None
        return False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.register_hook:
            raise Uncompilable("a hook on a gradient must see every step")
        if func.__name__ in ("__set__", "set_"):
            raise Uncompilable("it assigns to a tensor's attribute, as in `.data = `; use `copy_`")
        values = (*args, *kwargs.values()) if kwargs else args
        line = list(map(self._describe, values))
        result, places = func(*args, **(kwargs or {})), {}
        if isinstance(result, Tensor):
            for position, value in enumerate(values):
                if _is_number(value) and result.dtype in (torch.float32, torch.bool):
                    places[position] = _place(self._results, func, position)
                    self.numbers[places[position]], line[position] = float(value), "number"
            self._results += 1
        for each in result if isinstance(result, tuple | list) else (result,):
            if isinstance(each, Tensor) and id(each) not in self._names:
                self._names[id(each)] = len(self._names)
                self.made.append(weakref.ref(each))
        self._lines.append((func.__name__, line, kwargs and list(kwargs)))
        self.calls.append(_Call(func, _frozen(values), tuple(kwargs or ()), places, result))
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        with torch.no_grad():
            for tensor, values in self._before:
                tensor.copy_(values)
        self._before.clear()

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if (key := id(value)) not in self._names:
                self._names[key] = len(self._names)
                self._before.append((value, value.detach().clone()))
                self._lines.append((self._given.get(key), value.shape, value.dtype, value.stride()))
                if key not in self._given:
                    self.outside.append(value)
            return [self._names[key]]
        if isinstance(value, list | tuple):
            return tuple(map(self._describe, value))
        return value.tolist() if isinstance(value, np.ndarray) else value


class _Rehearsal(TorchFunctionMode):
    """Answers each call with its recorded result, which is much quicker than working it out."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.calls, self._numbers = iter(recording.calls), recording.numbers

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call, values = next(self.calls, None), (*args, *kwargs.values()) if kwargs else args
        if call is None or call.func != func or len(call.values) != len(values):
            raise _Departure
        if kwargs and tuple(kwargs) != call.keywords:
            raise _Departure
        if call.places or not all(map(operator.is_, values, call.values)):
            for position, value in enumerate(values):
                if position in call.places and _is_number(value):
                    self._numbers[call.places[position]] = float(value)
                elif not _is_same(value, call.values[position]):
                    raise _Departure
        return call.result


class Replay(TorchFunctionMode):
    """Runs recorded Python again, with a program's arguments in place of what it reads."""

    def __init__(
        self, stand_ins: Mapping[int, Tensor], numbers: Mapping[str, tuple[float, Tensor]]
    ) -> None:
        """Tensors go by their `id`. Each number has its recorded value, and its stand-in."""
        super().__init__()
        self.stand_ins = dict(stand_ins)
        self.numbers_left = dict(numbers)
        self._results = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        values = list(map(self._swapped, (*args, *(kwargs or {}).values())))
        call = func
        for position, value in enumerate(values):
            place = _place(self._results, func, position)
            if place in self.numbers_left and self.numbers_left[place][0] == value:
                values[position] = self.numbers_left.pop(place)[1]
                call = torch.as_tensor if func is torch.tensor else func
        named = dict(zip(kwargs or {}, values[len(args) :], strict=True))
        result = call(*values[: len(args)], **named)
        self._results += isinstance(result, Tensor)
        return result

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swapped, value))
        return self.stand_ins.get(id(value), value)


def _frozen(value: Any) -> Any:
    """A list or an array may be changed in place later."""
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _is_same(value: Any, recorded: Any) -> bool:
    if value is recorded or isinstance(value, Tensor) or isinstance(recorded, Tensor):
        return value is recorded
    if isinstance(value, list | tuple) and isinstance(recorded, tuple):
        return len(value) == len(recorded) and all(map(_is_same, value, recorded))
    if isinstance(value, np.ndarray):
        return np.array_equal(value, recorded)
    return type(value) is type(recorded) and bool(value == recorded)


def _is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS) and not (isinstance(value, bool) or math.isnan(value))


def _place(results: int, func: Any, position: int) -> str:
    return f"{results} {func.__name__} {position}"
