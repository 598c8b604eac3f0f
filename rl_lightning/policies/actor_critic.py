"""The policy of PPO and REINFORCE: a distribution over actions, and perhaps a value function."""

from typing import Any

import torch
from torch import Tensor

from rl_lightning.envs.layout import MEMORY
from rl_lightning.policies.actions import Distribution
from rl_lightning.policies.encoders import Tensors
from rl_lightning.policies.networks import Memory, init_orthogonal, mlp
from rl_lightning.policies.policy import Choice, Example, Policy, PolicySpec

_ROWS_AT_ONCE = 1024  # Bounds the memory that a CNN's activations take.


class ActorCritic(Policy):
    """Actor and critic are separate networks over a shared encoder and memory."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        self.scored_shape: tuple[int, ...] = ()
        """The rows of a run with so many environments that its choices come with `scores`."""
        self.memory = None
        if spec.memory_size:
            self.memory = Memory(self.encoder.size, spec.memory_size, spec.sequence_length)
        sizes = [self.encoder.size + spec.memory_size, *self.hidden_sizes]
        self.actor = mlp([*sizes, self.head.size], spec.activation, spec.layer_norm)
        self.critic = mlp([*sizes, 1], spec.activation, spec.layer_norm) if spec.critic else None

        init_orthogonal(self.encoder.networks)
        init_orthogonal(self.actor, last_gain=0.01)  # Start out near the uniform policy.
        if self.critic is not None:
            # Random values would pass for rewards, and steer the policy before it has seen any.
            init_orthogonal(self.critic, last_gain=0.01)

    def forward(self, inputs: Tensors, noise: Tensor) -> Choice:
        features, memory = self._features(inputs)
        outputs, mask, scores = self.actor(features), self.mask_in(inputs), None
        actions = self.head.choose(outputs, noise, mask)
        is_dear = self.encoder.is_deep or noise.shape[:1] == self.scored_shape
        if is_dear and self.critic is not None:
            log_probs = self.head.distribution(outputs, mask).log_prob(actions)
            scores = torch.stack([log_probs, self.critic(features)[:, 0]], dim=1)
        return Choice(actions, self.head.to_env(actions), memory, scores)

    def evaluate(
        self, inputs: Tensors, continues: Tensor | None = None
    ) -> tuple[Distribution, Tensor]:
        """The distribution over actions, and values `[rows]` in scaled rewards (0 with no critic).

        `continues` makes a recurrent policy read the rows as sequences: see `Memory`.
        """
        features, _ = self._features(inputs, continues)
        distribution = self.head.distribution(self.actor(features), self.mask_in(inputs))
        if self.critic is None:
            return distribution, features.new_zeros(features.shape[0], dtype=torch.float32)
        return distribution, self.critic(features)[:, 0].float()

    def score(self, inputs: Tensors, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each action, and each row's value, for any number of rows."""
        scores = []
        for start in range(0, len(actions), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            distribution, values = self.evaluate({name: inputs[name][rows] for name in inputs})
            scores.append((distribution.log_prob(actions[rows]), values))
        log_probs, values = map(torch.cat, zip(*scores, strict=True))
        return log_probs, values

    def values(self, inputs: Tensors) -> Tensor:
        if self.critic is None:
            return super().values(inputs)
        features, _ = self._features(inputs)
        return self.critic(features)[:, 0].float()

    def imitation_loss(self, shown: Example) -> Tensor:
        """The policy keeps its spread, or it would never try anything else."""
        distribution, values = self.evaluate(shown.observations, shown.continues)
        loss = distribution.imitation_losses(shown.actions).mean()
        return loss if self.critic is None else loss + (values - shown.returns).square().mean()

    @torch.no_grad()
    def probabilities(self, observation: Any, action_mask: Any = None) -> Any:
        distribution, _ = self.evaluate(self._inputs(observation, action_mask))
        if (probabilities := self.head.probabilities(distribution)) is None:
            raise NotImplementedError(
                "Continuous actions have no probabilities; act() is the mean."
            )
        return probabilities

    @torch.no_grad()
    def value(self, observation: Any, action_mask: Any = None) -> float:
        if self.critic is None:
            raise NotImplementedError("REINFORCE learns a value only with baseline=True.")
        _, values = self.evaluate(self._inputs(observation, action_mask))
        return float(values * self.reward_scale.unit)

    def _features(
        self, inputs: Tensors, continues: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        features = self.encoder(inputs)
        if self.memory is None:
            return features, None
        memory = self.memory(features, inputs[MEMORY], continues)
        return torch.cat([features, memory], dim=1), memory
