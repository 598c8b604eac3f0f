"""Writes `last.ckpt` and `best.ckpt`, and makes every save of the Trainer atomic."""

import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from lightning_utilities import apply_to_collection

from rl_lightning.checkpoints import file
from rl_lightning.errors import OptionError
from rl_lightning.training.pacing import Pacing
from rl_lightning.training.run_folder import BEST, LAST
from rl_lightning.training.state import RunState

ATTACHMENTS = "attachments"
"""The key under which a module hands its large arrays to `AtomicCheckpointIO`."""

MIN_SECONDS_BETWEEN_SAVES = 2.0
SAVING_SHARE = 0.025
"""Saves are spaced so that they take about this share of a run, however large they grow."""
_BYTES_PER_SECOND = 5e8  # Assumed for what the replay has gained since the last save was timed.


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: file.PathLike, storage_options: Any = None
    ) -> None:
        attachments = checkpoint.pop(ATTACHMENTS, ())
        if "callbacks" in checkpoint:  # A NumPy scalar slips in easily, and would not load.
            states = checkpoint["callbacks"]
            checkpoint["callbacks"] = apply_to_collection(states, np.generic, np.generic.item)
        weights = checkpoint.get("state_dict", {})  # `ddp_spawn` also saves bare weights this way.
        weights.update(_on_cpu(weights))  # In place, which keeps their metadata.
        for key in checkpoint.keys() & {"optimizer_states", "callbacks"}:
            checkpoint[key] = _on_cpu(checkpoint[key])
        file.write_checkpoint(checkpoint, path, attachments)

    def load_checkpoint(self, path: file.PathLike, *_: Any, **__: Any) -> dict[str, Any]:
        return file.read_checkpoint(path)


def _on_cpu(state: Any) -> Any:
    return apply_to_collection(state, torch.Tensor, torch.Tensor.cpu)


def install_checkpoint_io(trainer: Trainer) -> None:
    found = type(trainer.strategy.checkpoint_io)
    if found not in (TorchCheckpointIO, AtomicCheckpointIO):
        raise OptionError(f"Remove the plugin {found.__name__}: it cannot stream a replay buffer.")
    trainer.strategy.checkpoint_io = AtomicCheckpointIO()


def forget_savers(checkpoint: dict[str, Any]) -> None:
    states = checkpoint.get("callbacks", {})
    for key in [key for key in states if key.startswith(RunCheckpoints.__name__)]:
        del states[key]


class RunCheckpoints(ModelCheckpoint):
    """A `ModelCheckpoint` by type, so that `ckpt_path="best"` and `"last"` find its files."""

    def __init__(self, pacing: Pacing, scores_differently: bool = False) -> None:
        """With `scores_differently`, an earlier best is no rival, and gets another name."""
        super().__init__(save_top_k=0)
        self._scores_differently = scores_differently
        self._pacing = pacing
        self._score_on_disk = -math.inf
        self._saved_at = self._cost = 0.0
        self._saved_bytes = 0
        self._carried_best: torch.Tensor | None = None
        self._state: RunState
        self._folder: Path

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == TrainerFn.FITTING:
            self._folder = pl_module.run_folder
            self.dirpath = os.path.realpath((self._folder / LAST).parent)
            for other in trainer.checkpoint_callbacks:
                if isinstance(other, ModelCheckpoint) and other is not self:
                    self._keep_off_our_files(other)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._state = pl_module.run_state
        best = self._folder / BEST
        if trainer.is_global_zero and self._carried_best is not None and not best.exists():
            with file.atomic_write(best) as target:
                target.write(self._carried_best.numpy().data)
        if trainer.is_global_zero and best.exists():
            # After a crash, the file can be ahead of the checkpoint that the run resumes from.
            saved = file.read_checkpoint(best)[file.SECTION]["progress"]
            if self._scores_differently and not self._pacing.budget_spent:
                best.replace(best.with_stem(f"best-at-{saved['timesteps']}"))
            else:
                self._note_best(saved["last_evaluation"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not self._pacing.evaluation_due():  # A checkpoint comes after its step's evaluation.
            self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            return
        score = self._pacing.progress.last_evaluation
        assert score is not None
        if self._state.ranks.gather(score >= self._score_on_disk)[0]:
            trainer.save_checkpoint(self._folder / BEST, weights_only=True)
            self._note_best(score)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_last(trainer)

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

    def _save_if_due(self, trainer: Trainer) -> None:
        waited = time.monotonic() - self._saved_at
        is_due = waited >= MIN_SECONDS_BETWEEN_SAVES and not trainer.should_stop
        if is_due:
            growth = max(0, self._replay_bytes() - self._saved_bytes)
            is_due = waited * SAVING_SHARE >= self._cost + growth / _BYTES_PER_SECOND
        if self._state.ranks.gather(is_due)[0]:
            self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        self._saved_at, self._saved_bytes = time.monotonic(), self._replay_bytes()
        self.last_model_path = str(self._folder / LAST)
        trainer.save_checkpoint(self.last_model_path, weights_only=False)
        self._cost = time.monotonic() - self._saved_at

    def _replay_bytes(self) -> int:
        arrays = [] if self._state.replay is None else self._state.replay.filled()
        return self._state.ranks.count * sum(array.nbytes for array in arrays)

    def _note_best(self, score: float) -> None:
        self._score_on_disk = score
        self.best_model_score = torch.tensor(score)
        self.best_model_path = str(self._folder / BEST)
