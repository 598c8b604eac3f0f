"""One call of `Trainer.fit`: all that happens before, between and after an algorithm's blocks."""

import math
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ModelSummary, RichModelSummary
from lightning.pytorch.utilities.seed import isolate_rng

from rl_lightning import seeding
from rl_lightning.checkpoints.file import SECTION, read_checkpoint
from rl_lightning.checkpoints.policy import policy_weights
from rl_lightning.console import say
from rl_lightning.errors import DivergenceError, EnvError, OptionError
from rl_lightning.experience.collector import Episode
from rl_lightning.experience.stream import ExperienceStream
from rl_lightning.training import lightning_internals, resume, summary
from rl_lightning.training.curves import episode_figures
from rl_lightning.training.engine import Engine
from rl_lightning.training.pacing import Pacing, default_eval_freq, default_log_freq
from rl_lightning.training.run_folder import RunFolder, folder_of
from rl_lightning.training.saving import RunCheckpoints
from rl_lightning.training.schedules import as_function
from rl_lightning.training.session import NO_SPARE_ENVS, Session
from rl_lightning.training.stopping import BlockEnd

if TYPE_CHECKING:
    from rl_lightning.algorithms.base import RLModule

_MAX_BLOCK_STEPS = 500
"""Of each environment, in a block that the algorithm can end when it likes."""


