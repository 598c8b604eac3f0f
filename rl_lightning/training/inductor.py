"""Every use of torch's private compiler interface."""

import functools
import hashlib
import importlib
import math
import os
import pickle
import random
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._python_dispatch import TorchDispatchMode

from rl_lightning.policies.networks import tanh_by_sigmoid
from rl_lightning.training import one_hots
from rl_lightning.training.programs import Program, Runner, Uncompilable

BUILD_SETTINGS = {
    # Trust the processor's flags, and skip headers that would be precompiled for a single use.
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
    "compile_threads": 1,
    # The code around the kernels takes most of a build's time, and little of a call's.
    "aot_inductor.compile_wrapper_opt_level": "Og",
    # Sums in one thread have one order. Matrix products still use torch's threads.
    "cpp.threads": 1,
    "cpp.enable_floating_point_contract_flag": "fast",
}

SMALL_PRODUCT = 2**15
"""Up to this many multiplications, a plain loop beats a call into the matrix library."""
_NARROW = 16
"""With fewer columns than this, MKL is several times quicker at the transposed product."""
LARGE_PRODUCT = 2**25
"""From this many multiplications, oneDNN is quicker than MKL."""
_HAS_BOTH_LIBRARIES = torch._C.has_mkl and torch._C._has_mkldnn


def inspect(program: Program) -> tuple[str, Program]:
    """A digest of the operations that the program runs, and the program without unused state.

    It is many times quicker than tracing, and refuses what a trace would freeze.
    """
    tensors = program.copies()
    generators = pickle.dumps((random.getstate(), np.random.get_state()))
    with torch.random.fork_rng(devices=[]), _StayInTorch(), _Recorder(tensors) as recorder:
        outputs = program.function(*tensors)
    if pickle.dumps((random.getstate(), np.random.get_state())) != generators:
        raise Uncompilable("it draws random numbers")
    lines = [*recorder.lines, recorder.describe(outputs), str(program.any_rows)]
    # These files decide how those operations are built.
    homes = {__name__, one_hots.__name__, *(rewrite.__module__ for rewrite in _REWRITES.values())}
    sources = b"".join(Path(str(sys.modules[name].__file__)).read_bytes() for name in sorted(homes))
    digest = hashlib.sha256("\n".join(lines).encode() + sources).hexdigest()
    return digest, program.keeping(recorder.used)


def trace(program: Program) -> Runner:
    """The same operations in a straight line, without autograd or modules. It needs no compiler."""
    _, program = inspect(program)
    rewrites = None if program.exact or not _HAS_BOTH_LIBRARIES else _LARGE_PRODUCTS
    graph = make_fx(lambda tensors: list(program.function(*tensors)), rewrites)(program.copies())
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    graph.graph.eliminate_dead_code()
    graph.graph.set_codegen(torch.fx.graph.CodeGen())
    graph.recompile()
    forward, state = graph.forward, program.state

    def run(inputs: list[Tensor]) -> Sequence[Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            return forward(*state, *inputs)

    return run


def export(program: Program, path: Path) -> None:
    """Traces the program, gradients included, and saves it for `build`."""
    inputs = program.copies()
    is_free = [program.any_rows and place >= len(program.state) for place in range(len(inputs))]
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    fakes = []
    for tensor, free in zip(inputs, is_free, strict=True):
        axes = [
            DimDynamic.DUCK if free and not i else DimDynamic.STATIC for i in range(tensor.ndim)
        ]
        fakes.append(mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(axes)))
    rows = torch.export.Dim("rows", min=2)
    with warnings.catch_warnings(action="ignore"):
        graph = make_fx(lambda tensors: program.function(*tensors), _REWRITES, "symbolic")(fakes)
        one_hots.replace_products(graph)
        shapes = [{0: rows} if free else None for free in is_free]
        exported = torch.export.export(
            _Graph(graph), tuple(inputs), dynamic_shapes=(tuple(shapes),)
        )
        torch.export.save(exported, path)


