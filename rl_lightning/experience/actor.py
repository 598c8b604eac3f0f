"""The bridge from the collector's arrays to a policy's tensors, and back."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.layout import Arrays
from rl_lightning.experience.collector import Act
from rl_lightning.policies.policy import Choice, Policy


class Actor:
    """Calls a policy on a fixed number of rows, through inputs that are allocated once.

    Besides being quick, torch's own memory is always aligned alike. NumPy's is not, and the last
    bit of a matrix product can depend on that.
    """

    def __init__(self, policy: Policy, rows: int) -> None:
        self.policy = policy
        self.rows = rows
        self._device = policy.device
        self._on_cuda = self._device.type == "cuda"
        blank = policy.layout.blank_inputs(rows)
        self._inputs = {name: self._buffer(array) for name, array in blank.items()}
        self._noise = self._buffer(np.zeros((rows, *policy.noise_shape), np.float32))
        self._input_views = [(name, tensor.numpy()) for name, tensor in self._inputs.items()]
        self._noise_view = self._noise.numpy()
        self._output_views: list[np.ndarray | None] = []
        self.runner: Callable[[list[Tensor]], object] | None = None
        """If set, it stands in for `choose_into(*buffers)`."""
        self.before_acting: Callable[[], None] | None = None
        """It may take the runner away."""

    def __call__(self, inputs: Arrays, noise: np.ndarray | float) -> list[Any]:
        """The fields of the policy's `Choice`, as arrays."""
        for name, view in self._input_views:
            view[...] = inputs[name]
        self._noise_view[...] = noise
        if self.before_acting is not None:
            self.before_acting()
        if self.runner is None:
            return self._choose_eagerly()
        self.runner([])
        if self._on_cuda:
            torch.cuda.current_stream().synchronize()
        return [view if view is None else view.copy() for view in self._output_views]

    def allocate_buffers(self) -> list[Tensor]:
        """The arguments of `choose_into`, which this actor reads and writes from now on."""
        outputs = [part if part is None else self._buffer(part) for part in self._choose_eagerly()]
        self._output_views = [part if part is None else part.numpy() for part in outputs]
        return [
            *self._inputs.values(),
            self._noise,
            *(part for part in outputs if part is not None),
        ]

    def choose_into(self, *buffers: Tensor) -> list[Tensor]:
        """The form to compile. Writing into buffers is cheaper than returning new tensors."""
        noise, *outputs = buffers[len(self._inputs) :]
        choice = self._choose(dict(zip(self._inputs, buffers, strict=False)), noise)
        parts = [part for part in choice if part is not None]
        for output, part in zip(outputs, parts, strict=True):
            output.copy_(part, non_blocking=self._on_cuda)
        return [noise]  # A program must return something.

    def _choose_eagerly(self) -> list[Any]:
        with torch.inference_mode():
            choice = self._choose(self._inputs, self._noise)
        return [part if part is None else part.cpu().numpy() for part in choice]

    def _choose(self, inputs: dict[str, Tensor], noise: Tensor) -> Choice:
        if self._device.type != "cpu":
            move = functools.partial(Tensor.to, device=self._device, non_blocking=self._on_cuda)
            inputs, noise = {name: move(tensor) for name, tensor in inputs.items()}, move(noise)
        return self.policy(inputs, noise)

    def _buffer(self, array: np.ndarray) -> Tensor:
        """Pinned memory lets a CUDA graph hold the copies to the device and back."""
        return torch.tensor(array).pin_memory() if self._on_cuda else torch.tensor(array)


def evaluating(actor: Actor, source: np.random.Generator | None) -> Act:
    """Acts greedily, or samples from the policy if there is a `source` of noise."""
    if source is None:
        return lambda inputs: actor(inputs, 0.0)
    return lambda inputs: actor(inputs, actor.policy.draw_noise(source, (actor.rows,)))
