"""The options of the algorithms that learn from a replay, and the dataset that they describe."""

import functools
from typing import Annotated, Any

import torch
from gymnasium.vector import VectorEnv
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from rl_lightning import user_code
from rl_lightning.envs.goals import Judge, require_goal_environment
from rl_lightning.experience.batches import to_device
from rl_lightning.experience.datasets import ReplayDataset
from rl_lightning.experience.stream import ExperienceStream
from rl_lightning.training.options import Count, Options, Share, Steps, Whole

UpdateCount = Annotated[Whole, Field(ge=-1)]
Lookahead = Annotated[Count, Field(le=1000)]
_LAST_HALVING = 30  # Denormal numbers, which slow a CPU, would follow.


class ReplayOptions(Options):
    fixed_on_resume = (*Options.fixed_on_resume, "buffer_size", "hindsight")

    buffer_size: Count = 100_000
    """How many of the newest transitions each rank's replay keeps."""
    batch_size: Count = 128
    """Transitions in each update."""
    learning_starts: Steps = 1_000
    """Steps before the first update. Their actions are random, or those of a clone."""
    train_freq: Count = 4
    """Steps of each environment between two rounds of updates."""
    gradient_steps: UpdateCount = 1
    """Updates in each round. -1 means one for each transition that the round collected."""
    n_steps: Lookahead = 3
    """Real rewards in each target, before it falls back on the target network."""
    hindsight: bool = False
    """In a goal environment, also learn from each step as if a later state had been the goal."""
    n_sampled_goal: Count = 4
    """Rows with such a goal, for each row with the real one."""
    demonstration_share: Annotated[Share, Field(lt=1)] = 0.25
    """The share of each batch that comes from `demonstrations`, if there are any."""
    imitation_coef: NonNegativeFloat = 0.1
    """How hard the policy is pulled towards the demonstrations' actions at first."""
    imitation_half_life: Count = 500
    """Updates over which that pull halves."""

    @property
    def training_wrappers(self) -> list[user_code.Part]:
        if not self.hindsight:
            return self.wrappers
        if isinstance(self.env, VectorEnv):
            require_goal_environment(self.env)
        return [*self.wrappers, functools.partial(Judge, steps=self.train_freq)]

    def dataset(self, stream: ExperienceStream, **more: Any) -> ReplayDataset:
        return ReplayDataset(
            stream,
            buffer_size=self.buffer_size,
            batch_size=self.batch_size,
            gamma=self.gamma,
            learning_starts=self.learning_starts,
            train_freq=self.train_freq,
            gradient_steps=self.gradient_steps,
            n_steps=self.n_steps,
            hindsight_share=1 - 1 / (1 + self.n_sampled_goal) if self.hindsight else None,
            demonstration_share=self.demonstration_share,
            **more,
        )

    def imitation_weights(self, dataset: ReplayDataset) -> Tensor:
        """For each row of a sample. They fade, so that the agent can outgrow its teacher."""
        weights, shown = torch.zeros(self.batch_size), dataset.shown_rows
        halvings = dataset.stream.progress.updates / self.imitation_half_life
        weights[-shown:] = 0.5**halvings * self.imitation_coef / shown * (halvings < _LAST_HALVING)
        return to_device(weights, dataset.stream.policy.device)
