"""On CUDA, a program's kernels are recorded once, and then launched again with a single call."""

import torch
from torch import Tensor

from rl_lightning.compiling import inductor
from rl_lightning.compiling.programs import Program, Runner

_WARM_UP_RUNS = 2  # cuDNN and cuBLAS set themselves up at first use, which cannot be recorded.


def capture(program: Program) -> Runner:
    """The graph works on the program's own state and examples. Inputs are copied into those."""
    _, program = inductor.inspect(program)
    tensors = [tensor.detach() for tensor in (*program.state, *program.inputs)]
    originals, graph, stream = program.copies(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_RUNS):
                program.function(*tensors)
            # Other threads, such as NCCL's watchdog, may go on using CUDA meanwhile.
            with torch.cuda.graph(graph, None, stream, "thread_local"):
                outputs = program.function(*tensors)
    finally:
        torch.cuda.synchronize()
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.copy_(original)

    def run(arguments: list[Tensor]) -> list[Tensor]:
        state, inputs = arguments[: len(program.state)], arguments[len(program.state) :]
        for own, given in zip(program.inputs, inputs, strict=True):
            own.copy_(given, non_blocking=True)
        for own, given in zip(tensors, state, strict=False):
            if own.data_ptr() != given.data_ptr():  # As after `weight.data = ...`.
                own.copy_(given.detach())
        graph.replay()
        return [output.clone() for output in outputs]

    return Runner(run, list(program.state))
