"""Work on a module, as a plain function of tensors: the form that is traced, built or captured."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Runner = Callable[[list[Tensor]], Sequence[Tensor]]
"""Runs a program on new `inputs`."""


class Uncompilable(Exception):
    """Its message completes "Not compiling, because ..."."""

    @classmethod
    def from_error(cls, error: Exception) -> "Uncompilable":
        if isinstance(error, cls):
            return error
        first_line = str(error).strip().partition("\n")[0][:200]
        return cls(f"it cannot be traced ({type(error).__name__}: {first_line})")


class Program(NamedTuple):
    function: Callable[..., Sequence[Tensor]]
    """Takes the state and then the inputs, and may write to them."""
    state: list[Tensor]
    """The same tensors in every call."""
    inputs: list[Tensor]
    """Examples of those that differ from call to call."""
    any_rows: bool = False
    """The inputs share a first axis of any length from 2."""
    exact: bool = True
    """A trace must give eager's results to the last bit."""

    def copies(self) -> list[Tensor]:
        """Arguments for a trial run, which must leave the state as it is."""
        return [tensor.detach().clone() for tensor in (*self.state, *self.inputs)]

    def keeping(self, used: Collection[int]) -> "Program":
        """With only these places of its state, since every argument slows every call."""
        kept = [place for place in range(len(self.state)) if place in used]

        def function(*tensors: Tensor) -> Sequence[Tensor]:
            state = dict(enumerate(self.state)) | dict(zip(kept, tensors, strict=False))
            return self.function(*state.values(), *tensors[len(kept) :])

        return self._replace(function=function, state=[self.state[place] for place in kept])


def call_with_state(
    module: nn.Module, state: Mapping[str, Tensor], function: Callable[[], Any]
) -> Any:
    """Runs `function` while `state` stands in for the module's parameters and buffers."""
    renamed = {f"module.{name}": tensor for name, tensor in state.items()}

    def checked() -> Any:
        result = function()
        for name, tensor in named_state(module).items():
            if tensor is not state.get(name):
                raise Uncompilable(f"it assigns to `{name}`, instead of changing it in place")
        return result

    return torch.func.functional_call(_Caller(module), renamed, (checked,))


def named_state(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def program_over(
    module: nn.Module, function: Callable[..., Sequence[Tensor]], buffers: Sequence[Tensor]
) -> Program:
    """`function(*buffers)`, which reads the module's weights, as a program with no inputs."""
    state = named_state(module)

    def run(*tensors: Tensor) -> Any:
        own = dict(zip(state, tensors, strict=False))
        return call_with_state(module, own, lambda: function(*tensors[len(state) :]))

    return Program(run, [*state.values(), *buffers], [])


class _Caller(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()
