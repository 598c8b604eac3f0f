"""One call of `Trainer.fit`: all that happens before, between and after an algorithm's blocks."""

import secrets
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning import LightningModule, Trainer

from rl_lightning import seeding
from rl_lightning.checkpoints.file import SECTION, read_checkpoint
from rl_lightning.checkpoints.policy import policy_weights
from rl_lightning.console import say
from rl_lightning.errors import EnvError, OptionError
from rl_lightning.experience.collector import Episode
from rl_lightning.experience.stream import ExperienceStream, LearningSignal
from rl_lightning.memory import require_memory
from rl_lightning.policies.networks import TRAINING_BYTES_PER_UNIT
from rl_lightning.training import lightning_internals, resume, summary, trainer_setup
from rl_lightning.training.clips import ClipWriter
from rl_lightning.training.curves import CurveWriter
from rl_lightning.training.environments import TrainingEnvs
from rl_lightning.training.learner import Learner
from rl_lightning.training.pacing import Pacing, default_eval_freq, default_log_freq
from rl_lightning.training.run_folder import RunFolder, folder_of
from rl_lightning.training.saving import RunCheckpoints
from rl_lightning.training.session import Session
from rl_lightning.training.stopping import BlockEnd

if TYPE_CHECKING:
    from rl_lightning.algorithms.base import RLModule

_MAX_BLOCK_STEPS = 500
"""Of each environment, in a block that the algorithm can end when it likes."""
_EARLY = 10.0
"""A run that fails within this many seconds, with no checkpoint, leaves no folder."""


