"""The layers that policies are made of."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from rl_lightning.errors import require_memory

Activation = Literal["relu", "tanh", "elu", "gelu", "silu", "leaky_relu"]
ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
}

_TRAINING_BYTES_PER_WEIGHT = 20  # The weight, its gradient, Adam's two moments and a copy.
_NATURE_MIN_SIDE = 36


def mlp(sizes: Sequence[int], activation: Activation, layer_norm: bool) -> nn.Sequential:
    """Linear layers from `sizes[0]` to `sizes[-1]`, with no activation after the last."""
    pairs = list(itertools.pairwise(sizes))
    require_memory(
        _TRAINING_BYTES_PER_WEIGHT * sum(inputs * outputs for inputs, outputs in pairs),
        f"A network with layers of {list(sizes)}",
        "Choose a smaller net_arch.",
    )
    layers = nn.Sequential()
    for inputs, outputs in pairs[:-1]:
        layers.append(nn.Linear(inputs, outputs))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(ACTIVATIONS[activation]())
    return layers.append(nn.Linear(*pairs[-1]))


def is_large_image(height: int, width: int) -> bool:
    return min(height, width) >= _NATURE_MIN_SIDE


class LogScale(nn.Module):
    """Grids often hold small codes in a range of 0 to 255. This spreads them out again."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels * self.levels).log1p()


def cnn(channels: int, height: int, width: int, levels: int = 1) -> nn.Sequential:
    """The Nature CNN (Mnih et al., 2015), or a finer one for images too small for it.

    `levels` is what the pixels have been divided by.
    """
    layers = nn.Sequential()
    if is_large_image(height, width):
        shapes, features = [(channels, 32, 8, 4, 0), (32, 64, 4, 2, 0), (64, 64, 3, 1, 0)], 512
    else:
        stride = 2 if max(height, width) > 12 else 1
        shapes, features = [(channels, 16, 3, stride, 1), (16, 32, 3, 2, 1)], 128
        if levels > 1:
            layers.append(LogScale(levels))
    for shape in shapes:
        layers.extend([nn.Conv2d(*shape), nn.ReLU()])
    size = layers(torch.zeros(1, channels, height, width)).numel()
    return layers.extend([nn.Flatten(), nn.Linear(size, features), nn.ReLU()])


def init_orthogonal(network: nn.Module, last_gain: float = math.sqrt(2)) -> None:
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


class Memory(nn.Module):
    """A GRU over rows that each carry the state which the policy had when it acted."""

    def __init__(self, features: int, size: int, sequence_length: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(features, size)
        self.sequence_length = sequence_length

    def forward(self, features: Tensor, stored: Tensor, continues: Tensor | None = None) -> Tensor:
        """The state after each row, `[rows, size]`.

        Without `continues`, every row starts from its stored state. With it, the rows are
        sequences, and a row that continues the one before takes that row's state, so that
        gradients flow back through time.
        """
        if continues is None:
            return self.cell(features, stored)
        columns = (
            rows.unflatten(0, (-1, self.sequence_length)).unbind(1)
            for rows in (features, stored, continues[:, None])
        )
        states: list[Tensor] = []
        for feature, start, carries_on in zip(*columns, strict=True):
            state = torch.where(carries_on, states[-1], start) if states else start
            states.append(self.cell(feature, state))
        return torch.stack(states, dim=1).flatten(0, 1)
