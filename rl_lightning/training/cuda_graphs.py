"""On CUDA, a program's kernels are recorded once, and then launched again with a single call."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rl_lightning.training import inductor
from rl_lightning.training.inductor import Program, Runner, Uncompilable

_WARM_UP_RUNS = 2  # cuDNN and cuBLAS set themselves up at first use, which cannot be recorded.


def capture_programs(programs: Mapping[str, Program]) -> dict[str, Runner | Uncompilable]:
    """For each program, its runner, or the reason that it has none."""
    results: dict[str, Runner | Uncompilable] = {}
    for name, program in programs.items():
        try:
            results[name] = _Graph(program)
        except Exception as error:  # Users' code can fail to record in any way, yet run eagerly.
            results[name] = Uncompilable.from_error(error)
    return results


class _Graph:
    """It works on the memory of the program's own inputs. Other tensors are copied there."""

    def __init__(self, program: Program) -> None:
        if program.free_rows:
            raise Uncompilable("a CUDA graph takes batches of one size only")
        inductor.fingerprint(program)  # Refuses what a recording would freeze.
        self._given = program.inputs
        self._inputs = [tensor.detach() for tensor in program.inputs]
        self._graph = torch.cuda.CUDAGraph()

        originals = [tensor.clone() for tensor in self._inputs]
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UP_RUNS):
                    program.function(*self._inputs)
                # Other threads, such as NCCL's watchdog, may go on using CUDA meanwhile.
                with torch.cuda.graph(self._graph, None, stream, "thread_local"):
                    self._outputs = program.function(*self._inputs)
        finally:
            torch.cuda.synchronize()
            for tensor, original in zip(self._inputs, originals, strict=True):
                tensor.copy_(original)

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        for own, given, tensor in zip(self._inputs, self._given, tensors, strict=True):
            if tensor is not given:
                own.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return [output.clone() for output in self._outputs]
