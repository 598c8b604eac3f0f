"""PQN (Gallici et al., 2024): Q-learning on parallel rollouts, with no replay or target network.

    python -m rl_lightning fit --model pqn:PQNModule --model.env Acrobot-v1

LayerNorm keeps the updates stable, and λ-returns carry rewards back quickly.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

import rl_lightning as rl


class PQNOptions(rl.Options):
    n_envs: rl.Count = 32
    total_timesteps: rl.Count = 300_000
    max_grad_norm: float | None = 10.0

    n_steps: rl.Count = 32
    """Steps of each environment in a rollout."""
    batch_size: rl.Count = 128
    """Rows in each update."""
    n_epochs: rl.Count = 4
    """Passes over each rollout."""
    q_lambda: rl.Share = 0.9
    """From 0 (trust the Q-values) to 1 (trust the rewards that followed)."""
    exploration_fraction: rl.Share = 0.2
    """The share of the run over which the chance of a random action falls from 1."""
    exploration_final_eps: rl.Share = 0.03
    """Where it ends."""


class PQNBatch(NamedTuple):
    observations: dict[str, Tensor]
    actions: Tensor
    returns: Tensor


class PQNModule(rl.RLModule):
    options_class = PQNOptions
    options: PQNOptions
    policy: rl.QPolicy

    def build_policy(self, spec: rl.PolicySpec) -> rl.QPolicy:
        if not isinstance(spec.action_space, spaces.Discrete):
            raise rl.OptionError(f"PQN needs a Discrete action space, not {spec.action_space}.")
        return rl.QPolicy(dataclasses.replace(spec, epsilon=self.options.exploration_final_eps))

    def exploration_noise(self, source: np.random.Generator, timesteps: np.ndarray) -> np.ndarray:
        options = self.options
        fall = rl.Schedule(1, options.exploration_final_eps, fraction=options.exploration_fraction)
        epsilons = np.array([fall.at(step / options.total_timesteps) for step in timesteps])
        rows = (len(timesteps), self.n_envs)
        return self.policy.draw_noise(source, rows, epsilons[:, None, None])

    def train_dataloader(self) -> rl.RolloutDataset:
        options = self.options
        return rl.RolloutDataset(self.stream, options.n_steps, options.batch_size, options.n_epochs)

    def learn(self, rollout: rl.Transitions) -> None:
        rows = PQNBatch(rollout.observations, rollout.actions, self.lambda_returns(rollout))
        for batch in self.dataset.minibatches(rows):
            self.update(batch)

    @torch.no_grad()
    def lambda_returns(self, rollout: rl.Transitions) -> Tensor:
        policy, gamma = self.policy, self.options.gamma
        next_values = policy.values(rollout.observations).roll(-1)
        next_values[rollout.ends] = policy.values(rollout.last_observations)
        trust = self.options.q_lambda * ~rollout.ends  # In the next row's return.
        rewards = policy.reward_scale(rollout.rewards)
        terms = rl.td_targets(rewards, (1 - trust) * next_values, rollout.terminated, gamma)
        return rl.discounted_sums(terms, gamma * trust)

    def loss(self, batch: PQNBatch) -> rl.Loss:
        q_values = self.policy.quantiles(batch.observations)[..., 0]
        chosen = q_values.gather(1, batch.actions[:, None])[:, 0]
        q_value = chosen.mean() * self.policy.reward_scale.unit
        return rl.Loss(0.5 * (chosen - batch.returns).square().mean(), {"q_value": q_value})
