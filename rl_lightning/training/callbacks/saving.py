"""Writes `last.ckpt` and `best.ckpt`."""

import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn

from rl_lightning.checkpoints import file
from rl_lightning.checkpoints.description import scores_differently
from rl_lightning.checkpoints.run_folder import BEST, LAST
from rl_lightning.training.session import Session

MIN_SECONDS_BETWEEN_SAVES = 2.0
SAVING_SHARE = 0.025
"""Saves are spaced so that they take about this share of a run, however large they grow."""
_BYTES_PER_SECOND = 5e8  # Assumed for what the replay has gained since the last save was timed.


class RunCheckpoints(ModelCheckpoint):
    """A `ModelCheckpoint` by type, so that `ckpt_path="best"` and trackers find its files."""

    def __init__(self, session: Session) -> None:
        super().__init__(save_top_k=0)
        self._session, self._run = session, session.run
        self._score_on_disk = -math.inf
        self._saved_at = self._cost = 0.0
        self._saved_bytes = 0
        self._finished_at: int | None = None
        self._carried_best: torch.Tensor | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == TrainerFn.FITTING and self._run.folder is not None:
            self._best, self._last = self._run.folder / BEST, self._run.folder / LAST
            self.dirpath = os.path.realpath(self._last.parent)
            for other in trainer.checkpoint_callbacks:
                if isinstance(other, ModelCheckpoint) and other is not self:
                    self._keep_off_our_files(other)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        best, session = self._best, self._session
        if trainer.is_global_zero and self._carried_best is not None and not best.exists():
            with file.atomic_write(best) as target:
                target.write(self._carried_best.numpy().data)
        if trainer.is_global_zero and best.exists():
            # After a crash, the file can be ahead of the checkpoint that the run resumes from.
            saved = file.read_checkpoint(best)[file.SECTION]["progress"]
            if scores_differently(session.changes) and not session.pacing.budget_spent:
                best.replace(best.with_stem(f"best-at-{saved['timesteps']}"))
            else:
                self._note_best(saved["last_evaluation"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """The weights are still those that were scored, even if a callback swaps them in."""
        score = self._run.progress.last_evaluation
        if trainer.state.fn != TrainerFn.FITTING or score is None:
            return
        if self._run.ranks.gather(score >= self._score_on_disk)[0]:
            trainer.save_checkpoint(self._best, weights_only=True)
            self._note_best(score)
            self._tell_loggers(trainer)

    def save_if_due(self, trainer: Trainer, *, is_final: bool = False) -> None:
        """What follows the final save, such as the end of a part of an epoch, is not resumed."""
        waited = time.monotonic() - self._saved_at
        is_due = waited >= MIN_SECONDS_BETWEEN_SAVES and not trainer.should_stop
        if is_due:
            growth = max(0, self._replay_bytes() - self._saved_bytes)
            is_due = waited * SAVING_SHARE >= self._cost + growth / _BYTES_PER_SECOND
        step = self._run.progress.timesteps
        if step != self._finished_at and (is_final or self._run.ranks.gather(is_due)[0]):
            self._saved_at, self._saved_bytes = time.monotonic(), self._replay_bytes()
            self.last_model_path = str(self._last)
            trainer.save_checkpoint(self._last, weights_only=False)
            self._cost = time.monotonic() - self._saved_at
            if is_final:
                self._finished_at = step
                self._tell_loggers(trainer)

    def state_dict(self) -> dict[str, Any]:
        """`last.ckpt` carries `best.ckpt`, so that it alone is enough to go on anywhere."""
        if not Path(self.best_model_path).is_file():
            return {}
        return {"best": torch.from_numpy(np.fromfile(self.best_model_path, np.uint8))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._carried_best = state_dict["best"]

    def _keep_off_our_files(self, other: ModelCheckpoint) -> None:
        if os.path.realpath(other.dirpath or "") == self.dirpath:
            other.CHECKPOINT_NAME_LAST = f"{LAST.stem}-own"
            if other.filename in (LAST.stem, BEST.stem):
                other.filename = f"{other.filename}-own"

    def _tell_loggers(self, trainer: Trainer) -> None:
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.after_save_checkpoint(self)

    def _replay_bytes(self) -> int:
        arrays = [
            each for replay in self._session.dataset.stream.replays for each in replay.filled()
        ]
        return self._run.ranks.count * sum(array.nbytes for array in arrays)

    def _note_best(self, score: float) -> None:
        self._score_on_disk = score
        self.best_model_score = torch.tensor(score)
        self.best_model_path = str(self._best)