class Fit(Session):
    def __init__(self, module: "RLModule") -> None:
        super().__init__(module)
        options = module.options
        self.progress = self.state.progress
        longest = options.n_eval_episodes * (module.eval_source.time_limit or 0)
        self.pacing = Pacing(
            self.progress,
            options.total_timesteps,
            options.total_episodes,
            options.reward_threshold,
            epoch_steps=options.eval_freq or default_eval_freq(options.total_timesteps, longest),
            log_freq=options.log_freq or default_log_freq(options.total_timesteps),
            evaluates=options.eval_freq != 0 and self.trainer.limit_val_batches != 0,
        )
        self.curves = CurveWriter(module, self.state.curves, self.progress)
        self.learner: Learner
        self._has_started = False
        self._block_end = BlockEnd()
        self._folder: RunFolder | None = None
        self._clips: ClipWriter | None = None
        self._changes: dict[str, Any] = {}
        self._scores_differently = False
        self._alone = ""
        self._resumed_at: int | None = None
        self._generators: dict[str, Any] | None = None
        self._began = time.monotonic()

    # Before the first block, in the order in which it happens.

    def prepare(self) -> None:
        super().prepare()
        module, trainer = self.module, self.trainer
        self._check_task()
        if module.options.init_from and not self.checkpoint_path and not self.progress.timesteps:
            donor = read_checkpoint(module.options.init_from)
            resume.check_same_network(module, donor, module.options.init_from)
            module.policy.load_state_dict(policy_weights(donor))
        own_callbacks = module.prepare_fit()
        if module.options.video_freq and trainer.is_global_zero and not trainer.fast_dev_run:
            self._clips = ClipWriter(module)
            self.cleanup.callback(self._clips.close)

        self.cleanup.enter_context(
            lightning_internals.paced_by_steps(trainer, self.pacing.evaluation_due)
        )
        self.cleanup.enter_context(
            lightning_internals.before_each_stop_check(
                trainer, lambda: self._block_end.agree(trainer, self.state.ranks)
            )
        )
        self.state.settings.setdefault("trainer", trainer_setup.settings_that_matter(trainer))
        saves = trainer.checkpoint_callbacks and not trainer.fast_dev_run
        savers = [RunCheckpoints(self.pacing, self._scores_differently)] if saves else []
        trainer_setup.install_callbacks(trainer, [*own_callbacks, self._block_end, *savers])
        if trainer.is_global_zero and (savers or trainer.loggers) and not trainer.fast_dev_run:
            earlier = self.state.folder
            if self.pacing.finished and not self.checkpoint_path and earlier and earlier.is_dir():
                self._own(RunFolder.reopen(earlier))  # A new one would stay empty.
            if self._folder is None:
                self._own(RunFolder.create(trainer, self.state.run_id))
            assert self._folder is not None
            if self._folder.is_new or not self.state.run_id:
                self.state.run_id = secrets.token_hex(8)
            self._folder.direct_loggers(trainer, self._resumed_at)
            self._folder.label(self.state.run_id, resume.run_config(module), module.identity)

    def _check_task(self) -> None:
        """Environments are tried now, while none of the run's own are open."""
        module = self.module
        source, rows = module.env_source, module.workload().rows
        size = TRAINING_BYTES_PER_UNIT * rows * sum(module.policy.hidden_sizes)
        require_memory(size, f"An update of {rows:,} rows", "Lower batch_size or net_arch.")
        with seeding.globals_restored():
            source.require_instances(module.n_envs)
            if self.pacing.evaluates or module.options.video_freq or self.trainer.world_size > 1:
                self._alone = source.habits.alone
            if self.pacing.evaluates and (self._alone or module.options.n_eval_episodes > 1):
                _ = module.eval_source.habits
            if self.pacing.evaluates and not self._alone and module.eval_source is not source:
                module.eval_source.disturbs_training = source.is_changed_by(module.eval_source)
        if self._alone and module.options.video_freq:
            raise OptionError(f"video_freq needs an environment of its own, but {self._alone}.")

    def check_checkpoint(self, path: Path) -> None:
        checkpoint = read_checkpoint(path)
        resume.check_resumable(self.module, checkpoint, path)
        section = checkpoint[SECTION]
        self._changes = resume.changed_options(self.module, checkpoint)
        self._scores_differently = resume.scores_differently(self._changes)
        self.state.settings["seed_everything"] = section["settings"].get("seed_everything")
        self.state.run_id = ""
        if self.trainer.is_global_zero and (folder := folder_of(path, section)):
            self._own(RunFolder.reopen(folder))
            self.state.run_id = section["run_id"]
            # Until the lock was ours, another process could have saved again.
            self._resumed_at = read_checkpoint(path)[SECTION]["progress"]["timesteps"]
            self.trainer.enable_autolog_hparams = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        state, options = self.state, self.module.options
        state.folder = state.ranks.gather(self._folder.path if self._folder else None)[0]
        if state.stream is None or self.checkpoint_path:
            gamma = options.gamma if options.normalize_rewards else None
            signal = LearningSignal(gamma, options.clip_rewards, options.terminal_on_life_loss)
            policy, n_envs = self.module.policy, self.module.n_envs
            state.stream = ExperienceStream(
                policy,
                n_envs,
                state.seed,
                state.ranks,
                self.progress,
                signal,
                self.module.exploration_noise,
            )
        state.stream.ranks = state.ranks

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        assert self.checkpoint_path is not None
        self._generators = resume.restore_run(self.module, checkpoint, self.checkpoint_path)
        if self._scores_differently and not self.pacing.budget_spent:
            self.progress.best_evaluation = self.progress.last_evaluation = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, state = self.module, self.state
        if not self.checkpoint_path:
            self.progress.scheduled_rates = [
                each["lr"] for each in trainer.optimizers[0].param_groups
            ]
        if not self.checkpoint_path and (state.ranks.index or not self.progress.timesteps):
            # Each rank gets its own, and nothing that was drawn since the module was built counts.
            own = seeding.stream(state.seed, seeding.Purpose.GLOBAL, state.ranks.index)
            seeding.seed_host_globals(own)
        self._training = TrainingEnvs(
            module.env_source, state, whole_episodes=module.plays_whole_episodes
        )
        self.cleanup.callback(module.stream.detach)
        lightning_internals.set_step_counters(trainer, self.progress)
        lightning_internals.set_epoch(trainer, self.progress.epochs)
        if self.pacing.finished and not self.pacing.evaluation_due():
            cure = "reward_threshold" if self.pacing.solved else "total_timesteps or total_episodes"
            say(f"This run has already finished. To train on, raise {cure}.")
            trainer.should_stop = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._has_started:
            self._has_started = True
            self._start_training()
        self.curves.restart_clock()

    def _start_training(self) -> None:
        module, ranks = self.module, self.state.ranks
        assert self._training is not None
        self._block_began = self.progress.timesteps
        recoveries = ranks.gather(self._training.open())
        say(summary.opening(module, self._changes, recoveries, self._alone))
        self.learner = Learner(module, self.curves)
        self.cleanup.callback(self.learner.engine.close)
        if "learning_rate" in self._changes:
            self.learner.set_learning_rate(module.current_learning_rate())

        if self._generators is not None:
            seeding.restore_global_state(self._generators, module.device)
        if self.pacing.evaluation_due():  # The checkpoint fell between a block and its evaluation.
            lightning_internals.validate_now(self.trainer)

    # Between blocks.

    def block_is_full(self) -> bool:
        """For an algorithm that can end its block after any round."""
        all_envs = self.module.n_envs * self.state.ranks.count
        is_long = self.progress.timesteps - self._block_began >= _MAX_BLOCK_STEPS * all_envs
        at_step_limit = 0 <= self.trainer.max_steps <= self.progress.updates
        return self.pacing.log_due or at_step_limit or is_long

    def finish_block(self) -> None:
        trainer, progress, stream = self.trainer, self.progress, self.module.stream
        self.curves.add_block(*self.learner.take_reports(), stream.episodes)
        stream.episodes = []
        lightning_internals.open_log_gate(trainer, self.pacing.log_due)
        if self.pacing.log_due:
            settings = self.module.scheduled_values()
            self.curves.log_point({**settings, "learning_rate": self.learner.learning_rate})
        if self.pacing.epoch_over or trainer.fast_dev_run:
            progress.epoch_ended_at = progress.timesteps
            progress.epochs += 1
            lightning_internals.end_epoch(trainer)
        trainer.should_stop |= self.pacing.finished
        lightning_internals.set_step_counters(trainer, progress)
        self.state.settled_at = stream.collector.total_steps
        self._write_clip_if_due()
        self._block_began = progress.timesteps

    def _write_clip_if_due(self) -> None:
        interval = self.module.options.video_freq
        if self._clips and self.progress.multiples_since(self._block_began, interval):
            began = time.perf_counter()
            self._clips.write()
            self.curves.discount(time.perf_counter() - began)

    def report_validation(self, episodes: list[Episode]) -> None:
        super().report_validation(episodes)
        self.progress.count_evaluation(statistics.fmean(episode.score for episode in episodes))
        self.trainer.should_stop |= self.pacing.finished

    # After the last block.

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        try:
            self.module.stream.collector.remember()  # For a later save, or a second Trainer.
        finally:
            super().teardown(trainer, pl_module, stage)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        unseen = sorted(set(self.module.options.info_keys) - self.curves.info_keys_seen)
        if unseen and self._has_started:
            say(f"info_keys that were never in info: {', '.join(unseen)}.")
        seconds = time.monotonic() - self._began
        say(summary.closing(self.module, self.pacing, seconds, self._block_end.signal))
        if self._block_end.signal is not None:
            trainer.strategy.barrier()
            raise SystemExit(128 + self._block_end.signal)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        is_early_fault = isinstance(exception, EnvError) and time.monotonic() - self._began < _EARLY
        if self._folder and (is_early_fault or not self.progress.logged_at):
            self._folder.discard_if_unused(trainer)
        super().on_exception(trainer, pl_module, exception)

    def _own(self, folder: RunFolder) -> None:
        self._folder = folder
        self.cleanup.callback(folder.release)
