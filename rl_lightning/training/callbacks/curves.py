"""Gives the loggers a run's options and its training curves."""

import contextlib
import time
from typing import Any

import torch
from lightning import LightningModule, Trainer

from rl_lightning.console import say
from rl_lightning.errors import OptionError
from rl_lightning.training.lightning_internals import FolderLogger
from rl_lightning.training.means import episode_figures
from rl_lightning.training.session import SessionCallback


class Curves(SessionCallback):
    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        """Lightning would log a subclass's own `hparams`, secrets and all."""
        is_wanted, trainer.enable_autolog_hparams = trainer.enable_autolog_hparams, False
        seed = {"seed_everything": self.run.settings.get("seed_everything")}
        for logger in trainer.loggers if is_wanted else ():
            if not (self.session.ckpt_path and isinstance(logger, FolderLogger)):
                # A tracker that goes on with its run may refuse new values.
                with contextlib.suppress(*[Exception] * bool(self.session.ckpt_path)):
                    logger.log_hyperparams(self.algorithm.description.options | seed)
                logger.log_graph(pl_module)
        self._unseen_keys = set(self.options.info_keys)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Speed is measured from here, which leaves evaluations out."""
        self.has_begun = True
        self._since = self._clock(), self.progress.timesteps

    def on_train_batch_end(
        self, trainer: Any, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        session, stream = self.session, self.session.dataset.stream
        own, of_episodes = session.learner.take_figures(), episode_figures(stream.episodes)
        stream.episodes = []
        self._unseen_keys -= {name for name, *_ in of_episodes}
        self._refuse_clash([name for name, *_ in own])
        self.run.curves.update([*own, *of_episodes])
        # Whatever else is logged in this block, such as by `self.log`, shares our points.
        trainer.log_every_n_steps = int(session.pacing.log_due)
        if session.pacing.log_due:
            self._log_point(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._unseen_keys and self.has_begun:
            say(f"info_keys that were never in info: {', '.join(sorted(self._unseen_keys))}.")

    def _log_point(self, trainer: Trainer) -> None:
        progress, (began, steps_then) = self.progress, self._since
        present = self.algorithm.scheduled_values() | {"episodes": progress.episodes}
        present["learning_rate"] = trainer.optimizers[0].param_groups[0]["lr"]
        self._refuse_clash(list(present))
        values = self.run.curves.compute() | {f"train/{k}": float(v) for k, v in present.items()}
        values["time/steps_per_second"] = (progress.timesteps - steps_then) / (
            self._clock() - began
        )
        tensors = dict(zip(values, torch.tensor(list(values.values())), strict=True))
        trainer.callback_metrics.update(tensors)
        trainer.logged_metrics.update(tensors)
        for logger in trainer.loggers:
            logger.log_metrics({**values, "epoch": trainer.current_epoch}, progress.timesteps)
            logger.save()
        self.run.curves.reset()
        progress.logged_at, self._since = progress.timesteps, (self._clock(), progress.timesteps)

    def _refuse_clash(self, names: list[str]) -> None:
        for key in set(self.options.info_keys).intersection(names):
            raise OptionError(f"In info_keys, '{key}' is the name of one of our curves. Rename it.")

    def _clock(self) -> float:
        return time.perf_counter() - self.run.watch.build_seconds - self.session.idle_seconds
