"""The bridge from the collector's arrays to a policy's tensors, and back."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.layout import Arrays
from rl_lightning.policies.policy import Policy


class Actor:
    """Calls a policy on a fixed number of rows, through inputs that are allocated once.

    Besides being quick, torch's own memory is always aligned alike. NumPy's is not, and the last
    bit of a matrix product can depend on that.
    """

    def __init__(self, policy: Policy, rows: int) -> None:
        self.policy = policy
        self._device = policy.device
        blank = policy.layout.blank_inputs(rows)
        self._inputs = {name: torch.tensor(array) for name, array in blank.items()}
        self._noise = torch.zeros(rows, *policy.noise_shape)
        self._input_views = [(name, tensor.numpy()) for name, tensor in self._inputs.items()]
        self._noise_view = self._noise.numpy()
        self._output_views: list[np.ndarray] = []
        self.compiled: Callable[[], object] | None = None
        """If set, it stands in for `choose_into(*buffers)`."""

    def __call__(
        self, inputs: Arrays, noise: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        for name, view in self._input_views:
            view[...] = inputs[name]
        self._noise_view[...] = noise
        if self.compiled is None:
            outputs = self._choose_eagerly()
        else:
            self.compiled()
            outputs = [view.copy() for view in self._output_views]
        return outputs[0], outputs[1], outputs[2] if len(outputs) > 2 else None

    def allocate_buffers(self) -> list[Tensor]:
        """The arguments of `choose_into`, which this actor reads and writes from now on."""
        outputs = [torch.tensor(array) for array in self._choose_eagerly()]
        self._output_views = [tensor.numpy() for tensor in outputs]
        return [*self._inputs.values(), self._noise, *outputs]

    def choose_into(self, *buffers: Tensor) -> list[Tensor]:
        """The form to compile. Writing into buffers is cheaper than returning new tensors."""
        noise, *outputs = buffers[len(self._inputs) :]
        choice = self.policy(dict(zip(self._inputs, buffers, strict=False)), noise)
        for output, value in zip(outputs, choice, strict=False):
            output.copy_(value)
        return [noise]  # A program must return something.

    def _choose_eagerly(self) -> list[np.ndarray]:
        inputs, noise = self._inputs, self._noise
        if self._device.type != "cpu":
            inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
            noise = noise.to(self._device)
        with torch.inference_mode():
            return [part.cpu().numpy() for part in self.policy(inputs, noise) if part is not None]
