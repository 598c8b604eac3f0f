"""Soft actor-critic (Haarnoja et al., 2018), with normalised networks that learn from few steps."""

import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from gymnasium import spaces
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from rl_lightning.algorithms.base import RLModule
from rl_lightning.algorithms.replay_options import Lookahead, ReplayOptions, UpdateCount
from rl_lightning.envs.source import EnvSource
from rl_lightning.envs.spaces import parts_of
from rl_lightning.errors import OptionError
from rl_lightning.experience.datasets import ReplayDataset
from rl_lightning.experience.replay import Sample
from rl_lightning.objectives.losses import Loss
from rl_lightning.policies.actions import is_bounded
from rl_lightning.policies.networks import normalize_weights
from rl_lightning.policies.policy import PolicySpec
from rl_lightning.policies.soft_actor_critic import SoftActorCritic
from rl_lightning.training.options import Count, Rate, Share, Sizes, Steps, or_auto
from rl_lightning.updates.objective import Objective, move_towards
from rl_lightning.updates.schedules import Schedule

_COOLEST_START, _WARMEST_START = 0.01, 0.03  # Temperatures, beside returns of about 1.
_TEMPERATURE_PACE = 0.15  # Of the high rate that suits BatchNorm. Quicker, exploring ends too soon.


class SACOptions(ReplayOptions):
    fixed_on_resume = (*ReplayOptions.fixed_on_resume, "batch_norm", "forecast_arch")
    search_space: ClassVar = {
        "learning_rate.start": {"low": 3e-4, "high": 5e-3, "log": True},
        "gamma": [0.95, 0.98, 0.99, 0.995],
        "n_steps": [1, 2, 3, 5],
        "tau": {"low": 0.003, "high": 0.1, "log": True},
        "pessimism": [0.0, 0.5, 0.8, 1.0],
    }

    env: Any = "Pendulum-v1"
    learning_rate: Rate = Schedule(2e-3, 1e-4)
    max_grad_norm: PositiveFloat | None = None
    net_arch: Sizes | None = Field([128, 128])
    buffer_size: Count = 1_000_000
    batch_size: Count = 64
    learning_starts: Steps = 300
    train_freq: Count = 1
    gradient_steps: UpdateCount = -1
    n_steps: Lookahead = 2
    imitation_half_life: Count = 2_500

    tau: Annotated[Share, Field(gt=0)] = 0.03
    """How far each update moves the target critics."""
    ent_coef: Annotated[Literal["auto"] | float, or_auto(NonNegativeFloat)] = "auto"
    """The temperature: what entropy is worth in the environment's own rewards. auto learns it."""
    target_entropy: Annotated[Literal["auto"] | float, or_auto(float)] = "auto"
    """What a learned temperature aims at. auto is -1 for each component of the action."""
    policy_delay: Count = 2
    """Updates of the critics for each update of the actor."""
    batch_norm: bool = True
    """BatchNorm in the critics, in place of `layer_norm`."""
    pessimism: Share = 0.8
    """From 0 (trust the mean of the two critics) to 1 (the lower one). 1 without `batch_norm`."""
    forecast_arch: Sizes | None = Field([96, 96])
    """Hidden sizes of a network that tells the critics what an action leads to. `null` leaves it
    out, as is the default without `batch_norm`."""

    def suited_defaults(self, task: EnvSource) -> dict[str, Any]:
        # With less random play, an early accident, such as a fall, can become the only gait.
        random_play = 7 * min(task.time_limit or 1_000, 1_000, self.total_timesteps // 100)
        own = {} if self.init_from else {"learning_starts": max(random_play, 300)}
        plain = dict(own, batch_norm=False, pessimism=1.0, forecast_arch=None, tau=0.01)
        if any(leaf.is_image for leaf in task.layout.leaves):
            # Under BatchNorm, a CNN's many features drown out the action.
            return dict(plain, learning_rate=3e-4, buffer_size=100_000)
        if not self.batch_norm:
            return plain
        size = sum(math.prod(part.shape or ()) for _, part in parts_of(task.action_space))
        # With few components, critics overrate less, and old actions are more like new ones.
        bold = dict(n_steps=3, pessimism=0.5, target_entropy=-size / 2)
        return own | bold if size <= 2 else own

    def defaults_for_a_clone(self, task: EnvSource) -> dict[str, Any]:
        return {"learning_starts": 300}


class SACBatch(NamedTuple):
    """A `Sample` of the replay, with noise for one action in each row."""

    observations: dict[str, Tensor]
    actions: Tensor
    rewards: Tensor
    next_observations: dict[str, Tensor]
    discounts: Tensor
    noise: Tensor
    extras: dict[str, Tensor]
    """With demonstrations, the actor's has `imitation` `[rows]`: the weight of imitating each."""


class SACModule(RLModule):
    """Learns continuous actions from replayed transitions. `SACOptions` lists the options."""

    options_class = SACOptions
    coefficient_names = ("tau", "pessimism")
    options: SACOptions
    policy: SoftActorCritic
    target_entropy: Tensor

    def __init__(self, env: Any = "Pendulum-v1", **options: Any) -> None:
        super().__init__(env, **options)
        own = self.options
        self.target = copy.deepcopy(self.policy.critics).requires_grad_(False)
        self._pace = _TEMPERATURE_PACE if own.batch_norm else 1.0
        first = _COOLEST_START if own.normalize_rewards else 1.0
        self.thermostat = nn.Parameter(torch.tensor(math.log(first) / self._pace))
        """Times `_pace`, it is the log of the temperature."""
        size = self.policy.head.size
        entropy = -float(size) if own.target_entropy == "auto" else own.target_entropy
        if entropy >= (most := size * math.log(2)):
            raise OptionError(f"target_entropy must be below {most:.3g}, that of uniform actions.")
        self.register_buffer("target_entropy", torch.tensor(entropy), persistent=False)

    def build_policy(self, spec: PolicySpec) -> SoftActorCritic:
        for _, part in parts_of(spec.action_space):
            if not isinstance(part, spaces.Box):
                raise OptionError(
                    f"SAC needs continuous actions, and this environment has {spec.action_space}. "
                    "Use DQNModule for Discrete actions, or PPOModule, which takes every kind."
                )
            if not is_bounded(part).all():
                raise OptionError(
                    f"SAC squashes actions into their bounds, which {part} lacks. Give the action "
                    "space the range that makes sense, or use PPOModule."
                )
        own = {name: getattr(self.options, name) for name in ("batch_norm", "forecast_arch")}
        return SoftActorCritic(dataclasses.replace(spec, **own))

    def train_dataloader(self) -> ReplayDataset:
        return self.options.dataset(self.stream)

    def objectives(self) -> dict[str, Objective]:
        policy = self.policy
        critics = nn.ModuleList([policy.encoder, policy.critics, policy.forecaster]).parameters()
        actor = [*policy.actor.parameters(), self.thermostat]
        return {
            "critic": Objective(self.critic_loss, list(critics), self._after_critic_update),
            "actor": Objective(self.actor_loss, actor, lambda: normalize_weights(policy.actor)),
        }

    def learn(self, samples: Iterator[Sample]) -> None:
        options, has_demonstrations = self.options, self.dataset.shown_rows > 0
        for sample in samples:
            if not self.num_updates:
                self._begin(sample)
            self.update(SACBatch(*sample, self.normal(*sample.actions.shape), {}), "critic")
            if self.num_updates % options.policy_delay == 0:
                extras = {}
                if has_demonstrations:
                    extras["imitation"] = options.imitation_weights(self.dataset)
                self.update(SACBatch(*sample, self.normal(*sample.actions.shape), extras), "actor")

    def critic_loss(self, batch: SACBatch) -> Loss:
        policy, rows = self.policy, len(batch.rewards)
        features, rewards = policy.encoder(batch.observations), policy.reward_scale(batch.rewards)
        with torch.no_grad():
            next_features = policy.encoder(batch.next_observations)
            next_actions, log_probs = policy.sample(next_features, batch.noise)
            following = policy.brief(next_features, next_actions)
        present, misses = policy.brief_and_check(features, batch.actions, rewards, next_features)
        if self.options.batch_norm:  # Both must be measured by one standard (as in CrossQ).
            present = following = torch.cat([present, following])

        with torch.no_grad():
            next_values = self.judge(self.target(following, learning=True)[:, -rows:])
            targets = rewards + batch.discounts * (next_values - self.temperature() * log_probs)
        values = policy.critics(present, learning=True)[:, :rows]
        total = (values - targets).square().mean()
        diagnostics = {"q_value": values.detach().mean() * policy.reward_scale.unit}
        if misses is None:
            return Loss(total, diagnostics)
        return Loss(total + misses, diagnostics | {"value_loss": total, "forecast_loss": misses})

    def actor_loss(self, batch: SACBatch) -> Loss:
        """With the temperature's own loss, since neither gives the other's weights a gradient."""
        policy, temperature = self.policy, self.temperature()
        with torch.no_grad():
            features = policy.encoder(batch.observations)
        actions, log_probs = policy.sample(features, batch.noise)
        values = self.judge(policy.critics(policy.brief(features, actions)))
        total = (temperature * log_probs - values).mean()
        entropy = -log_probs.detach().mean()
        if self.options.ent_coef == "auto":
            total = total + self._pace * self.thermostat * (entropy - self.target_entropy)
        if "imitation" in batch.extras:
            strays = policy.strays(features, batch.actions)
            total = total + (batch.extras["imitation"] * strays).sum()
        return Loss(total, {"entropy": entropy, "ent_coef": temperature * policy.reward_scale.unit})

    def judge(self, values: Tensor) -> Tensor:
        """One value for each row, from those of both critics."""
        return values.mean(0).lerp(values.amin(0), self.coefficients.pessimism)

    def temperature(self) -> Tensor:
        """In scaled rewards."""
        if self.options.ent_coef == "auto":
            return (self._pace * self.thermostat.detach()).exp()
        return self.options.ent_coef / self.policy.reward_scale.unit

    @torch.no_grad()
    def _begin(self, sample: Sample) -> None:
        """Entropy starts out worth about as much as rewards vary.

        Cooler, the first gait that is found stays. Warmer, an easy task waits for it to cool.
        """
        move_towards(self.target, self.policy.critics, 1)  # They may have been given other weights.
        options = self.options
        if options.normalize_rewards and not (options.init_from or self.stream.is_cloned):
            spread = self.policy.reward_scale(sample.rewards).std(correction=0) / options.n_steps
            shared = self.stream.ranks.gather(float(spread))[0]
            first = min(max(shared, _COOLEST_START), _WARMEST_START)
            self.thermostat.fill_(math.log(first) / self._pace)

    def _after_critic_update(self) -> None:
        normalize_weights(self.policy.critics)
        move_towards(self.target, self.policy.critics, self.coefficients.tau)
