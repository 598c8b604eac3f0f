"""Looks at the operations that a program runs, and traces them."""

import hashlib
import pickle
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from rl_lightning.compiling import rewrites
from rl_lightning.compiling.programs import Program, Runner, Uncompilable

_BUILDERS = ("lowering.py", "one_hots.py", "rewrites.py")
"""These files decide how operations are built."""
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
    sources = b"".join(Path(__file__).with_name(name).read_bytes() for name in _BUILDERS)
    digest = hashlib.sha256("\n".join(lines).encode() + sources).hexdigest()
    return digest, program.keeping(recorder.used)


def trace(program: Program) -> Runner:
    """The same operations in a straight line, without autograd or modules. It needs no compiler."""
    _, program = inspect(program)
    table = None if program.exact or not _HAS_BOTH_LIBRARIES else rewrites.FOR_LARGE_PRODUCTS
    graph = make_fx(lambda tensors: list(program.function(*tensors)), table)(program.copies())
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    graph.graph.eliminate_dead_code()
    graph.graph.set_codegen(torch.fx.graph.CodeGen())
    graph.recompile()
    forward, without_autograd = graph.forward, torch._C._AutoDispatchBelowAutograd

    def run(tensors: list[Tensor]) -> Sequence[Tensor]:
        with without_autograd():
            return forward(*tensors)

    return Runner(run, program.state)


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
        raise Uncompilable("it makes a tensor outside torch, as `from_numpy` does")
