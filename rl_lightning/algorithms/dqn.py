"""Deep Q-learning (Mnih et al., 2015), with improvements as switches that combine."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pydantic
import torch
from gymnasium import spaces
from lightning import Callback
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import pad

from rl_lightning.algorithms.base import RLModule
from rl_lightning.algorithms.replay_options import ReplayOptions
from rl_lightning.algorithms.target_sync import TargetNetworkSync
from rl_lightning.envs.source import EnvSource
from rl_lightning.errors import OptionError
from rl_lightning.experience.batches import to_device
from rl_lightning.experience.datasets import ReplayDataset
from rl_lightning.experience.replay import Sample
from rl_lightning.objectives.losses import Loss, quantile_losses, td_losses
from rl_lightning.policies.actions import forbid
from rl_lightning.policies.encoders import has_only_large_images
from rl_lightning.policies.policy import PolicySpec
from rl_lightning.policies.q_policy import QPolicy, mean_of_quantiles, of_actions
from rl_lightning.training.options import Count, Share
from rl_lightning.updates.schedules import Schedule

_SWITCH = pydantic.TypeAdapter(bool)


class DQNOptions(ReplayOptions):
    fixed_on_resume = (
        *ReplayOptions.fixed_on_resume,
        *("dueling", "noisy", "distributional", "n_quantiles"),
        *("prioritized", "priority_alpha"),
    )
    search_space: ClassVar = {
        "learning_rate.start": {"low": 1e-4, "high": 5e-3, "log": True},
        "gamma": [0.95, 0.98, 0.99, 0.995],
        "batch_size": [64, 128, 256],
        "n_steps": [1, 3, 5],
        "target_update_interval": {"low": 50, "high": 5000, "log": True},
        "exploration_fraction": {"low": 0.02, "high": 0.5, "log": True},
        "exploration_final_eps": {"low": 0.005, "high": 0.15, "log": True},
    }

    max_grad_norm: PositiveFloat | None = 10.0

    target_update_interval: Count = 250
    """Steps between two syncs of the target network."""
    tau: Annotated[Share, Field(gt=0)] = 1.0
    """How far a sync moves the target network. 1 is a copy."""
    exploration_initial_eps: Share = 1.0
    """The chance of a random action at first."""
    exploration_final_eps: Share = 0.02
    """The chance of a random action in the end."""
    exploration_fraction: Share = 0.2
    """The share of the run over which the one falls to the other."""
    loss: Literal["huber", "mse"] = "mse"
    """The loss on TD errors: huber or mse. Quantiles always use the quantile loss."""

    double: bool = True
    """The learning network picks the next action, and the target network values it."""
    dueling: bool = False
    """Learn a state's value and each action's advantage in two streams."""
    prioritized: bool = False
    """Replay transitions with large errors more often."""
    priority_alpha: Share = 0.6
    """How much priorities count. 0 is uniform."""
    priority_beta: Share = 0.4
    """How much of their bias is undone at first. It rises to 1 over the run."""
    noisy: bool = False
    """Explore by learned noise on the weights. Both epsilons then default to 0."""
    distributional: bool = False
    """Learn quantiles of the return, not only its mean."""
    n_quantiles: Annotated[Count, Field(ge=2, le=1000)] = 32
    """How many."""

    def suited_defaults(self, task: EnvSource) -> dict[str, Any]:
        usual = dict(learning_rate=1e-4, batch_size=32, target_update_interval=1_000)
        return usual if has_only_large_images(task.layout) else {}

    def defaults_for_a_clone(self, task: EnvSource) -> dict[str, Any]:
        return dict(
            learning_rate=Schedule(6e-4), exploration_initial_eps=0.0 if self.noisy else 0.1
        )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _noise_replaces_epsilon(cls, values: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(pydantic.ValidationError):  # The field itself reports that.
            if _SWITCH.validate_python(values.get("noisy", False)):
                return {"exploration_initial_eps": 0, "exploration_final_eps": 0, **values}
        return values


class DQNBatch(NamedTuple):
    """A `Sample` of the replay, and what the switches add to it."""

    observations: dict[str, Tensor]
    actions: Tensor
    rewards: Tensor
    next_observations: dict[str, Tensor]
    discounts: Tensor
    extras: dict[str, Tensor]
    """If prioritised, `weights` `[rows]`. If noisy, `noise` `[3, 1, size]`: one for each pass.
    With demonstrations, `imitation` `[rows]`: the weight of imitating each row's action."""


