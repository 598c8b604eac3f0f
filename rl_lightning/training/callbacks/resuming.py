"""A run's state into each full checkpoint, and back."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from lightning import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from rl_lightning import seeding
from rl_lightning.checkpoints import file
from rl_lightning.checkpoints.description import scores_differently
from rl_lightning.envs.arrays import on
from rl_lightning.ranks import Ranks
from rl_lightning.training import lightning_internals
from rl_lightning.training.callbacks.saving import RunCheckpoints
from rl_lightning.training.checkpoint_io import ATTACHMENTS
from rl_lightning.training.session import Session, SessionCallback


class Resuming(SessionCallback):
    def __init__(self, session: Session, saver: RunCheckpoints | None) -> None:
        super().__init__(session)
        self._saver = saver
        self._generators: dict[str, Any] | None = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Every rank gets here, since each has environments and a replay of its own."""
        run = self.run
        if run.stream is None or not run.is_resumable or not self._is_about(pl_module):
            return
        own = run.own_state() | {"generators": seeding.global_state(pl_module.device)}
        resume = {"seed": run.seed, "curves": run.curves.pending(), "ranks": run.ranks.gather(own)}
        checkpoint[file.SECTION] = {"resume": resume}
        if arrays := [on(None, each) for replay in run.stream.replays for each in replay.filled()]:
            checkpoint[ATTACHMENTS] = _attachments(run.ranks, arrays)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            return
        run, session, section = self.run, self.session, checkpoint[file.SECTION]
        own = section["resume"]["ranks"][run.ranks.index]
        vars(self.progress).update(section["progress"])
        if scores_differently(session.changes) and not session.pacing.budget_spent:
            self.progress.best_evaluation = self.progress.last_evaluation = None
        run.seed, self._generators = section["resume"]["seed"], own["generators"]
        run.curves.restore(section["resume"]["curves"])
        run.load_own_state(own)
        stream, names = (
            session.dataset.stream,
            (f"rank{run.ranks.index}/{n}" for n in itertools.count()),
        )

        def fill(into: np.ndarray) -> None:
            file.read_attachment(str(session.ckpt_path), next(names), into)

        if stream.replay is not None:
            stream.replay.load(own["replay"], fill)
            if (shown := own.get("demonstrations")) is not None:
                stream.demonstrations = stream.replay.sibling(shown["added"])
                stream.demonstrations.load(shown, fill)

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The environments have now played their episodes again."""
        if self._generators is not None:
            seeding.restore_global_state(self._generators, pl_module.device)
        if (
            self.session.pacing.evaluation_due()
        ):  # The save fell between a block and its evaluation.
            lightning_internals.validate_now(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Before other callbacks make their last changes, such as putting in averaged weights."""
        if self._saver is not None:
            self._saver.save_if_due(trainer, is_final=True)

    def _is_about(self, pl_module: LightningModule) -> bool:
        """It stays in the Trainer, which may since have been given another module."""
        return self.algorithm.policy in pl_module.children()


def _attachments(ranks: Ranks, arrays: list[np.ndarray]) -> file.Attachments:
    """Rank 0 writes the others' replay as it arrives, so it never holds more than a piece."""
    sizes = ranks.gather([array.nbytes for array in arrays])
    if ranks.index > 0:
        for array in arrays:
            ranks.send_to_first(file.as_bytes(array))
        return ()

    def entries(rank: int) -> Iterator[tuple[str, Iterator[np.ndarray]]]:
        for number, size in enumerate(sizes[rank]):
            pieces = ranks.receive(rank, size) if rank else file.pieces_of(arrays[number])
            yield f"rank{rank}/{number}", pieces

    return itertools.chain.from_iterable(map(entries, range(ranks.count)))
