"""One progress bar, over environment steps."""

import statistics
import sys
import time
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from rl_lightning.training.session import Session

_FORMAT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps, {remaining} left{postfix}"


class StepProgressBar(ProgressBar):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._pacing, self._watch = session.pacing, session.run.watch
        self._enabled = True
        self._bar: tqdm[Any] | None = None
        self._next_draw = 0.0
        session.cleanup.callback(self._close)
        self._build_seconds = self._watch.build_seconds

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, sep: str = " ", end: str = "\n", **_: Any) -> None:
        tqdm.write(sep.join(map(str, args)), end=end)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._enabled and self._bar is None:
            self._bar = tqdm(
                initial=self._pacing.progress.timesteps,
                total=self._pacing.total_timesteps,
                unit_scale=True,
                bar_format=_FORMAT,
                dynamic_ncols=True,
                mininterval=0,
                miniters=1,
                smoothing=0.1,
            )

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._bar is not None and self._watch.build_seconds != self._build_seconds:
            self._build_seconds = self._watch.build_seconds
            self._bar.unpause()  # The build says nothing about the time that is left.
        elif time.monotonic() >= self._next_draw:
            self._draw()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw()
        self._close()

    def _draw(self) -> None:
        if self._bar is None:
            return
        pacing, progress = self._pacing, self._pacing.progress
        total = pacing.total_timesteps
        if pacing.total_episodes and progress.episodes:
            total = min(total, progress.timesteps * pacing.total_episodes // progress.episodes)
        facts = [f"{progress.episodes:,} episodes"]
        if progress.recent_scores:
            facts.append(f"return {statistics.fmean(progress.recent_scores):.1f}")
        if progress.best_evaluation is not None:
            facts.append(f"best eval {progress.best_evaluation:.1f}")
        self._bar.total = max(total, progress.timesteps)
        self._bar.set_postfix_str(", ".join(facts), refresh=False)
        if not self._bar.update(progress.timesteps - self._bar.n):
            self._bar.refresh()
        # In a log file every redraw stays.
        self._next_draw = time.monotonic() + (0.1 if sys.stderr.isatty() else 5.0)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
