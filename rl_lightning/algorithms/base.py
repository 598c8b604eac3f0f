"""What the three algorithms share. An algorithm adds its policy, its data, `learn` and `loss`."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from lightning import Callback, LightningModule

from rl_lightning import seeding, user_code
from rl_lightning.algorithms.options import Options
from rl_lightning.checkpoints.file import PathLike, read_with_paths
from rl_lightning.checkpoints.trust import code_in_options, refuse_untrusted
from rl_lightning.envs.factory import evaluated_on
from rl_lightning.envs.source import EnvSource
from rl_lightning.errors import OptionError
from rl_lightning.experience.calls import LiveEnvs
from rl_lightning.experience.collector import Episode
from rl_lightning.experience.progress import Progress
from rl_lightning.experience.stream import ExperienceStream
from rl_lightning.objectives.losses import Loss
from rl_lightning.policies.encoders import has_only_large_images
from rl_lightning.policies.policy import NETWORK_OPTIONS, Policy, PolicySpec
from rl_lightning.ranks import Ranks
from rl_lightning.redaction import require_nothing_withheld, withheld
from rl_lightning.seeding import Purpose
from rl_lightning.training import host, lightning_internals, resume, subclassing
from rl_lightning.training.acceleration import Workload
from rl_lightning.training.evaluation import EvaluationDataset
from rl_lightning.training.fit import Fit
from rl_lightning.training.saving import forget_savers
from rl_lightning.training.schedules import Coefficients, as_function
from rl_lightning.training.session import Session
from rl_lightning.training.state import RunState
from rl_lightning.training.update import Update


class RLModule(LightningModule, ABC):
    options_class: ClassVar[type[Options]]
    coefficient_names: ClassVar[tuple[str, ...]] = ()
    """Options that `loss` reads as tensors, from `self.coefficients`."""
    adam_epsilon: ClassVar[float] = 1e-8
    plays_whole_episodes: ClassVar[bool] = False

    own_arguments: dict[str, Any] | None
    """The arguments of a subclass's own `__init__`, if it has one."""
    identity: dict[str, str]
    """Digests of the arguments that are Python objects, which tell one run's from another's."""

    def __init_subclass__(cls) -> None:
        subclassing.keep_essential_hooks(cls, RLModule)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        given = subclassing.own_arguments(cls, args, kwargs)
        require_nothing_withheld(given, "model")
        described = {
            key: user_code.describe_option(key, item) for key, item in (given or {}).items()
        }
        vars(module)["own_arguments"] = None if given is None else described
        vars(module)["identity"] = user_code.identify({"class_path": cls, **(given or {})})
        return module

    def __init__(self, env: Any = "CartPole-v1", **options: Any) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.options = self.options_class.parse(given := {"env": env, **options})
        require_nothing_withheld(dict(self.options), "model")
        self.identity = user_code.identify(dict(self.options)) | self.identity
        settings = {"seed_everything": seeding.settle_seed()}
        self.run_state = RunState(seeding.draw_seed(), settings)
        with seeding.globals_restored():
            self.env_source, self.eval_source = self._sources()
            self._suit_options_to_task(given)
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
        self.hparams.update(self.plain_options)
        self._hparams_initial = dict(self.hparams)  # What Lightning hands to the loggers.

        names = ("max_grad_norm", *self.coefficient_names)
        self.coefficients = Coefficients({name: getattr(self.options, name) for name in names})
        self._make_optimizer = self._optimizer_factory()
        self._rate_at = as_function(self.options.learning_rate)
        self.session: Any = None
        """The `Fit`, or other `Session`, that a Trainer is running."""

    # What an algorithm defines, besides `train_dataloader`.

    @abstractmethod
    def build_policy(self, spec: PolicySpec) -> Policy: ...

    @abstractmethod
    def learn(self, block: Any) -> None:
        """Calls `update` on batches made from one block of `train_dataloader`."""

    @abstractmethod
    def loss(self, batch: Any) -> Loss:
        """The loss of one batch, in plain PyTorch. The compiled path traces this very method."""

    @abstractmethod
    def workload(self) -> Workload: ...

    @abstractmethod
    def example_batch(self, rows: int) -> Any:
        """A batch of the shapes and types that `loss` takes, to compile against."""

    def prepare_fit(self) -> list[Callback]:
        """Allocates buffers, or refuses them, before the run has a folder. Returns callbacks."""
        return []

    def exploration_noise(self, source: np.random.Generator, timesteps: np.ndarray) -> np.ndarray:
        """Noise `[steps, environments, ...]` for acting when the run is at each of `timesteps`."""
        return self.policy.draw_noise(source, (len(timesteps), self.n_envs))

    def scheduled_values(self) -> dict[str, float]:
        """The present value of each setting that changes, for the curves."""
        return self.advance_schedules()

    # What algorithms and users call.

    def update(self, batch: Any) -> Update:
        """One gradient step on `loss(batch)`."""
        return self.session.learner.update(batch)

    def record(self, name: str, value: float) -> None:
        """Adds a value to the next point of the curve `train/<name>`."""
        self.session.curves.record(name, value)

    def current_learning_rate(self) -> float:
        return self._rate_at(self.num_timesteps / self.options.total_timesteps)

    def advance_schedules(self) -> dict[str, float]:
        """Sets `coefficients`, and returns the scheduled options' values.

        Experience is learned from as of the step at which it began, or the last would meet a rate
        of 0.
        """
        done = self.stream.began_at / self.options.total_timesteps
        values = self.coefficients.advance(done)
        if not isinstance(self.options.learning_rate, float):
            values["learning_rate"] = self._rate_at(done)
        return values

    @property
    def plain_options(self) -> dict[str, Any]:
        """The options, and a subclass's own arguments, as data."""
        return (self.own_arguments or {}) | self.options.to_data()

    @property
    def num_timesteps(self) -> int:
        return self.progress.timesteps

    @property
    def num_updates(self) -> int:
        return self.progress.updates

    @property
    def n_envs(self) -> int:
        return self.env_source.vector_size or self.options.n_envs

    @property
    def envs(self) -> LiveEnvs:
        """This rank's training environments, for a callback to reach into."""
        return LiveEnvs(lambda *call: self._running_session("envs").call_training_envs(*call))

    @property
    def eval_envs(self) -> LiveEnvs:
        return LiveEnvs(lambda *call: self._running_session("eval_envs").evaluation.call(*call))

    @property
    def run_folder(self) -> Path | None:
        return self.run_state.folder

    @property
    def progress(self) -> Progress:
        return self.run_state.progress

    @property
    def ranks(self) -> Ranks:
        return self.run_state.ranks

    @property
    def stream(self) -> ExperienceStream:
        assert self.run_state.stream is not None
        return self.run_state.stream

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
        saved = resume.arguments_not_given(checkpoint, options, checkpoint_path)
        if not trust:
            refuse_untrusted(code_in_options(saved), checkpoint_path)
        for name in options.keys() & {"env_kwargs", "eval_env_kwargs"}:
            if any(withheld(earlier := checkpoint["hyper_parameters"][name])):
                rest = {key: item for key, item in earlier.items() if not any(withheld(item))}
                options[name] = rest | options[name]  # Giving a secret again drops nothing else.
        module = cls(**saved, **options)
        resume.load_weights_and_counters(module, checkpoint, checkpoint_path)
        return module.to(map_location)

    # What Lightning calls.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "trainer" and value is not None:  # No hook runs before the limits are read.
            lightning_internals.lift_default_limit(value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy made during a run, as weight averaging makes one, leaves the run behind."""
        state = super().__getstate__()
        if self.session is not None:
            state.update(session=None, run_state=RunState(self.run_state.seed, {}))
        return state

    def configure_callbacks(self) -> list[Callback]:
        """The session installs its own callbacks, since their places in the list matter."""
        if self.session is None:
            self.session = (Fit if self.trainer.state.fn == "fit" else Session)(self)
            self.session.prepare()
        return []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.run_state.optimizer is None:  # A second Trainer goes on where the first stopped.
            own = set(self.policy.parameters())  # A frozen one may be thawed later.
            weights = [each for each in self.parameters() if each.requires_grad or each in own]
            rate = self.current_learning_rate()
            self.run_state.optimizer = self._make_optimizer(weights, lr=rate)
        return self.run_state.optimizer

    def training_step(self, block: Any, batch_idx: int) -> None:
        self.learn(block)
        self.session.finish_block()

    def val_dataloader(self) -> EvaluationDataset:
        return EvaluationDataset(lambda: self.session.play(Purpose.VALIDATION))

    def validation_step(self, episodes: list[Episode], batch_idx: int) -> None:
        self.session.report_validation(episodes)

    def test_dataloader(self) -> EvaluationDataset:
        return EvaluationDataset(lambda: self.session.play(Purpose.TEST))

    def test_step(self, episodes: list[Episode], batch_idx: int) -> None:
        self.session.report_test(episodes)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resume.add_run(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        lightning_internals.forget_loops(checkpoint)
        if not isinstance(self.session, Fit):  # Or a test would miss the callbacks that saved it.
            forget_savers(checkpoint)

    def _optimizer_factory(self) -> Callable[..., torch.optim.Optimizer]:
        if self.options.optimizer is None:
            return functools.partial(torch.optim.Adam, eps=self.adam_epsilon, fused=True)
        factory = user_code.resolve(self.options.optimizer)
        user_code.check_call(factory, "The init_args", "weights", lr=0)
        return factory

    def _sources(self) -> tuple[EnvSource, EnvSource]:
        """For training, and for evaluation."""
        options = self.options
        shared = options.wrappers, options.info_gatherings, options.n_workers
        source = EnvSource(options.env, options.env_kwargs, *shared)
        if options.eval_env in (None, options.env) and not options.eval_env_kwargs:
            return source, source
        env, kwargs = evaluated_on(dict(options))
        other = EnvSource(env, kwargs, *shared, "eval_env_kwargs")
        other.require_like(source, "eval_env")
        return source, other

    def _suit_options_to_task(self, given: dict[str, Any]) -> None:
        source = self.env_source
        given |= dict.fromkeys(source.normalizations, True)
        defaults = self.options.suited_defaults(large_images=has_only_large_images(source.layout))
        self.options = self.options_class.parse(given, **defaults)
        if "n_envs" not in given and (most := source.most_instances(self.n_envs)) < self.n_envs:
            self.options = self.options_class.parse(
                given, **defaults | self.options.defaults_with(most)
            )

    def _running_session(self, name: str) -> Session:
        if self.session is None:
            raise OptionError(f"{name} exist only while a Trainer runs. Use them from a callback.")
        return self.session
