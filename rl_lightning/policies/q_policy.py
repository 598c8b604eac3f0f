"""The policy of DQN: the action with the highest Q-value."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.layout import MASK
from rl_lightning.policies.actions import forbid
from rl_lightning.policies.encoders import Tensors
from rl_lightning.policies.policy import Choice, Policy, PolicySpec

_OVERWHELMING = 1e20


class QPolicy(Policy):
    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        self.q_network = self._build_mlp(self.encoder.size, self.head.size)

    def q(self, inputs: Tensors) -> Tensor:
        """`[rows, actions]`, in scaled rewards, forbidden actions included."""
        return self.q_network(self.encoder(inputs)).float()

    def best_q(self, inputs: Tensors) -> Tensor:
        """The Q-value of the best allowed action, `[rows]`."""
        return forbid(self.q(inputs), inputs.get(MASK)).amax(1)

    def forward(self, inputs: Tensors, noise: Tensor) -> Choice:
        actions = self.head.choose(self.q(inputs), noise, inputs.get(MASK))
        return Choice(actions, self.head.to_env(actions))

    def draw_noise(
        self, source: np.random.Generator, rows: tuple[int, ...], epsilon: np.ndarray | None = None
    ) -> np.ndarray:
        """Epsilon-greedy: a row's noise is zero, or so large that the choice is uniform."""
        uniform = source.random((*rows, 1 + self.head.size))
        explores = uniform[..., :1] < (self.spec.epsilon if epsilon is None else epsilon)
        return np.where(explores, uniform[..., 1:] * _OVERWHELMING, 0.0)

    @torch.no_grad()
    def q_values(self, observation: Any) -> np.ndarray:
        return (self.q(self._inputs(observation))[0] * self.reward_scale.unit).cpu().numpy()

    @torch.no_grad()
    def value(self, observation: Any, action_mask: Any = None) -> float:
        return float(self.best_q(self._inputs(observation, action_mask)) * self.reward_scale.unit)
