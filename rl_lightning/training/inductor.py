"""Every use of torch's private compiler interface.

Run as a script, it builds one exported program. It imports only torch, so that this starts quickly.
"""

import hashlib
import importlib
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._python_dispatch import TorchDispatchMode

BUILD_SETTINGS = {
    # Trust the processor's flags, and skip headers that would be precompiled for a single use.
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
    "compile_threads": 1,
    # Sums in one thread have one order. Matrix products still use torch's threads.
    "cpp.threads": 1,
}

SMALL_PRODUCT = 2**15
"""Up to this many multiplications, a plain loop beats a call into the matrix library."""

Runner = Callable[[list[Tensor]], list[Tensor]]


class Uncompilable(Exception):
    """Its message completes "Not compiling, because ..."."""

    @classmethod
    def from_error(cls, error: Exception) -> "Uncompilable":
        if isinstance(error, cls):
            return error
        first_line = str(error).strip().partition("\n")[0][:200]
        return cls(f"it cannot be traced ({type(error).__name__}: {first_line})")


class Program(NamedTuple):
    """A function of tensors, which may write to them, with example inputs."""

    function: Callable[..., Sequence[Tensor]]
    inputs: list[Tensor]
    free_rows: int = 0
    """How many of the last inputs share a first axis of any length from 2."""


def fingerprint(program: Program) -> str:
    """A digest of the operations that the program runs, many times quicker than tracing them."""
    inputs = [tensor.detach().clone() for tensor in program.inputs]
    with torch.random.fork_rng(devices=[]), _Recorder(inputs) as recorder:
        outputs = program.function(*inputs)
    lines = [*recorder.lines, recorder.describe(outputs), str(program.free_rows)]
    # This file decides how those operations are built.
    return hashlib.sha256("\n".join(lines).encode() + Path(__file__).read_bytes()).hexdigest()


def export(program: Program, path: Path) -> None:
    """Traces the program, gradients included, and saves it for `build`."""
    inputs = [tensor.detach().clone() for tensor in program.inputs]
    is_free = [index >= len(inputs) - program.free_rows for index in range(len(inputs))]
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    fakes = []
    for tensor, free in zip(inputs, is_free, strict=True):
        axes = [
            DimDynamic.DUCK if free and not i else DimDynamic.STATIC for i in range(tensor.ndim)
        ]
        fakes.append(mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(axes)))
    rows = torch.export.Dim("rows", min=2)
    with warnings.catch_warnings(action="ignore"):
        trace = make_fx(lambda tensors: program.function(*tensors), _REWRITES, "symbolic")
        graph = trace(fakes)
        shapes = [{0: rows} if free else None for free in is_free]
        exported = torch.export.export(
            _Graph(graph), tuple(inputs), dynamic_shapes=(tuple(shapes),)
        )
        torch.export.save(exported, path)


def build(exported: str, package: str) -> None:
    """Loads the compiler while the caller exports, and starts once it closes our input."""
    importlib.import_module("torch._inductor.compile_fx")
    sys.stdin.read()
    torch._inductor.aoti_compile_and_package(
        torch.export.load(exported), package_path=package, inductor_configs=dict(BUILD_SETTINGS)
    )


def load(package: Path) -> Runner:
    single_threaded = True  # One caller at a time, which spares a lock on every call.
    loader: Any = torch._C._aoti.AOTIModelPackageLoader(
        str(package), "model", single_threaded, 1, -1
    )
    return loader.run


def _small_mm(left: Tensor, right: Tensor) -> Any:
    sizes = (*left.shape, right.shape[1])
    if not all(isinstance(size, int) for size in sizes) or math.prod(sizes) > SMALL_PRODUCT:
        return NotImplemented
    return (left[:, :, None] * right[None]).sum(1)


def _small_addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    product = NotImplemented if scales else _small_mm(left, right)
    return product if product is NotImplemented else bias + product


_REWRITES: Any = {
    torch.ops.aten.mm.default: _small_mm,
    torch.ops.aten.addmm.default: _small_addmm,
    # Within 2e-7, and several times quicker.
    torch.ops.aten.tanh.default: lambda values: 2 * torch.sigmoid(2 * values) - 1,
}


class _Graph(torch.nn.Module):
    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__()
        self.traced = graph

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.traced(list(tensors)))


class _Recorder(TorchDispatchMode):
    """Writes down each operation with its arguments. Tensors go by their order of appearance."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lines = [f"{tensor.dtype} {tensor.shape} {tensor.stride()}" for tensor in inputs]
        self._seen = list(inputs)  # Kept alive, so that no id is used twice.
        self._numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.Tag.data_dependent_output in func.tags:
            raise Uncompilable("it reads a tensor's value in Python, as `if` or `.item()` does")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Uncompilable("it draws random numbers, as dropout does")
        if func is torch.ops.aten.lift_fresh.default:  # A constant, from `torch.tensor`.
            self.lines.append(f"{args[0].dtype} {args[0].tolist()}")
        else:
            self.lines.append(f"{func} {self.describe([args, list((kwargs or {}).items())])}")
        result = func(*args, **(kwargs or {}))
        for output in result if isinstance(result, list | tuple) else [result]:
            self._numbers[id(output)] = len(self._seen)
            self._seen.append(output)
        return result

    def describe(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{','.join(map(self.describe, value))}]"
        if not isinstance(value, Tensor):
            return repr(value)
        if id(value) in self._numbers:
            return f"%{self._numbers[id(value)]}"
        raise Uncompilable("it uses a tensor that is neither a parameter nor a buffer")


if __name__ == "__main__":
    build(*sys.argv[1:])
    os._exit(0)  # Tearing torch down would take another second.