class DQNModule(RLModule):
    """Learns Q-values from replayed transitions. `DQNOptions` lists the options."""

    options_class = DQNOptions
    options: DQNOptions
    policy: QPolicy

    def __init__(self, env: Any = "CartPole-v1", **options: Any) -> None:
        super().__init__(env, **options)
        self.target = copy.deepcopy(self.policy).requires_grad_(False)
        self.epsilon = Schedule(
            self.options.exploration_initial_eps,
            self.options.exploration_final_eps,
            fraction=self.options.exploration_fraction,
        )
        self.beta = Schedule(self.options.priority_beta, 1.0)

    def build_policy(self, spec: PolicySpec) -> QPolicy:
        if not isinstance(spec.action_space, spaces.Discrete):
            raise OptionError(
                f"DQN needs a Discrete action space, and this environment has {spec.action_space}. "
                "Use SACModule for continuous actions, or PPOModule, which takes every kind."
            )
        options = self.options
        return QPolicy(
            dataclasses.replace(
                spec,
                epsilon=options.exploration_final_eps,
                dueling=options.dueling,
                noisy=options.noisy,
                n_quantiles=options.n_quantiles if options.distributional else 1,
            )
        )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.target.eval()
        return self

    def own_callbacks(self) -> list[Callback]:
        interval, tau = self.options.target_update_interval, self.options.tau
        return [TargetNetworkSync(self.policy, self.target, interval, tau)]

    def train_dataloader(self) -> ReplayDataset:
        alpha = self.options.priority_alpha if self.options.prioritized else None
        return self.options.dataset(self.stream, priority_alpha=alpha)

    def learn(self, samples: Iterator[Sample]) -> None:
        options, shown_rows = self.options, self.dataset.shown_rows
        for sample in samples:
            extras = {}
            if options.prioritized:
                beta = self.beta.at(self.num_timesteps / options.total_timesteps)
                weights = pad(self.replay.importance(beta), (0, shown_rows), value=1.0)
                extras["weights"] = to_device(weights, self.device)
            if shown_rows:
                extras["imitation"] = options.imitation_weights(self.dataset)
            if options.noisy:
                extras["noise"] = self.normal(3, 1, self.policy.q_network.noise_size)
            errors = self.update(DQNBatch(*sample, extras)).errors
            if options.prioritized and errors is not None:
                self.replay.reprioritize(errors)

    def loss(self, batch: DQNBatch) -> Loss:
        noise, target_noise, choice_noise = batch.extras.get("noise", (None, None, None))
        with torch.no_grad():
            following = self.target.quantiles(batch.next_observations, target_noise)
            judged = following
            if self.options.double:
                judged = self.policy.quantiles(batch.next_observations, choice_noise)
            allowed = self.policy.mask_in(batch.next_observations)
            best = forbid(mean_of_quantiles(judged), allowed).argmax(1)
            rewards = self.policy.reward_scale(batch.rewards)
            targets = rewards[:, None] + batch.discounts[:, None] * of_actions(following, best)
        of_all_actions = self.policy.quantiles(batch.observations, noise)
        quantiles = of_actions(of_all_actions, batch.actions)

        if self.options.distributional:
            losses = quantile_losses(quantiles, targets)
        else:
            losses = td_losses(quantiles, targets, self.options.loss).squeeze(1)
        diagnostics = {"q_value": quantiles.detach().mean() * self.policy.reward_scale.unit}
        errors = None
        if self.options.prioritized:
            errors = losses if self.options.distributional else (quantiles - targets).abs()[:, 0]
            losses = batch.extras["weights"] * losses
        total = losses.mean()
        if "imitation" in batch.extras:
            shortfalls = self.policy.shortfalls(of_all_actions, batch.observations, batch.actions)
            total = total + (batch.extras["imitation"] * shortfalls).sum()
        return Loss(total, diagnostics, errors=errors)

    def exploration_noise(self, source: np.random.Generator, timesteps: np.ndarray) -> np.ndarray:
        options = self.options
        scheduled = [
            self.epsilon.at(done) for done in (timesteps / options.total_timesteps).tolist()
        ]
        blind_steps = 0 if self.stream.is_cloned else options.learning_starts
        epsilons = np.where(timesteps < blind_steps, 1.0, scheduled)
        return self.policy.draw_noise(
            source, (len(timesteps), self.n_envs), epsilons[:, None, None]
        )

    def scheduled_values(self) -> dict[str, float]:
        done = self.num_timesteps / self.options.total_timesteps
        values = {**super().scheduled_values(), "epsilon": self.epsilon.at(done)}
        if self.options.prioritized:
            values["priority_beta"] = self.beta.at(done)
        return values
