"""Inductor turns a program into C++ kernels, and a Python function that calls them in turn.

We take only that text. Inductor's own ways to run it cost a compiler's start for each kernel, or
else a large C++ runtime for each program.
"""

import ast
import contextlib
import gc
import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import cpp_builder, cpu_vec_isa
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from rl_lightning.compiling import one_hots, rewrites
from rl_lightning.compiling.programs import Program, Uncompilable

_SETTINGS = {
    "cpp.vec_isa_ok": True,  # Trust the processor's flags.
    "cpp.min_chunk_size": 2**14,  # A shorter loop is not worth a second thread.
    "cpp.enable_floating_point_contract_flag": "fast",
    "pattern_matcher": False,  # Its patterns are for transformers, and slow to set up.
    "graph_partition": False,
    "size_asserts": False,
    "fx_graph_cache": False,
    "compile_threads": 1,
}

# One array holds all arguments, which makes a call cheap. An exception would end the process.
_ENTRY = """
#define kernel {name}
{source}
#undef kernel
extern "C" C10_EXPORT const char* call_{name}(const int64_t* given) {{
    try {{ {name}({arguments}); }}
    catch (const std::exception& error) {{ return strdup(error.what()); }}
    return nullptr;
}}
"""


class Code(NamedTuple):
    python: str
    """Defines `call`."""
    cpp: str
    kernels: list[str]
    constants: dict[str, Tensor]


class _Lowered(BaseException):
    """Takes the text out of Inductor, before that compiles it."""


def lower(program: Program) -> Code:
    """Gradients included."""

    def stop(graph: Any) -> None:
        raise _Lowered(graph.codegen()[0].value, graph.constants)

    mode = FakeTensorMode(shape_env=(shapes := ShapeEnv()), allow_non_fake_inputs=True)
    fakes = []
    for place, tensor in enumerate(program.copies()):
        axes = [DimDynamic.STATIC] * tensor.ndim
        if program.any_rows and place >= len(program.state):
            axes[0] = DimDynamic.DUCK
        fakes.append(mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(axes)))
    with _configured(), mock.patch.object(GraphLowering, "compile_to_module", stop):
        trace = make_fx(lambda *own: tuple(program.function(*own)), rewrites.FOR_BUILDS, "symbolic")
        graph = trace(*fakes)
        if shapes.guards:
            raise Uncompilable("it depends on the number of rows, as `len` makes it do")
        one_hots.replace_products(graph)
        for name, constant in list(graph.named_buffers()):  # Or each would become an argument.
            delattr(graph, name)
            vars(graph)[name] = constant
        try:
            compile_fx(graph, fakes)
        except _Lowered as lowered:
            text, constants = lowered.args
    return _taken_apart(text, constants)


def compiler_command(source: Path) -> tuple[list[str], Path]:
    """Inductor's own, without debugging tables, and the library that it makes."""
    with _configured():
        options = cpp_builder.CppTorchOptions(cpu_vec_isa.pick_vec_isa())
        builder = cpp_builder.CppBuilder(source.stem, str(source), options, str(source.parent))
    command = shlex.split(builder.get_command_line())
    return [word for word in command if word != "-g1"], Path(builder.get_target_file_path())


@contextlib.contextmanager
def _configured() -> Iterator[None]:
    threads = {"cpp.threads": torch.get_num_threads()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch._inductor.config.patch(_SETTINGS | threads))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        # It would try out instructions for bfloat16 and int8, each by a build and a new process.
        stack.enter_context(mock.patch.object(cpu_vec_isa.VecISA, "check_build", lambda *_: False))
        if gc.isenabled():  # Millions of objects come and go within seconds.
            stack.callback(gc.enable)
            gc.disable()
        yield


def _taken_apart(text: str, constants: dict[str, Tensor]) -> Code:
    python, entries = "", {}
    for statement in ast.parse(text).body:
        match statement:
            case ast.FunctionDef(name="call"):
                python = ast.unparse(statement)
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), given)):
                types, source = map(ast.literal_eval, given)
                arguments = ", ".join(f"({kind})given[{n}]" for n, kind in enumerate(types))
                entries[name] = _ENTRY.format(name=name, source=source, arguments=arguments)
    return Code(python, "".join(entries.values()), list(entries), dict(constants))
