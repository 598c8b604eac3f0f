"""One call of a Trainer on a module: its ranks, its threads and its evaluations."""

import contextlib
import functools
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.strategies import DDPStrategy

from rl_lightning import seeding
from rl_lightning.checkpoints.file import read_checkpoint
from rl_lightning.console import say
from rl_lightning.envs.layers import Call
from rl_lightning.errors import OptionError
from rl_lightning.experience.calls import CallLog
from rl_lightning.experience.collector import Episode, evaluation_limit
from rl_lightning.ranks import Ranks
from rl_lightning.training import host, lightning_internals, resume, trainer_setup
from rl_lightning.training.acceleration import is_small
from rl_lightning.training.curves import episode_figures
from rl_lightning.training.environments import EvaluationEnvs, TrainingEnvs
from rl_lightning.training.evaluation import Evaluator, Score
from rl_lightning.training.progress_bar import StepProgressBar
from rl_lightning.training.saving import install_checkpoint_io

if TYPE_CHECKING:
    from rl_lightning.algorithms.base import RLModule


class Session(Callback):
    """All that `test` and `validate` need. `Fit` adds training."""

    def __init__(self, module: "RLModule") -> None:
        self.module = module
        self.trainer: Any = module.trainer  # Its settings are attributes that it does not declare.
        self.state = module.run_state
        self.cleanup = contextlib.ExitStack()
        self._training: TrainingEnvs | None = None

    def prepare(self) -> None:
        """Runs before the Trainer has written or loaded anything."""
        trainer = self.trainer
        if isinstance(trainer.strategy, DDPStrategy):  # A spawned process thinks that it is rank 0.
            trainer.strategy.set_world_ranks()
        others = [callback for callback in trainer.callbacks if not isinstance(callback, Session)]
        trainer.callbacks = [self, *others]
        for index, callback in enumerate(trainer.callbacks):
            if type(callback) in (RichProgressBar, TQDMProgressBar):  # They would count batches.
                trainer.callbacks[index] = StepProgressBar()
        self.cleanup.callback(setattr, self.module, "session", None)
        self.cleanup.enter_context(lightning_internals.without_own_deprecations())

        self.module.policy.eval()  # Only the loss runs in training mode.
        install_checkpoint_io(trainer)
        trainer_setup.check_settings(trainer)
        if is_small(self.module.policy, self.module.workload()):
            self.cleanup.enter_context(host.threads(1))
        else:
            self.cleanup.enter_context(host.freed_memory_kept())
        self.cleanup.enter_context(host.old_objects_frozen())
        for source in {self.module.env_source, self.module.eval_source}:
            self.cleanup.enter_context(source.pinned())
        self.checkpoint_path = lightning_internals.checkpoint_to_load()
        if self.checkpoint_path is not None:
            self.check_checkpoint(self.checkpoint_path)

    def check_checkpoint(self, path: Path) -> None:
        resume.check_same_network(self.module, read_checkpoint(path), path)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.state.ranks = Ranks(trainer.global_rank, trainer.world_size)
        layout = self.module.policy.layout
        self.state.seed, layout.origins = self.state.ranks.gather(
            (self.state.seed, layout.origins)
        )[0]

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lightning_internals.set_step_counters(trainer, self.state.progress)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.cleanup.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if not isinstance(exception, SystemExit):
            lightning_internals.kill_launched_ranks(trainer)
        self.cleanup.close()

    def play(self, purpose: seeding.Purpose) -> list[Episode]:
        """A run's evaluations all start alike, so that lucky starts cannot decide the best."""
        source = seeding.stream(self.state.seed, purpose, self.state.ranks.index)
        return self._evaluator.play(source)

    def call_training_envs(self, call: Call, may_change: bool) -> list[Any]:
        if self._training is None:
            raise OptionError("envs exist only in a fit, from the hook on_fit_start on.")
        return self._training.call(call, may_change)

    @functools.cached_property
    def evaluation(self) -> EvaluationEnvs:
        module = self.module
        size = max(1, min(module.options.n_eval_envs, self._evaluation_share))
        # A test scores the task as it was handed over.
        calls = self.state.evaluation_calls if self.trainer.state.fn == "fit" else CallLog()
        envs = EvaluationEnvs(
            module.eval_source, module.policy.layout, size, calls, lambda: self._training
        )
        self.cleanup.callback(envs.close)
        return envs

    def report_validation(self, episodes: list[Episode]) -> None:
        self._log_episodes("eval", episodes)

    def report_test(self, episodes: list[Episode]) -> None:
        score = Score.of([episode.score for episode in episodes])
        spread = {"episode_return_std": score.deviation, "episode_return_ci95": score.margin}
        self._log_episodes("test", episodes, **spread)
        say(str(score))
        for key, how in self.module.options.info_gatherings.items():
            values = [episode.report[key] for episode in episodes if key in episode.report]
            found = (
                f"mean {statistics.fmean(values):.6g} over {len(values)} episode(s)"
                if values
                else "never in info"
            )
            say(f"{key} ({how} of each episode): {found}")

    def _log_episodes(self, prefix: str, episodes: list[Episode], **more: float) -> None:
        figures = {tag: mean for tag, (mean, _) in episode_figures(prefix, episodes).items()}
        figures |= {f"{prefix}/{name}": value for name, value in more.items()}
        self.module.log_dict(figures, batch_size=len(episodes), sync_dist=True)

    @functools.cached_property
    def _evaluation_share(self) -> int:
        """Instances that run through one series of episodes would repeat it on every rank."""
        episodes, trainer = self.module.options.n_eval_episodes, self.trainer
        with seeding.globals_restored():
            is_series = episodes > 1 and self.module.eval_source.habits.carries_on
        if is_series:
            return episodes if trainer.is_global_zero else 0
        return len(range(trainer.global_rank, episodes, trainer.world_size))

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        module, options = self.module, self.module.options
        time_limit = module.eval_source.time_limit
        return Evaluator(
            module.policy,
            self.evaluation,
            self.state.ranks,
            share=self._evaluation_share,
            greedy=options.eval_deterministic,
            step_limit=evaluation_limit(options.max_eval_episode_steps, time_limit),
            may_trace=options.compile is not False,
        )
