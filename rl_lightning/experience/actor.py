"""The bridge from the collector's arrays to a policy's tensors, and back."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning import seeding
from rl_lightning.compiling.choice import WITHOUT_A_BUILD
from rl_lightning.compiling.quick import History, Quick, Watch, Work
from rl_lightning.compiling.recording import Replay
from rl_lightning.envs.arrays import Array, Device, on
from rl_lightning.envs.layout import Arrays
from rl_lightning.experience.collector import Act
from rl_lightning.policies.policy import Choice, Policy


class Actor:
    """Calls a policy on a fixed number of rows, through inputs that are allocated once.

    Besides being quick, torch's own memory is always aligned alike. NumPy's is not, and the last
    bit of a matrix product can depend on that.
    """

    def __init__(self, policy: Policy, rows: int, home: Device = None) -> None:
        """With a `home`, inputs and choices are tensors that stay there, and nothing waits."""
        self.policy = policy
        self.rows = rows
        self._device = policy.device
        self._home = home
        self._on_cuda = self._device.type == "cuda" and home is None
        blank = policy.layout.blank_inputs(rows)
        self._inputs = {name: self._buffer(array) for name, array in blank.items()}
        self._noise = self._buffer(np.zeros((rows, *policy.noise_shape), np.float32))
        self._input_views = [(name, on(home, tensor)) for name, tensor in self._inputs.items()]
        self._noise_view = on(home, self._noise)
        self._output_views: list[Array | None] = []
        self.quick: Quick | None = None
        """Of `work`."""

    def __call__(self, inputs: Arrays, noise: Array | float) -> list[Any]:
        """The fields of the policy's `Choice`, as arrays."""
        for name, view in self._input_views:
            view[...] = inputs[name]
        self._noise_view[...] = noise if self._home is None else on(self._home, noise)
        if (quick := self.quick) is not None and quick.is_due():
            quick.refresh()
        if quick is None or (runner := quick.runner) is None:
            return self._choose_eagerly()
        runner.function(runner.state)
        if self._on_cuda:
            torch.cuda.current_stream().synchronize()
        copy: Any = np.ndarray.copy if self._home is None else Tensor.clone
        return [view if view is None else copy(view) for view in self._output_views]

    def quicken(self, watch: Watch) -> None:
        """Without a build, and with the same results to the last bit."""
        if method := WITHOUT_A_BUILD.get(self._device.type):
            self.quick = Quick("", method, watch, History())
            self.quick.assign(self.work())

    def work(self) -> Work:
        """The form to compile. Writing into buffers is cheaper than returning new tensors."""
        with seeding.globals_restored():
            example = self._choose_eagerly()
        outputs = [part if part is None else self._buffer(part) for part in example]
        self._output_views = [part if part is None else on(self._home, part) for part in outputs]
        buffers = [*self._inputs.values(), self._noise, *(o for o in outputs if o is not None)]

        def run(state: Sequence[Tensor], _: Sequence[Tensor], replay: Replay) -> list[Tensor]:
            with replay:
                self._choose_into(state)
            return []

        return Work(lambda: self._choose_into(buffers), run, self.policy.modules, buffers)

    @torch.no_grad()
    def _choose_into(self, buffers: Sequence[Tensor]) -> None:
        noise, *outputs = buffers[len(self._inputs) :]
        choice = self._choose(dict(zip(self._inputs, buffers, strict=False)), noise)
        parts = [part for part in choice if part is not None]
        for output, part in zip(outputs, parts, strict=True):
            output.copy_(part, non_blocking=self._on_cuda)

    def _choose_eagerly(self) -> list[Any]:
        with torch.inference_mode() if self._home is None else torch.no_grad():
            choice = self._choose(self._inputs, self._noise)
        return [part if part is None else on(self._home, part) for part in choice]

    def _choose(self, inputs: dict[str, Tensor], noise: Tensor) -> Choice:
        if self._device.type != "cpu":
            move = functools.partial(Tensor.to, device=self._device, non_blocking=self._on_cuda)
            inputs, noise = {name: move(tensor) for name, tensor in inputs.items()}, move(noise)
        return self.policy(inputs, noise)

    def _buffer(self, array: Array) -> Tensor:
        """Pinned memory lets a CUDA graph hold the copies to the device and back."""
        tensor = torch.tensor(on(None, array), device=self._home)
        return tensor.pin_memory() if self._on_cuda else tensor


def evaluating(actor: Actor, source: np.random.Generator | None) -> Act:
    """Acts greedily, or samples from the policy if there is a `source` of noise."""
    if source is None:
        return lambda inputs: actor(inputs, 0.0)
    return lambda inputs: actor(inputs, actor.policy.draw_noise(source, (actor.rows,)))
