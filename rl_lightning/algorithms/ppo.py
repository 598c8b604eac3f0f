"""Proximal policy optimisation (Schulman et al., 2017)."""

import dataclasses
import math
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import mse_loss

from rl_lightning.algorithms.base import RLModule
from rl_lightning.envs.source import EnvSource
from rl_lightning.experience.datasets import RolloutDataset
from rl_lightning.experience.transitions import Transitions
from rl_lightning.objectives.losses import Loss, clip_values, clipped_surrogate
from rl_lightning.objectives.returns import (
    explained_variance,
    generalized_advantages,
    standardize,
    td_targets,
)
from rl_lightning.policies.actor_critic import ActorCritic
from rl_lightning.policies.encoders import has_only_large_images
from rl_lightning.policies.policy import PolicySpec
from rl_lightning.training.options import Count, EnvCount, LogStd, Options, Rate, Share
from rl_lightning.updates.schedules import Schedule

_MANY_ENVS = 64
_KL_TOLERANCE = 1.5  # As in Stable-Baselines3 and Spinning Up.


class PPOOptions(Options):
    fixed_on_resume = (*Options.fixed_on_resume, "recurrent", "memory_size", "log_std_init")
    search_space: ClassVar = {
        "learning_rate.start": {"low": 1e-4, "high": 5e-3, "log": True},
        "gamma": [0.95, 0.98, 0.99, 0.995, 0.999],
        "gae_lambda": [0.8, 0.9, 0.95, 0.98],
        "n_steps": [32, 64, 128, 256, 512],
        "batch_size": [128, 256],
        "n_epochs": {"low": 3, "high": 20, "log": True},
        "clip_range": [0.1, 0.2, 0.3],
        "ent_coef": {"low": 1e-5, "high": 3e-2, "log": True},
    }

    n_envs: EnvCount = 8

    n_steps: Count = 64
    """Steps of each environment in a rollout."""
    batch_size: Count | None = 128
    """Rows in each update. `null` takes the whole rollout as one batch."""
    n_epochs: Count = 10
    """Passes over each rollout."""
    gae_lambda: Share = 0.87
    """From 0 (trust the critic) to 1 (trust the returns)."""
    clip_range: Rate = 0.2
    """How far from 1 an action's probability ratio is rewarded. A number or a schedule."""
    clip_range_vf: PositiveFloat | None = None
    """How far a value may move from its estimate in the rollout."""
    normalize_advantage: bool = True
    """Standardise the advantages of each batch."""
    ent_coef: Rate = 0.01
    """The weight of the entropy bonus. A number or a schedule."""
    vf_coef: NonNegativeFloat = 0.5
    """The weight of the critic's loss."""
    target_kl: PositiveFloat | None = None
    """Drop the rest of a rollout once the policy has moved 1.5 times this far."""
    log_std_init: LogStd = 0.0
    """The first log-deviation of continuous actions, in half-widths of their box."""
    recurrent: bool = False
    """Give the policy a memory (a GRU), for tasks that hide part of their state."""
    memory_size: Annotated[Count, Field(le=8192)] = 64
    """The width of that memory."""
    sequence_length: Count = 16
    """How many steps back through that memory gradients flow."""

    def suited_defaults(self, task: EnvSource) -> dict[str, Any]:
        # A bold policy that trusts its critic learns soon but settles early.
        patient = dict(gae_lambda=0.95, n_steps=128)
        if has_only_large_images(task.layout):
            return dict(patient, learning_rate=Schedule(2.5e-4), batch_size=256, n_epochs=4)
        if self.total_timesteps > 400_000:
            return dict(patient, learning_rate=Schedule(4e-4), n_steps=256)
        if self.total_timesteps > 100_000:
            return dict(patient, learning_rate=Schedule(8e-4))
        # In a very short run, the critic never becomes worth trusting.
        return dict(gae_lambda=0.98) if self.total_timesteps <= 25_000 else {}

    def defaults_for_a_clone(self, task: EnvSource) -> dict[str, Any]:
        own = dict(learning_rate=Schedule(3e-4), log_std_init=-1.0, gae_lambda=0.95, ent_coef=0.0)
        rows = 512 * min(self.total_timesteps // 5_000, 8)
        if rows <= 512 or (task.time_limit or math.inf) <= 250:
            return own
        # From only one or two long episodes, an update would learn mostly luck.
        n_steps = max(rows // (task.vector_size or self.n_envs), 16)
        steady = dict(n_steps=n_steps, batch_size=rows // 8, gae_lambda=0.98)
        return dict(own, **steady, learning_rate=Schedule(7e-4))

    def defaults_with(self, n_envs: int) -> dict[str, Any]:
        return {"n_envs": n_envs, "n_steps": self.n_steps * self.n_envs // n_envs}


class PPOBatch(NamedTuple):
    """Rows of a rollout. Values and returns are in scaled rewards."""

    observations: dict[str, Tensor]
    actions: Tensor
    log_probs: Tensor
    """Under the policy that collected the rollout."""
    values: Tensor
    advantages: Tensor
    returns: Tensor
    continues: Tensor
    """The row follows on from the one before, in the same episode."""


class PPOModule(RLModule):
    """Takes several clipped steps on each rollout. `PPOOptions` lists the options."""

    options_class = PPOOptions
    coefficient_names = ("clip_range", "clip_range_vf", "ent_coef", "vf_coef", "target_kl")
    adam_epsilon = 1e-5
    options: PPOOptions
    policy: ActorCritic

    def build_policy(self, spec: PolicySpec) -> ActorCritic:
        options = self.options
        spec = dataclasses.replace(spec, log_std_init=options.log_std_init)
        if options.recurrent:
            length = min(
                options.sequence_length, options.n_steps, options.batch_size or options.n_steps
            )
            spec = dataclasses.replace(
                spec, memory_size=options.memory_size, sequence_length=length
            )
        policy = ActorCritic(spec)
        if self.n_envs >= _MANY_ENVS:
            policy.scored_shape = (self.n_envs,)
        return policy

    def train_dataloader(self) -> RolloutDataset:
        options = self.options
        return RolloutDataset(self.stream, options.n_steps, options.batch_size, options.n_epochs)

    def learn(self, rollout: Transitions) -> None:
        rows = self.to_batch(rollout)
        self.record("explained_variance", float(explained_variance(rows.values, rows.returns)))
        for batch in self.dataset.minibatches(rows):
            if not self.update(batch).applied:
                break

    @torch.no_grad()
    def to_batch(self, rollout: Transitions) -> PPOBatch:
        gamma, policy = self.options.gamma, self.policy
        log_probs, values = self._score(rollout)
        next_values = values.roll(-1)
        next_values[rollout.ends] = policy.values(rollout.last_observations)
        targets = td_targets(
            policy.reward_scale(rollout.rewards), next_values, rollout.terminated, gamma
        )
        advantages = generalized_advantages(
            targets - values, rollout.ends, gamma, self.options.gae_lambda
        )
        return PPOBatch(
            rollout.observations,
            rollout.actions,
            log_probs,
            values,
            advantages,
            returns=values + advantages,
            continues=~rollout.ends.roll(1),
        )

    def loss(self, batch: PPOBatch) -> Loss:
        options, coefficients = self.options, self.coefficients
        distribution, values = self.policy.evaluate(batch.observations, batch.continues)
        advantages = batch.advantages
        if options.normalize_advantage:
            advantages = standardize(advantages)
        surrogate = clipped_surrogate(
            distribution.log_prob(batch.actions),
            batch.log_probs,
            advantages,
            coefficients.clip_range,
        )
        if options.clip_range_vf is not None:
            values = clip_values(values, batch.values, coefficients.clip_range_vf)
        value_loss = mse_loss(values, batch.returns)
        entropy = distribution.entropy().mean()

        total = surrogate.loss + coefficients.vf_coef * value_loss - coefficients.ent_coef * entropy
        diagnostics = {
            "policy_loss": surrogate.loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": surrogate.approx_kl,
            "clip_fraction": surrogate.clip_fraction,
        }
        if options.target_kl is None:
            return Loss(total, diagnostics)
        return Loss(
            total, diagnostics, veto=surrogate.approx_kl > _KL_TOLERANCE * coefficients.target_kl
        )

    def _score(self, rollout: Transitions) -> tuple[Tensor, Tensor]:
        """Log-probabilities and values. The weights have not moved since the rollout.

        Acting's own will do, except in mixed precision and before the normalisers are first set.
        """
        is_settled = self.num_updates or not self.policy.encoder.normalizers
        if rollout.scores.numel() and is_settled and self.trainer.precision == "32-true":
            return rollout.scores[:, 0], rollout.scores[:, 1]
        return self.policy.score(rollout.observations, rollout.actions)