def build(exported: str, package: str) -> None:
    """Loads the compiler while the caller exports, and starts once it closes our input."""
    importlib.import_module("torch._inductor.compile_fx")
    # It would try out instructions for bfloat16 and int8, each by a build and an import of torch.
    importlib.import_module("torch._inductor.cpu_vec_isa").VecISA.check_build = lambda *_: False
    sys.stdin.read()
    torch._inductor.aoti_compile_and_package(
        torch.export.load(exported), package_path=package, inductor_configs=dict(BUILD_SETTINGS)
    )
    os._exit(0)  # Tearing torch down would take another second.


def load(package: Path, state: list[Tensor]) -> Runner:
    single_threaded = True  # One caller at a time, which spares a lock on every call.
    loader: Any = torch._C._aoti.AOTIModelPackageLoader(
        str(package), "model", single_threaded, 1, -1
    )
    run = loader.run
    return lambda inputs: run(state + inputs)


def _mm(left: Tensor, right: Tensor) -> Any:
    rows, depth, columns = *left.shape, right.shape[1]
    if all(isinstance(size, int) for size in (rows, depth, columns)):
        if rows * depth * columns <= SMALL_PRODUCT:
            return (left[:, :, None] * right[None]).sum(1)
        if columns < _NARROW <= rows and right.stride(1) == 1:
            return (right.T @ left.T).T.contiguous()
    return NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    product = NotImplemented if scales else _mm(left, right)
    return product if product is NotImplemented else bias + product


def _power(base: float, exponent: Tensor) -> Any:
    """Adam's `beta ** step`. Inductor would repeat a `pow` for every weight, but not an `exp`."""
    return (exponent * math.log(base)).exp() if base > 0 else NotImplemented


def _divide(values: Tensor, divisor: Any) -> Any:
    """Multiplying is several times quicker, and Adam's loop is bound by its divisions."""
    is_scalar = isinstance(divisor, Tensor) and not divisor.ndim and divisor.is_floating_point()
    return values * divisor.reciprocal() if is_scalar and values.ndim else NotImplemented


def _reciprocal(divisor: Tensor) -> Any:
    """Inductor would work out a scalar, such as Adam's step size, again for every weight, unless a
    strided view makes it store the scalar."""
    return NotImplemented if divisor.ndim else divisor.pow(-1).as_strided((), ())


_REWRITES: Any = {
    torch.ops.aten.reciprocal.default: _reciprocal,
    torch.ops.aten.div.Tensor: _divide,
    torch.ops.aten.mm.default: _mm,
    torch.ops.aten.addmm.default: _addmm,
    torch.ops.aten.pow.Scalar: _power,
    torch.ops.aten.tanh.default: tanh_by_sigmoid,
}


def _large_addmm(bias: Tensor | None, left: Tensor, right: Tensor, **scales: float) -> Any:
    is_linear = not scales and (bias is None or bias.shape == right.shape[1:])
    if is_linear and left.dtype == torch.float32 and left.numel() * right.shape[1] >= LARGE_PRODUCT:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return NotImplemented


_LARGE_PRODUCTS: Any = {
    torch.ops.aten.mm.default: functools.partial(_large_addmm, None),
    torch.ops.aten.addmm.default: _large_addmm,
}


class _Graph(torch.nn.Module):
    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__()
        self.traced = graph

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.traced(list(tensors)))


class _StayInTorch(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__):
            raise Uncompilable("it takes a tensor's values out of torch, as `.numpy()` does")
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """Writes down each operation with its arguments. Tensors go by their order of appearance."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lines = [f"{tensor.dtype} {tensor.shape} {tensor.stride()}" for tensor in inputs]
        self.used: set[int] = set()
        self._seen = list(inputs)  # Kept alive, so that no id is used twice.
        self._numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.Tag.data_dependent_output in func.tags:
            raise Uncompilable("it reads a tensor's value in Python, as `if` or `.item()` does")
        is_gather = func is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        if torch.Tag.dynamic_output_shape in func.tags and not is_gather:
            raise Uncompilable("a shape in it depends on values, as in indexing by a mask")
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
            self.used.add(self._numbers[id(value)])
            return f"%{self._numbers[id(value)]}"
        raise Uncompilable("it uses a tensor that is neither a parameter nor a buffer")
