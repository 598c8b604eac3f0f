"""The base class of every algorithm."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from lightning import Callback, LightningModule
from torch import Tensor

from rl_lightning import seeding, user_code
from rl_lightning.checkpoints.description import (
    Description,
    arguments_not_given,
    check_same_network,
)
from rl_lightning.checkpoints.file import SECTION, PathLike, read_with_paths
from rl_lightning.checkpoints.trust import code_in_options, refuse_untrusted
from rl_lightning.errors import OptionError
from rl_lightning.experience.batches import to_device
from rl_lightning.experience.calls import LiveEnvs
from rl_lightning.experience.datasets import ExperienceDataset
from rl_lightning.experience.progress import Progress
from rl_lightning.experience.replay import ReplayBuffer
from rl_lightning.experience.stream import ExperienceStream
from rl_lightning.objectives.losses import Loss
from rl_lightning.policies.policy import NETWORK_OPTIONS, Policy, PolicySpec
from rl_lightning.redaction import given_again, require_nothing_withheld
from rl_lightning.seeding import Purpose
from rl_lightning.training import host, lightning_internals
from rl_lightning.training.evaluation import Episodes, EvaluationDataset
from rl_lightning.training.options import Options
from rl_lightning.training.run import RunState
from rl_lightning.training.session import Algorithm, Session
from rl_lightning.training.setup import session_of
from rl_lightning.training.task import open_task
from rl_lightning.updates.objective import Objective, OptimizerFactory, Update
from rl_lightning.updates.schedules import Coefficients, as_function


class RLModule(LightningModule, ABC):
    """An algorithm defines its policy, its dataset, `learn`, and `loss` or `objectives`."""

    options_class: ClassVar[type[Options]] = Options
    coefficient_names: ClassVar[tuple[str, ...]] = ()
    """Options that a loss reads as tensors from `self.coefficients`, where schedules move them."""
    adam_epsilon: ClassVar[float] = 1e-8

    _arguments: dict[str, Any] | None
    """Those of a subclass's own `__init__`, if it has one. Only they can build it again."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["_arguments"] = user_code.own_arguments(cls, args, kwargs, "env")
        return module

    def __init__(self, env: Any = "CartPole-v1", **options: Any) -> None:
        super().__init__()
        self.automatic_optimization = False
        settings = {"seed_everything": seeding.settle_seed()}
        self.run_state = RunState(seeding.draw_seed(), settings)
        self._session: Session | None = None
        chosen = self.options_class.parse(given := {"env": env, **options})
        own = self._arguments or {}
        require_nothing_withheld(own | dict(chosen), "model")
        self._identity = user_code.identify({**dict(chosen), "class_path": type(self), **own})
        self._arguments = self._arguments and chosen.describe(own)
        self.options, self.env_source, self.eval_source = open_task(chosen, given)
        spec = PolicySpec(
            observation_space=self.env_source.observation_space,
            action_space=self.env_source.action_space,
            masked=self.env_source.layout.masked,
            **{name: getattr(self.options, name) for name in NETWORK_OPTIONS},
        )
        with host.threads(1):  # Orthogonal weights round differently on each number of threads.
            self.policy = self.build_policy(spec).eval()
        if self.options.normalize_observations:
            self.policy.layout.origins = self.env_source.layout.origins
        self.hparams.update(self.description.options)
        self.coefficients = Coefficients(
            {n: getattr(self.options, n) for n in self.coefficient_names}
        )
        self._make_optimizer = self._optimizer_factory()
        self._rate_at = as_function(self.options.learning_rate)

    # What an algorithm defines.

    @abstractmethod
    def build_policy(self, spec: PolicySpec) -> Policy:
        """`spec` has the environment's spaces, and the options that shape a network."""

    @abstractmethod
    def train_dataloader(self) -> ExperienceDataset[Any]:
        """A dataset over `self.stream`."""

    @abstractmethod
    def learn(self, block: Any) -> None:
        """Calls `update` on batches made from one block of that dataset."""

    def loss(self, batch: Any) -> Loss | Tensor:
        """Of one batch, in plain PyTorch. The compiled path traces this very method."""
        raise NotImplementedError(f"{type(self).__name__} must define loss or objectives.")

    def objectives(self) -> dict[str, Objective]:
        """By name. The first one's updates are those that count. The default is `loss` alone."""
        own = set(self.policy.parameters())  # A frozen one may be thawed later.
        weights = [each for each in self.parameters() if each.requires_grad or each in own]
        return {"loss": Objective(lambda batch: self.loss(batch), weights)}

    def own_callbacks(self) -> list[Callback]:
        """Those that the algorithm needs. `configure_callbacks` is left to its users."""
        return []

    def exploration_noise(self, source: np.random.Generator, timesteps: np.ndarray) -> np.ndarray:
        """Noise `[steps, environments, ...]` for acting when the run is at each of `timesteps`."""
        return self.policy.draw_noise(source, (len(timesteps), self.n_envs))

    def scheduled_values(self) -> dict[str, float]:
        """The present value of each setting that changes, for the curves."""
        return self.advance_schedules()

    # What algorithms and users call.

    def update(self, batch: Any, objective: str | None = None) -> Update:
        """One gradient step on an objective's loss of `batch`; by default, on the first's."""
        return self._running("update").learner.update(batch, objective)

    def record(self, name: str, value: float) -> None:
        """Adds a value to the next point of the curve `train/<name>`."""
        self._running("record").learner.recorded.append((name, float(value), 1))

    def normal(self, *shape: int) -> Tensor:
        """Standard normal noise from the run's own stream. A loss takes it in its batch."""
        noise = self.stream.shuffling.standard_normal(shape, np.float32)
        return to_device(torch.from_numpy(noise), self.device)

    def current_learning_rate(self) -> float:
        return self._rate_at(self.num_timesteps / self.options.total_timesteps)

    def advance_schedules(self) -> dict[str, float]:
        """Sets `coefficients`, and returns the scheduled options' values.

        They are those of the step at which the newest experience began, or the last would meet a
        rate of 0.
        """
        done = self.stream.began_at / self.options.total_timesteps
        values = self.coefficients.advance(done)
        if not isinstance(self.options.learning_rate, float):
            values["learning_rate"] = self._rate_at(done)
        return values

    @property
    def num_timesteps(self) -> int:
        self.run_state.watch.reads["timesteps"] = progress = self.run_state.progress
        return progress.timesteps

    @property
    def num_updates(self) -> int:
        return self.progress.updates

    @property
    def progress(self) -> Progress:
        self.run_state.watch.reads["updates"] = progress = self.run_state.progress
        return progress

    @property
    def n_envs(self) -> int:
        return self.env_source.vector_size or self.options.n_envs

    @property
    def envs(self) -> LiveEnvs:
        """This rank's training environments, for a callback to reach into."""
        return LiveEnvs(lambda *call: self._running("envs").open_envs().call(*call))

    @property
    def eval_envs(self) -> LiveEnvs:
        return LiveEnvs(lambda *call: self._running("eval_envs").evaluator.envs.call(*call))

    @property
    def run_folder(self) -> Path | None:
        return self.run_state.folder

    @property
    def stream(self) -> ExperienceStream:
        """The run's experience, for a dataset to draw on."""
        assert self.run_state.stream is not None, "There is a stream only once a fit has begun."
        return self.run_state.stream

    @property
    def replay(self) -> ReplayBuffer:
        assert self.stream.replay is not None, "Only a ReplayDataset has a replay."
        return self.stream.replay

    @property
    def dataset(self) -> Any:
        """What `train_dataloader` gave this fit."""
        return self._running("dataset").dataset

    @property
    def description(self) -> Description:
        return Description(
            user_code.class_path(type(self)),
            self.algorithm_name(),
            (self._arguments or {}) | self.options.to_data(),
            self._arguments,
            self._identity,
            self.options.fixed_on_resume,
            self.policy,
            self.env_source.normalizations,
        )

    @classmethod
    def algorithm_name(cls) -> str:
        """A subclass of an algorithm shares its name, and its checkpoints."""
        return next(kind for kind in cls.__mro__[::-1] if RLModule in kind.__bases__).__name__

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: PathLike,
        map_location: Any = "cpu",
        trust: bool = False,
        **options: Any,
    ) -> Self:
        """The module with its saved weights and counters. `options` replace saved ones.

        It builds an environment, so the user's own `module:Id` needs `trust=True`.
        """
        checkpoint = read_with_paths(checkpoint_path)
        saved = arguments_not_given(checkpoint, options, checkpoint_path)
        if not trust:
            refuse_untrusted(code_in_options(saved), checkpoint_path)
        module = cls(**saved, **given_again(options, checkpoint["hyper_parameters"]))
        check_same_network(module.description, checkpoint, checkpoint_path)
        module.load_state_dict(checkpoint["state_dict"])
        vars(module.progress).update(checkpoint[SECTION]["progress"])
        return module.to(map_location)

    # What Lightning calls.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "trainer" and value is not None:  # The first thing that each of its calls does.
            lightning_internals.enclose_next_call(value, self._in_session)

    def __getstate__(self) -> dict[str, Any]:
        """A copy made during a run, as weight averaging makes one, leaves the run behind."""
        state = super().__getstate__()
        if self._session is not None:
            state.update(_session=None, run_state=RunState(self.run_state.seed, {}))
        return state

    def configure_optimizers(self) -> Any:
        optimizers, rate = self.run_state.optimizers, self.current_learning_rate()
        if not optimizers:  # A second Trainer goes on where the first stopped.
            for objective in self.objectives().values():
                make = objective.optimizer or self._make_optimizer
                optimizers.append(make(list(objective.weights), lr=rate))
        return optimizers[0] if len(optimizers) == 1 else list(optimizers)

    def training_step(self, block: Any, batch_idx: int) -> None:
        self.learn(block)

    def val_dataloader(self) -> EvaluationDataset:
        return EvaluationDataset(lambda: self._running("Evaluation").evaluator, Purpose.VALIDATION)

    def test_dataloader(self) -> EvaluationDataset:
        return EvaluationDataset(lambda: self._running("Evaluation").evaluator, Purpose.TEST)

    predict_dataloader = test_dataloader

    def validation_step(self, episodes: Episodes, batch_idx: int) -> None:
        """The dataset has played the episodes, and the run's callbacks report them."""

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Greedy actions for a batch of observations. With no data, the episodes of a test."""
        return list(batch) if isinstance(batch, Episodes) else self.policy.predict(batch)

    @contextlib.contextmanager
    def _in_session(self, ckpt_path: PathLike | None) -> Iterator[None]:
        algorithm = Algorithm(*(getattr(self, name) for name in Algorithm._fields))
        try:
            with session_of(self.trainer, algorithm, self.run_state, ckpt_path) as self._session:
                yield
        finally:
            self._session = None

    def _running(self, name: str) -> Session:
        if self._session is None:
            raise OptionError(f"{name} is there only while a Trainer runs, as in a callback.")
        return self._session

    def _optimizer_factory(self) -> OptimizerFactory:
        if self.options.optimizer is None:
            return functools.partial(torch.optim.Adam, eps=self.adam_epsilon, fused=True)
        factory = user_code.resolve(self.options.optimizer)
        user_code.check_call(factory, "The init_args", "weights", lr=0)
        return factory
