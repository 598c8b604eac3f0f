"""Tells Lightning's loops, after each block, when to end an epoch, to evaluate and to stop."""

from typing import Any

from lightning import LightningModule, Trainer

from rl_lightning.console import say
from rl_lightning.errors import OptionError
from rl_lightning.training import lightning_internals
from rl_lightning.training.session import SessionCallback

_MAX_BLOCK_STEPS = 500
"""Of each environment, in a block that has no length of its own."""


class Pace(SessionCallback):
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pacing = self.session.pacing
        lightning_internals.set_step_counters(trainer, self.progress)
        lightning_internals.set_epoch(trainer, self.progress.epochs)
        trainer.limit_val_batches = int(pacing.evaluates)
        if pacing.finished and not pacing.evaluation_due():
            cure = "reward_threshold" if pacing.solved else "total_timesteps or total_episodes"
            say(f"This run has already finished. To train on, raise {cure}.")
            trainer.should_stop = True

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress, stream = self.progress, self.session.dataset.stream
        self._began_at = progress.timesteps
        longest = _MAX_BLOCK_STEPS * stream.collector.size * self.run.ranks.count

        def block_is_full() -> bool:
            is_long = progress.timesteps - self._began_at >= longest
            return (
                is_long or self.session.pacing.log_due or 0 <= trainer.max_steps <= progress.updates
            )

        stream.block_is_full = block_is_full

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.run.watch.touch()

    def on_train_batch_end(
        self, trainer: Any, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        progress, pacing = self.progress, self.session.pacing
        if progress.timesteps == self._began_at:
            raise OptionError("learn must loop over its block, since that is what plays the steps.")
        if pacing.epoch_over or trainer.fast_dev_run:
            progress.epoch_ended_at = progress.timesteps
            progress.epochs += 1
            lightning_internals.end_epoch(trainer)
        trainer.limit_val_batches = int(pacing.evaluation_due())
        trainer.should_stop |= pacing.finished
        lightning_internals.set_step_counters(trainer, progress)
        self.run.settled_at = self.session.dataset.stream.collector.total_steps
        self.run.watch.touch()
        self._began_at = progress.timesteps