class Fit(Session):
    def __init__(self, module: "RLModule") -> None:
        super().__init__(module)
        options = module.options
        self.progress = self.state.progress
        self.pacing = Pacing(
            self.progress,
            options.total_timesteps,
            options.total_episodes,
            options.reward_threshold,
            epoch_steps=options.eval_freq or default_eval_freq(options.total_timesteps),
            log_freq=options.log_freq or default_log_freq(options.total_timesteps),
            evaluates=options.eval_freq != 0 and self.trainer.limit_val_batches != 0,
        )
        self.engine: Engine | None = None
        self._block_end = BlockEnd()
        self._folder: RunFolder | None = None
        self._rate_at = as_function(options.learning_rate)
        self._scheduled_at = -1
        self._has_compiled = False
        self._interval = 0.0, 0
        """The time and the step from which the next point of speed is measured."""
        self._changes: dict[str, Any] = {}
        self._resumed_at: int | None = None
        self._generators: dict[str, Any] | None = None
        self._recorded: dict[str, list[float]] = {}
        self._began = time.monotonic()

    # Before the first block, in the order in which it happens.

    def prepare(self) -> None:
        super().prepare()
        module, trainer = self.module, self.trainer
        if trainer.val_check_interval != 1.0 or trainer.check_val_every_n_epoch != 1:
            raise OptionError("Set eval_freq, not val_check_interval or check_val_every_n_epoch.")
        if self.pacing.evaluates and not module.eval_source.has_spares:
            say(f"Evaluation is off, because {NO_SPARE_ENVS}.")
            self.pacing.evaluates = False
        if module.options.init_from and not self.checkpoint_path and not self.progress.timesteps:
            donor = read_checkpoint(module.options.init_from)
            resume.check_same_network(module, donor, module.options.init_from)
            module.policy.load_state_dict(policy_weights(donor))
        module.prepare_fit()

        self.cleanup.enter_context(
            lightning_internals.paced_by_steps(trainer, self.pacing.evaluation_due)
        )
        self.state.settings.setdefault("trainer", _settings_that_matter(trainer))
        saves = self._arrange_callbacks()
        if trainer.is_global_zero and (saves or trainer.loggers) and not trainer.fast_dev_run:
            if self._folder is None:
                self._own(RunFolder.create(trainer))
            assert self._folder is not None
            self._folder.direct_loggers(trainer, self._resumed_at)
            self._folder.write_config(resume.run_config(module))

    def check_checkpoint(self, path: Path) -> None:
        if self.trainer.is_global_zero and (folder := folder_of(path)):
            self._own(RunFolder.reopen(folder))
        checkpoint = read_checkpoint(path)
        resume.check_resumable(self.module, checkpoint, path)
        self._changes = resume.changed_options(self.module, checkpoint)
        self.state.settings = {**self.state.settings, **_saved_seed(checkpoint)}
        if self._folder is not None:
            self._resumed_at = checkpoint[SECTION]["progress"]["timesteps"]
            self.trainer.enable_autolog_hparams = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        state, options = self.state, self.module.options
        state.folder = state.ranks.gather(self._folder.path if self._folder else None)[0]
        if state.stream is None or self.checkpoint_path:
            gamma = options.gamma if options.normalize_rewards else None
            state.stream = ExperienceStream(
                self.module.policy,
                self.module.n_envs,
                state.seed,
                state.ranks,
                self.progress,
                gamma,
            )
        state.stream.ranks = state.ranks

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        assert self.checkpoint_path is not None
        self._generators = resume.restore_run(self.module, checkpoint, self.checkpoint_path)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lightning_internals.set_step_counters(trainer, self.progress)
        lightning_internals.set_epoch(trainer, self.progress.epochs)
        if self.pacing.finished and not self.pacing.evaluation_due():
            cure = "reward_threshold" if self.pacing.solved else "total_timesteps or total_episodes"
            say(f"This run has already finished. To train on, raise {cure}.")
            trainer.should_stop = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.engine is None:
            self._start_training()
        self._interval = time.perf_counter(), self.progress.timesteps

    def _start_training(self) -> None:
        module, stream, options = self.module, self.module.stream, self.module.options
        self._block_began = self.progress.timesteps
        envs = module.env_source.open(module.n_envs, options.n_workers)
        self.cleanup.callback(stream.detach)
        lost = sum(map(len, self.state.ranks.gather(stream.attach(envs))))
        self.engine = Engine(module, stream)
        self.cleanup.callback(self.engine.close)
        say(summary.opening(module, self._changes, lost))
        if self.progress.updates:
            self._compile()

        if "learning_rate" in self._changes:
            self._set_learning_rate()
        if self._generators is not None:
            seeding.restore_global_state(self._generators, module.device)
        elif self.state.ranks.index > 0:  # `seed_everything` gave every rank the same streams.
            own = seeding.stream(self.state.seed, seeding.Purpose.GLOBAL, self.state.ranks.index)
            seeding.seed_host_globals(own)
        if self.pacing.evaluation_due():  # The checkpoint fell between a block and its evaluation.
            lightning_internals.validate_now(self.trainer)

    def _compile(self) -> None:
        """Waits until the first update, so that a faulty environment fails without a build."""
        assert self.engine is not None
        self._has_compiled = True
        with isolate_rng(include_cuda=False), torch.autocast("cpu", enabled=False):
            self.engine.compile(self.module.options.compile, self.module.workload())

    # During a block.

    def learning_rate(self) -> float:
        return self._rate_at(self.progress.timesteps / self.pacing.total_timesteps)

    def update(self, batch: Any) -> bool:
        if not self._has_compiled:
            began = time.perf_counter()
            self._compile()
            self._interval = self._interval[0] + time.perf_counter() - began, self._interval[1]
        if self._scheduled_at != self.progress.timesteps:
            self._scheduled_at = self.progress.timesteps
            self.module.coefficients.advance(self.progress.timesteps / self.pacing.total_timesteps)
            if not isinstance(self.module.options.learning_rate, float):
                self._set_learning_rate()
        assert self.engine is not None
        applied = self.engine.update(batch)
        self.progress.updates += applied
        return applied

    def record(self, name: str, value: float) -> None:
        self._recorded.setdefault(f"train/{name}", []).append(value)

    def block_is_full(self) -> bool:
        """For an algorithm that can end its block after any round."""
        steps = (self.progress.timesteps - self._block_began) // (
            self.module.n_envs * self.state.ranks.count
        )
        at_step_limit = 0 <= self.trainer.max_steps <= self.progress.updates
        return self.pacing.log_due or at_step_limit or steps >= _MAX_BLOCK_STEPS

    def finish_block(self) -> None:
        assert self.engine is not None
        trainer, progress, stream = self.trainer, self.progress, self.module.stream
        reports, count = self.engine.take_reports()
        if count:
            self._check_finite(reports["loss"])
        figures = {f"train/{name}": (value, float(count)) for name, value in reports.items()}
        figures |= {
            tag: (statistics.fmean(each), len(each)) for tag, each in self._recorded.items()
        }
        self.state.curves.update(figures | episode_figures("train", stream.episodes))
        stream.episodes, self._recorded = [], {}

        lightning_internals.open_log_gate(trainer, self.pacing.log_due)
        if self.pacing.log_due:
            self._log_curves()
        if self.pacing.epoch_over or trainer.fast_dev_run:
            progress.epoch_ended_at = progress.timesteps
            progress.epochs += 1
            lightning_internals.end_epoch(trainer)
        trainer.should_stop |= self.pacing.finished
        lightning_internals.set_step_counters(trainer, progress)
        self.state.settled_at = stream.collector.total_steps
        self._block_began = progress.timesteps

    def report_validation(self, episodes: list[Episode]) -> None:
        super().report_validation(episodes)
        self.progress.count_evaluation(statistics.fmean(episode.score for episode in episodes))
        self.trainer.should_stop |= self.pacing.finished

    # After the last block.

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seconds = time.monotonic() - self._began
        say(summary.closing(self.module, self.pacing, seconds, self._block_end.signal))
        if self._block_end.signal is not None:
            trainer.strategy.barrier()
            raise SystemExit(128 + self._block_end.signal)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._folder and (isinstance(exception, EnvError) or not self.progress.logged_at):
            self._folder.discard_if_unused(trainer)
        super().on_exception(trainer, pl_module, exception)

    def _own(self, folder: RunFolder) -> None:
        self._folder = folder
        self.cleanup.callback(folder.release)

    def _arrange_callbacks(self) -> bool:
        """Puts ours in place of the Trainer's defaults. Returns whether the run is saved."""
        trainer = self.trainer
        saves = bool(trainer.checkpoint_callbacks) and not trainer.fast_dev_run
        default_saver = vars(ModelCheckpoint())
        kept = [
            callback
            for callback in trainer.callbacks
            if type(callback) not in (BlockEnd, RunCheckpoints, ModelSummary, RichModelSummary)
            and not (type(callback) is ModelCheckpoint and vars(callback) == default_saver)
        ]
        savers = [callback for callback in kept if isinstance(callback, Checkpoint)]
        others = [callback for callback in kept if not isinstance(callback, Checkpoint)]
        own_savers = [RunCheckpoints(self.pacing)] if saves else []
        trainer.callbacks = [*others, self._block_end, *savers, *own_savers]
        return saves

    def _set_learning_rate(self) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.learning_rate()

    def _check_finite(self, loss: float) -> None:
        norm = torch.nn.utils.get_total_norm(self.module.parameters(), foreach=True)
        if not math.isfinite(loss + float(norm.detach())):
            raise DivergenceError(
                f"By step {self.progress.timesteps:,}, the loss ({loss}) or the weights were no "
                "longer finite. No checkpoint holds them. Try a lower learning_rate "
                "or normalize_rewards."
            )

    def _log_curves(self) -> None:
        curves, progress = self.state.curves, self.progress
        began, steps_then = self._interval
        values = {f"train/{name}": value for name, value in self.module.scheduled_values().items()}
        values["train/learning_rate"] = self.trainer.optimizers[0].param_groups[0]["lr"]
        values["train/episodes"] = float(progress.episodes)
        values["time/steps_per_second"] = (progress.timesteps - steps_then) / (
            time.perf_counter() - began
        )
        self.module.log_dict(curves.compute() | values)
        curves.reset()
        progress.logged_at = progress.timesteps
        self._interval = time.perf_counter(), progress.timesteps


def _settings_that_matter(trainer: Trainer) -> dict[str, Any]:
    """Of a Trainer that was built in Python, what the command line needs to resume its run."""
    settings: dict[str, Any] = {"precision": trainer.precision}
    if trainer.world_size > 1:
        settings |= {
            "strategy": "ddp",
            "devices": trainer.num_devices,
            "num_nodes": trainer.num_nodes,
        }
    return settings


def _saved_seed(checkpoint: dict[str, Any]) -> dict[str, Any]:
    settings = checkpoint[SECTION]["settings"]
    return {key: settings[key] for key in ("seed_everything",) if key in settings}
