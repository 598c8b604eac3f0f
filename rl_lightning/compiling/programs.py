"""Work as a plain function of tensors: the form that is traced, built or captured."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch import Tensor


class Uncompilable(Exception):
    """Its message completes "Running eagerly, because ..."."""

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


class Runner(NamedTuple):
    """A program in its quick form."""

    function: Callable[[list[Tensor]], Sequence[Tensor]]
    state: list[Tensor]
    """What `function` takes before the inputs."""
