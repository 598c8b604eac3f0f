"""Deep Q-learning (Mnih et al., 2015)."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
import torch
from gymnasium import spaces
from lightning import Callback
from pydantic import Field, PositiveFloat
from torch import Tensor

from rl_lightning.algorithms.base import RLModule
from rl_lightning.algorithms.options import (
    ActivationName,
    Count,
    Options,
    Rate,
    Share,
    Steps,
    Whole,
)
from rl_lightning.console import say
from rl_lightning.errors import OptionError
from rl_lightning.experience.datasets import ReplayDataset, Round
from rl_lightning.experience.replay import ReplayBuffer
from rl_lightning.experience.stream import blank_transitions
from rl_lightning.experience.transitions import Transitions
from rl_lightning.objectives.losses import Loss, td_loss
from rl_lightning.objectives.returns import td_targets
from rl_lightning.policies.actions import select
from rl_lightning.policies.policy import PolicySpec
from rl_lightning.policies.q_policy import QPolicy
from rl_lightning.training.engine import Workload
from rl_lightning.training.schedules import Schedule
from rl_lightning.training.target_sync import TargetNetworkSync


class DQNOptions(Options):
    fixed_on_resume = (*Options.fixed_on_resume, "buffer_size")

    learning_rate: Rate = 1e-3
    max_grad_norm: PositiveFloat | None = 10.0
    activation: ActivationName = "relu"
    normalize_observations: bool = False
    normalize_rewards: bool = False

    buffer_size: Count = 100_000
    """How many of the newest transitions each rank's replay keeps."""
    batch_size: Count = 64
    """Transitions in each update."""
    learning_starts: Steps = 1_000
    """Steps of uniformly random actions before the first update."""
    train_freq: Count = 4
    """Steps of each environment between two rounds of updates."""
    gradient_steps: Annotated[Whole, Field(ge=-1)] = 1
    """Updates in each round. -1 means one for each transition that the round collected."""
    target_update_interval: Count = 500
    """Steps between two syncs of the target network."""
    tau: Annotated[Share, Field(gt=0)] = 1.0
    """How far a sync moves the target network. 1 is a copy."""
    exploration_initial_eps: Share = 1.0
    """The chance of a random action at first."""
    exploration_final_eps: Share = 0.05
    """The chance of a random action in the end."""
    exploration_fraction: Share = 0.1
    """The share of the run over which the one falls to the other."""
    loss: Literal["huber", "mse"] = "huber"
    """The loss on TD errors: huber or mse."""

    @pydantic.model_validator(mode="after")
    def _check_batch(self) -> Self:
        if self.batch_size > self.buffer_size:
            raise ValueError(
                f"batch_size ({self.batch_size}) cannot exceed buffer_size ({self.buffer_size})"
            )
        return self


class DQNModule(RLModule):
    """Learns Q-values from replayed transitions. `DQNOptions` lists the options."""

    options_class = DQNOptions
    coefficient_names = ("gamma",)
    options: DQNOptions
    policy: QPolicy

    def __init__(self, env: Any = "CartPole-v1", **options: Any) -> None:
        super().__init__(env, **options)
        self.target = copy.deepcopy(self.policy).requires_grad_(False)
        self.target_sync = TargetNetworkSync(
            self.policy, self.target, self.options.target_update_interval, self.options.tau
        )
        self.epsilon = Schedule(
            self.options.exploration_initial_eps,
            self.options.exploration_final_eps,
            fraction=self.options.exploration_fraction,
        )

    def build_policy(self, spec: PolicySpec) -> QPolicy:
        if not isinstance(spec.action_space, spaces.Discrete):
            raise OptionError(
                f"DQN needs a Discrete action space, and this environment has {spec.action_space}. "
                "Use PPOModule, which also takes continuous and multi-part actions."
            )
        return QPolicy(dataclasses.replace(spec, epsilon=self.options.exploration_final_eps))

    def configure_callbacks(self) -> list[Callback]:
        return [*super().configure_callbacks(), self.target_sync]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.target.eval()
        return self

    def prepare_fit(self) -> None:
        if self.run_state.replay is None:
            example = blank_transitions(self.policy, 1)
            capacity = self.options.buffer_size
            self.run_state.replay = ReplayBuffer(capacity, example, self.trainer.num_devices)
        if self.options.learning_starts >= self.options.total_timesteps:
            say("Nothing will be learned, because learning_starts is not below total_timesteps.")

    @property
    def replay(self) -> ReplayBuffer:
        assert self.run_state.replay is not None
        return self.run_state.replay

    def train_dataloader(self) -> ReplayDataset:
        return ReplayDataset(
            self.stream,
            self.replay,
            self._exploration_noise,
            train_freq=self.options.train_freq,
            batch_size=self.options.batch_size,
        )

    def learn(self, rounds: Iterator[Round]) -> None:
        for batches in rounds:
            self.target_sync.on_steps_collected(self.progress)
            if self._is_warm():
                for batch in itertools.islice(batches, self._updates_per_round()):
                    self.update(batch)
            if self.session.block_is_full():
                break

    def loss(self, batch: Transitions[Tensor]) -> Loss:
        with torch.no_grad():
            targets = td_targets(
                self.policy.reward_scale(batch.rewards),
                self.target.best_q(batch.next_observations),
                batch.terminated,
                self.coefficients.gamma,
            )
        q_values = select(self.policy.q(batch.observations), batch.actions)
        diagnostics = {"q_value": q_values.mean() * self.policy.reward_scale.unit}
        return Loss(td_loss(q_values, targets, self.options.loss), diagnostics)

    def scheduled_values(self) -> dict[str, float]:
        epsilon = self.epsilon.at(self.num_timesteps / self.options.total_timesteps)
        return {**super().scheduled_values(), "epsilon": epsilon}

    def workload(self) -> Workload:
        options = self.options
        steps = options.total_timesteps / (self.n_envs * self.trainer.world_size)
        learning = max(0.0, 1 - options.learning_starts / options.total_timesteps)
        updates = learning * steps / options.train_freq * self._updates_per_round()
        return Workload(updates, steps, options.batch_size)

    def _exploration_noise(self, source: np.random.Generator, steps_of_round: range) -> np.ndarray:
        options, n_envs = self.options, self.n_envs
        first, stride = self.num_timesteps, n_envs * self.ranks.count
        epsilons = [
            1.0
            if step < options.learning_starts
            else self.epsilon.at(step / options.total_timesteps)
            for step in (first + taken * stride for taken in steps_of_round)
        ]
        return self.policy.draw_noise(
            source, (len(epsilons), n_envs), np.array(epsilons)[:, None, None]
        )

    def _is_warm(self) -> bool:
        if self.num_timesteps <= self.options.learning_starts:
            return False
        return all(self.ranks.gather(len(self.replay) >= self.options.batch_size))

    def _updates_per_round(self) -> int:
        steps = self.options.gradient_steps
        return self.options.train_freq * self.n_envs if steps == -1 else steps
