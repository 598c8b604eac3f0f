"""The layers of DQN after the encoder: plain or dueling, plain or noisy."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rl_lightning.policies.networks import Activation, mlp

_SIGMA_0 = 0.5


class NoisyLinear(nn.Module):
    """A linear layer with factorised Gaussian noise on its weights (Fortunato et al., 2018)."""

    def __init__(self, mean: nn.Linear, noise_start: int) -> None:
        """`mean` has torch's default weights, which are those that the paper asks for."""
        super().__init__()
        self.mean = mean
        sigma = _SIGMA_0 / mean.in_features**0.5
        self.weight_sigma = nn.Parameter(torch.full_like(mean.weight, sigma))
        self.bias_sigma = nn.Parameter(torch.full_like(mean.bias, sigma))
        self.noise_end = noise_start + mean.in_features + mean.out_features
        self._inputs = slice(noise_start, noise_start + mean.in_features)
        self._outputs = slice(self._inputs.stop, self.noise_end)

    def forward(self, features: Tensor, factors: Tensor | None) -> Tensor:
        """The noise on the weights is an outer product, so it can scale inputs and outputs instead.

        That lets each row have its own. `factors` is `[rows or 1, the network's noise]`.
        """
        if factors is None:
            return self.mean(features)
        spread = linear(features * factors[:, self._inputs], self.weight_sigma, self.bias_sigma)
        return self.mean(features) + spread * factors[:, self._outputs]


class QNetwork(nn.Module):
    """With `dueling` (Wang et al., 2016), the last hidden layer is doubled into two streams."""

    def __init__(
        self,
        sizes: Sequence[int],
        n_actions: int,
        n_quantiles: int,
        activation: Activation,
        *,
        layer_norm: bool,
        dueling: bool,
        noisy: bool,
    ) -> None:
        """`sizes` are those of the features and the hidden layers."""
        super().__init__()
        self._shape = (n_actions, n_quantiles)
        self.layers = mlp([*sizes, n_actions * n_quantiles], activation, layer_norm)
        self.value_stream = None
        if dueling:
            self.value_stream = mlp([*sizes[-2:], n_quantiles], activation, layer_norm)
        self._fork = len(self.layers) - len(self.value_stream or ())
        self.noise_size = 0
        for stack in (self.layers, self.value_stream or nn.Sequential()) if noisy else ():
            for index, layer in enumerate(stack):
                if isinstance(layer, nn.Linear):
                    stack[index] = noisy_layer = NoisyLinear(layer, self.noise_size)
                    self.noise_size = noisy_layer.noise_end

    def forward(self, features: Tensor, noise: Tensor | None = None) -> Tensor:
        """`[rows, actions, quantiles]`, from standard normal noise if the layers are noisy."""
        factors = None if noise is None else noise.sign() * noise.abs().sqrt()
        layers = list(self.layers)
        shared = _run(layers[: self._fork], features, factors)
        outputs = _run(layers[self._fork :], shared, factors).float().unflatten(1, self._shape)
        if self.value_stream is None:
            return outputs
        values = _run(list(self.value_stream), shared, factors).float()
        return values[:, None] + outputs - outputs.mean(1, keepdim=True)


def _run(layers: Sequence[nn.Module], features: Tensor, factors: Tensor | None) -> Tensor:
    for layer in layers:
        features = layer(features, factors) if isinstance(layer, NoisyLinear) else layer(features)
    return features
