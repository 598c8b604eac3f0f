"""The policy of DQN: the action with the highest Q-value."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.layout import Arrays
from rl_lightning.policies.actions import forbid
from rl_lightning.policies.encoders import Tensors
from rl_lightning.policies.policy import Choice, Example, Policy, PolicySpec
from rl_lightning.policies.q_network import QNetwork

_MARGIN = 0.1
_OVERWHELMING = 1e20
_DECISIVE = 1e15  # Added to this in float32, a Q-value leaves no trace.


class QPolicy(Policy):
    """Without `distributional`, an action's return has one quantile: its Q-value."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        self.q_network = QNetwork(
            [self.encoder.size, *self.hidden_sizes],
            self.head.size,
            spec.n_quantiles,
            spec.activation,
            layer_norm=spec.layer_norm,
            dueling=spec.dueling,
            noisy=spec.noisy,
        )
        self.noise_shape = (self.head.size + self.q_network.noise_size,)

    def quantiles(self, inputs: Tensors, weight_noise: Tensor | None = None) -> Tensor:
        """`[rows, actions, quantiles]`, in scaled rewards, forbidden actions included."""
        return self.q_network(self.encoder(inputs), weight_noise)

    def forward(self, inputs: Tensors, noise: Tensor) -> Choice:
        weight_noise = None
        if self.spec.noisy:
            noise, weight_noise = noise[:, : self.head.size], noise[:, self.head.size :]
        q_values = mean_of_quantiles(self.quantiles(inputs, weight_noise))
        actions = self.head.choose(q_values, noise, self.mask_in(inputs))
        return Choice(actions, self.head.to_env(actions))

    def choose_blindly(self, inputs: Arrays, noise: np.ndarray) -> Choice | None:
        if noise[0, 0] < _DECISIVE or (own := noise[:, : self.head.size]).min() < _DECISIVE:
            return None
        if type(self).forward is not QPolicy.forward:  # A subclass may have the last word.
            return None
        mask = self.mask_in({name: torch.from_numpy(rows) for name, rows in inputs.items()})
        actions = forbid(torch.from_numpy(own.astype(np.float32)), mask).argmax(1)
        return Choice(actions, self.head.to_env(actions))

    def draw_noise(
        self, source: np.random.Generator, rows: tuple[int, ...], epsilon: np.ndarray | None = None
    ) -> np.ndarray:
        """Epsilon-greedy: noise on a row's Q-values is zero, or so large that it alone decides.

        The noise on the weights, if any, follows it.
        """
        uniform = source.random((*rows, 1 + self.head.size))
        explores = uniform[..., :1] < (self.spec.epsilon if epsilon is None else epsilon)
        noise = np.where(explores, uniform[..., 1:] * _OVERWHELMING, 0.0)
        if not self.spec.noisy:
            return noise
        return np.concatenate(
            [noise, source.standard_normal((*rows, self.q_network.noise_size))], -1
        )

    @torch.no_grad()
    def q_values(self, observation: Any) -> np.ndarray:
        return self.q_values_of(self._inputs(observation))[0].cpu().numpy()

    @torch.no_grad()
    def value(self, observation: Any, action_mask: Any = None) -> float:
        inputs = self._inputs(observation, action_mask)
        return float(self.values(inputs) * self.reward_scale.unit)

    def values(self, inputs: Tensors) -> Tensor:
        """The Q-value of each row's best allowed action, in scaled rewards."""
        return forbid(mean_of_quantiles(self.quantiles(inputs)), self.mask_in(inputs)).amax(1)

    def imitation_loss(self, shown: Example) -> Tensor:
        quantiles = self.quantiles(shown.observations)
        errors = of_actions(quantiles, shown.actions) - shown.returns[:, None]
        shortfalls = self.shortfalls(quantiles, shown.observations, shown.actions)
        return errors.square().mean() + shortfalls.mean()

    def shortfalls(self, quantiles: Tensor, inputs: Tensors, actions: Tensor) -> Tensor:
        """How far each action is from leading all others by a margin (Hester et al., 2018)."""
        q_values, own = mean_of_quantiles(quantiles) / _MARGIN, actions[:, None]
        raised = q_values + torch.ones_like(q_values).scatter(1, own, 0.0)
        return forbid(raised, self.mask_in(inputs)).amax(1) - q_values.gather(1, own)[:, 0]

    def q_values_of(self, inputs: Tensors) -> Tensor:
        """`[rows, actions]`, in the environment's own rewards."""
        return mean_of_quantiles(self.quantiles(inputs)) * self.reward_scale.unit


def mean_of_quantiles(quantiles: Tensor) -> Tensor:
    return quantiles.squeeze(-1) if quantiles.shape[-1] == 1 else quantiles.mean(-1)


def of_actions(quantiles: Tensor, actions: Tensor) -> Tensor:
    """Each row's quantiles for its own action, `[rows, quantiles]`."""
    return quantiles.gather(1, actions[:, None, None].expand(-1, 1, quantiles.shape[2])).squeeze(1)
