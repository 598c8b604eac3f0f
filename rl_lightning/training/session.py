"""What an algorithm hands to one call of a Trainer, and what that call's callbacks share."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from lightning import Callback, LightningModule, Trainer
from torch import nn

from rl_lightning.checkpoints.description import Changes, Description
from rl_lightning.compiling.choice import Workload
from rl_lightning.envs.source import EnvSource
from rl_lightning.errors import OptionError
from rl_lightning.experience.collector import Recovery
from rl_lightning.experience.datasets import ExperienceDataset
from rl_lightning.experience.noise import Draw
from rl_lightning.policies.policy import Policy
from rl_lightning.training.environments import TrainingEnvs
from rl_lightning.training.evaluation import Evaluator
from rl_lightning.training.options import Options
from rl_lightning.training.pacing import Pacing
from rl_lightning.training.run import RunState
from rl_lightning.updates.learner import Learner
from rl_lightning.updates.objective import Objective


class Algorithm(NamedTuple):
    """The fields are `RLModule`'s attributes and methods of the same names."""

    options: Options
    description: Description
    policy: Policy
    env_source: EnvSource
    eval_source: EnvSource
    n_envs: int
    modules: Callable[[], Iterable[nn.Module]]
    state_dict: Callable[[], dict[str, Any]]
    train_dataloader: Callable[[], ExperienceDataset[Any]]
    exploration_noise: Draw
    objectives: Callable[[], Mapping[str, Objective]]
    own_callbacks: Callable[[], list[Callback]]
    current_learning_rate: Callable[[], float]
    advance_schedules: Callable[[], dict[str, float]]
    scheduled_values: Callable[[], dict[str, float]]


@dataclasses.dataclass
class Session:
    algorithm: Algorithm
    run: RunState
    pacing: Pacing
    cleanup: contextlib.ExitStack
    ckpt_path: str | None
    changes: Changes = dataclasses.field(default_factory=dict)
    """The options that differ from those of the checkpoint that a fit resumes."""
    recoveries: list[Recovery] = dataclasses.field(default_factory=list)
    """Of each rank's environments."""
    alone: str = ""
    """Why the task allows only one instance, if so."""
    idle_seconds: float = 0.0
    """Spent between blocks on things that are not training."""
    signal: int | None = None
    """The signal that stopped the run, on any rank."""
    training_envs: TrainingEnvs | None = None
    evaluator: Evaluator = dataclasses.field(init=False)
    dataset: ExperienceDataset[Any] = dataclasses.field(init=False)
    workload: Workload = dataclasses.field(init=False)
    learner: Learner = dataclasses.field(init=False)

    def open_envs(self) -> TrainingEnvs:
        if self.training_envs is None:
            raise OptionError("envs exist only in a fit, from the hook on_fit_start on.")
        return self.training_envs


class SessionCallback(Callback):
    def __init__(self, session: Session) -> None:
        self.session = session
        self.algorithm, self.run = session.algorithm, session.run
        self.options, self.progress = session.algorithm.options, session.run.progress
        self.has_begun = False

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Just before the first block, when every callback has had its `on_train_start`."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.has_begun:
            self.has_begun = True
            self.begin(trainer, pl_module)
