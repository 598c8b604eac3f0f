"""The layers that policies are made of."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from rl_lightning.compiling.rewrites import tanh_by_sigmoid
from rl_lightning.errors import OptionError
from rl_lightning.memory import require_memory

Activation = Literal["relu", "tanh", "elu", "gelu", "silu", "leaky_relu"]

_MANY_VALUES = 2**14


class Tanh(nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        count = input.numel()  # A symbol, in an export for any number of rows.
        is_many = isinstance(count, int) and count >= _MANY_VALUES
        if is_many and input.is_cpu and input.dtype == torch.float32:
            return tanh_by_sigmoid(input)
        return input.tanh()


ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
}

_TRAINING_BYTES_PER_WEIGHT = 20  # The weight, its gradient, Adam's two moments and a copy.
TRAINING_BYTES_PER_UNIT = 32  # For each row: two networks' outputs, their norms and gradients.
_USUAL_ROWS = 256
_NATURE_MIN_SIDE = 36


def mlp(
    sizes: Sequence[int], activation: Activation, layer_norm: bool, batch_norm: bool = False
) -> nn.Sequential:
    """Linear layers from `sizes[0]` to `sizes[-1]`, with no activation after the last."""
    pairs = list(itertools.pairwise(sizes))
    require_memory(
        _TRAINING_BYTES_PER_WEIGHT * sum(inputs * outputs for inputs, outputs in pairs)
        + TRAINING_BYTES_PER_UNIT * _USUAL_ROWS * sum(sizes[1:-1]),
        f"A network with layers of {list(sizes)}",
        "Choose a smaller net_arch.",
    )
    layers = nn.Sequential()
    for inputs, outputs in pairs[:-1]:
        layers.append(nn.Linear(inputs, outputs, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm1d(outputs, momentum=0.05))
        elif layer_norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(ACTIVATIONS[activation]())
    return layers.append(nn.Linear(*pairs[-1]))


@torch.no_grad()
def normalize_weights(network: nn.Module) -> None:
    """Brings each unit's weights to length 1, wherever a normalising layer follows.

    There, longer weights compute much the same, and only make each later step count for less.
    """
    for layer, following in itertools.pairwise(network.modules()):
        if isinstance(layer, nn.Linear) and isinstance(following, nn.LayerNorm | nn.BatchNorm1d):
            layer.weight.copy_(nn.functional.normalize(layer.weight))


def is_large_image(height: int, width: int) -> bool:
    return min(height, width) >= _NATURE_MIN_SIDE


class LogScale(nn.Module):
    """Grids often hold small codes in a range of 0 to 255. This spreads them out again."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels * self.levels).log1p()


def cnn(
    shape: Sequence[int], levels: int = 1, conv_arch: Sequence[Sequence[int]] | None = None
) -> nn.Sequential:
    """The Nature CNN (Mnih et al., 2015), a finer one for images too small for it, or `conv_arch`.

    `shape` is `[channels, height, width]`, and `levels` is what the pixels have been divided by.
    """
    channels, *sides = shape
    layers, padding, features = nn.Sequential(), 0, None
    if conv_arch is None and is_large_image(*sides):
        conv_arch, features = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512
    elif conv_arch is None:
        conv_arch, padding, features = [(16, 3, 2 if max(sides) > 12 else 1), (32, 3, 2)], 1, 128
    if levels > 1 and not is_large_image(*sides):
        layers.append(LogScale(levels))

    for filters, kernel, stride in conv_arch:
        if min(sides) + 2 * padding < kernel:
            raise OptionError(
                f"conv_arch has a kernel of {kernel} where the image is down to "
                f"{sides[0]}x{sides[1]}. Use smaller kernels or strides."
            )
        size = _TRAINING_BYTES_PER_WEIGHT * channels * filters * kernel**2
        require_memory(size, f"A convolution of {filters:,} filters", "Choose a smaller conv_arch.")
        layers.extend(
            [nn.Conv2d(channels, filters, kernel, stride, padding), nn.ReLU(inplace=True)]
        )
        channels, sides = filters, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
    layers.append(nn.Flatten())
    if features is not None:
        layers.extend([nn.Linear(channels * math.prod(sides), features), nn.ReLU(inplace=True)])
    return layers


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
