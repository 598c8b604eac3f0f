"""The bridge from the collector's arrays to a policy's tensors, and back."""

from collections.abc import Callable, Sequence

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
        blank = policy.layout.blank_inputs(rows)
        self.inputs = [torch.tensor(array) for array in blank.values()]
        self.inputs.append(torch.zeros(rows, *policy.head.noise_shape))
        self.compiled: Callable[[], Sequence[Tensor]] | None = None
        """If set, it stands in for `choose(*self.inputs)`."""
        *views, self._noise = (tensor.numpy() for tensor in self.inputs)
        self._views = dict(zip(blank, views, strict=True))
        self._device = policy.device

    def choose(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        choice = self.policy(dict(zip(self._views, tensors)), tensors[-1])  # noqa: B905
        return choice[:2] if choice.memory is None else choice  # type: ignore[return-value]

    def __call__(
        self, inputs: Arrays, noise: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        for name, view in self._views.items():
            view[...] = inputs[name]
        self._noise[...] = noise
        outputs = self.compiled() if self.compiled else self._choose_eagerly()
        memory = outputs[2].numpy() if len(outputs) > 2 else None
        return outputs[0].numpy(), outputs[1].numpy(), memory

    def _choose_eagerly(self) -> Sequence[Tensor]:
        with torch.inference_mode():
            if self._device.type == "cpu":
                return self.choose(*self.inputs)
            outputs = self.choose(*(tensor.to(self._device) for tensor in self.inputs))
            return [output.cpu() for output in outputs]
