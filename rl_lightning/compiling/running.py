"""Runs a build. As in a CUDA graph, its calls are noted once, and then made again as they stand.

So each buffer and view is made only once, and a call costs little more than its arithmetic.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl_lightning.compiling.programs import Program, Runner

Call = Callable[[], object]
"""A kernel that fails returns its message, as bytes."""

_GUARDS: Any = torch._C._dynamo.guards
_NAMES = {
    "torch": torch,
    "extern_kernels": torch,
    "aten": torch.ops.aten,
    "device": torch.device,
    "math": math,
    "inf": math.inf,
    "nan": math.nan,
    "empty_strided_cpu": _GUARDS._empty_strided_cpu,
    "reinterpret_tensor": _GUARDS._reinterpret_tensor,
    "assert_size_stride": lambda *_: None,
    "assert_alignment": lambda *_: None,
}
"""What Inductor's Python refers to. Importing them from Inductor would take a second."""


def load(library: Path, parts: dict[str, Any], program: Program) -> Runner:
    """`parts` are those of a `lowering.Code`."""
    build = _Build(ctypes.CDLL(str(library)), parts)
    with torch.no_grad():
        build(program.copies())  # What cannot run must fail now, while there is a way back.
    return Runner(build if program.any_rows else _Repeater(build, program), program.state)


class _Build:
    def __init__(self, library: ctypes.CDLL, parts: dict[str, Any]) -> None:
        self.notes: list[Call] = []
        self._names = _NAMES | parts["constants"]
        for name in parts["kernels"]:
            kernel = library[f"call_{name}"]
            kernel.restype = ctypes.c_char_p
            self._names[name] = functools.partial(self._launch, kernel)
        exec(parts["python"], self._names)

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        self.notes = []
        return self._names["call"]([tensor.detach() for tensor in tensors])

    def _launch(self, kernel: Any, *arguments: Tensor | int) -> None:
        numbers = [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
        array = (ctypes.c_int64 * len(numbers))(*numbers)
        array.owners = arguments  # type: ignore[attr-defined]
        self.notes.append(functools.partial(kernel, array))
        _make(self.notes[-1:])


class _Repeater:
    """Inputs are copied to where the noted calls expect them. State that moves means new notes."""

    def __init__(self, build: _Build, program: Program) -> None:
        self._build, self._size = build, len(program.state)
        self._inputs = program.copies()[self._size :]
        self._addresses: list[int] | None = None
        self._outputs: Sequence[Tensor] = ()

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        state = tensors[: self._size]
        with torch._C._AutoDispatchBelowAutograd():
            if self._inputs:
                torch._foreach_copy_(self._inputs, tensors[self._size :])
            if (addresses := list(map(Tensor.data_ptr, state))) == self._addresses:
                _make(self._build.notes)
            else:
                with _Noting(self._build):
                    self._outputs = self._build([*state, *self._inputs])
                self._addresses = addresses
            return list(map(Tensor.clone, self._outputs))


class _Noting(TorchFunctionMode):
    """Of the calls into torch, such as matrix products."""

    def __init__(self, build: _Build) -> None:
        super().__init__()
        self._build = build

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = functools.partial(func, *args, **(kwargs or {}))
        result = call()
        if result is None or any(result is each for each in (*args, *call.keywords.values())):
            self._build.notes.append(call)
        elif func is not Tensor.detach and (made := _tensors_in(result)):
            self._build.notes.append(lambda: torch._foreach_copy_(made, _tensors_in(call())))
        return result


def _make(calls: list[Call]) -> None:
    for call in calls:
        if type(message := call()) is bytes:
            raise RuntimeError(message.decode())


def _tensors_in(result: Any) -> Any:
    parts = result if isinstance(result, tuple | list) else [result]
    return [each for each in parts if isinstance(each, Tensor)]
