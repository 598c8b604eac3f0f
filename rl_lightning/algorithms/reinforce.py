"""The Monte Carlo policy gradient (Williams, 1992)."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import mse_loss

from rl_lightning.algorithms.base import RLModule
from rl_lightning.envs.source import EnvSource
from rl_lightning.experience.datasets import EpisodeDataset
from rl_lightning.experience.transitions import Transitions
from rl_lightning.objectives.losses import Loss, policy_gradient_loss
from rl_lightning.objectives.returns import (
    discounted_returns,
    explained_variance,
    standardize,
    td_targets,
)
from rl_lightning.policies.actor_critic import ActorCritic
from rl_lightning.policies.policy import PolicySpec
from rl_lightning.training.options import ActivationName, Count, EnvCount, LogStd, Options, Rate
from rl_lightning.updates.schedules import Schedule

MAX_EPISODE_STEPS = 50_000
"""In an environment with no time limit, an episode this long is taken never to end."""


class REINFORCEOptions(Options):
    fixed_on_resume = (*Options.fixed_on_resume, "baseline", "log_std_init")
    search_space: ClassVar = {
        "learning_rate.start": {"low": 5e-4, "high": 3e-2, "log": True},
        "gamma": [0.95, 0.98, 0.99, 0.995],
        "episodes_per_update": [4, 8, 16, 32],
        "ent_coef": {"low": 1e-5, "high": 3e-2, "log": True},
    }

    n_envs: EnvCount = 8
    learning_rate: Rate = Schedule(5e-3, 0.0)
    activation: ActivationName = "tanh"
    layer_norm: bool = False

    episodes_per_update: Count | None = None
    """Whole episodes in each update, on each rank. `null` means one from each environment."""
    normalize_returns: bool = True
    """Standardise the weights of each update's actions."""
    baseline: bool = True
    """Subtract a learned value from each return."""
    ent_coef: Rate = 0.0
    """The weight of the entropy bonus. A number or a schedule."""
    vf_coef: NonNegativeFloat = 0.5
    """The weight of the baseline's loss."""
    log_std_init: LogStd = 0.0
    """The first log-deviation of continuous actions, in half-widths of their box."""

    def defaults_for_a_clone(self, task: EnvSource) -> dict[str, Any]:
        return dict(learning_rate=Schedule(1e-3), log_std_init=-1.0)

    def defaults_with(self, n_envs: int) -> dict[str, Any]:
        return {"n_envs": n_envs, "episodes_per_update": self.n_envs}


class EpisodeBatch(NamedTuple):
    """Whole episodes, one after another."""

    observations: dict[str, Tensor]
    actions: Tensor
    returns: Tensor
    """From each step to its episode's end: discounted, in scaled rewards."""


class REINFORCEModule(RLModule):
    """Takes one step on each batch of whole episodes. `REINFORCEOptions` lists the options."""

    options_class = REINFORCEOptions
    coefficient_names = ("ent_coef", "vf_coef")
    options: REINFORCEOptions
    policy: ActorCritic

    def build_policy(self, spec: PolicySpec) -> ActorCritic:
        options = self.options
        return ActorCritic(
            dataclasses.replace(spec, critic=options.baseline, log_std_init=options.log_std_init)
        )

    @property
    def n_envs(self) -> int:
        """No more environments than there are episodes to play."""
        needed = min(self.options.n_envs, self.options.episodes_per_update or self.options.n_envs)
        return self.env_source.vector_size or needed

    def train_dataloader(self) -> EpisodeDataset:
        step_limit = math.inf if self.env_source.time_limit else MAX_EPISODE_STEPS
        return EpisodeDataset(
            self.stream, self.options.episodes_per_update or self.n_envs, step_limit
        )

    def learn(self, episodes: Transitions) -> None:
        self.update(self.to_batch(episodes))

    @torch.no_grad()
    def to_batch(self, episodes: Transitions) -> EpisodeBatch:
        gamma, policy = self.options.gamma, self.policy
        rewards = policy.reward_scale(episodes.rewards)
        if self.options.baseline:  # Its estimate stands in for what a time limit cut off.
            last_values = torch.zeros_like(rewards)
            last_values[episodes.ends] = policy.values(episodes.last_observations)
            rewards = td_targets(rewards, last_values, episodes.terminated, gamma)
        returns = discounted_returns(rewards, episodes.ends, gamma)
        return EpisodeBatch(episodes.observations, episodes.actions, returns)

    def loss(self, batch: EpisodeBatch) -> Loss:
        distribution, values = self.policy.evaluate(batch.observations)
        weights = batch.returns - values.detach()
        if self.options.normalize_returns:
            weights = standardize(weights)
        policy_loss = policy_gradient_loss(distribution.log_prob(batch.actions), weights)
        entropy = distribution.entropy().mean()

        total = policy_loss - self.coefficients.ent_coef * entropy
        diagnostics = {"policy_loss": policy_loss, "entropy": entropy}
        if self.options.baseline:
            diagnostics["value_loss"] = mse_loss(values, batch.returns)
            diagnostics["explained_variance"] = explained_variance(values, batch.returns)
            total = total + self.coefficients.vf_coef * diagnostics["value_loss"]
        return Loss(total, diagnostics)
