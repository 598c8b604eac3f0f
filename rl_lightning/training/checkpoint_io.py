"""Every checkpoint that the Trainer saves passes through here, to be described and made atomic."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning_utilities import apply_to_collection

from rl_lightning.checkpoints import file
from rl_lightning.checkpoints.description import Description
from rl_lightning.training.run import RunState

ATTACHMENTS = "attachments"
"""The key under which large arrays are handed over."""


class RunCheckpointIO(TorchCheckpointIO):
    def __init__(self, description: Description, run: RunState) -> None:
        super().__init__()
        self.to_load: dict[str, Any] | None = None
        """The checkpoint of the call in progress, which has been read and checked."""
        self._description, self._run = description, run

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: file.PathLike, storage_options: Any = None
    ) -> None:
        run, attachments = self._run, checkpoint.pop(ATTACHMENTS, ())
        if "state_dict" in checkpoint:  # `ddp_spawn` also saves bare weights this way.
            self._description.write(checkpoint, run.settings, run.progress, run.run_id, run.folder)
            weights = checkpoint["state_dict"]
            weights.update(_on_cpu(weights))  # In place, which keeps their metadata.
        for key in checkpoint.keys() & {"optimizer_states", "callbacks"}:
            # A NumPy scalar slips in easily, and would not load.
            checkpoint[key] = apply_to_collection(checkpoint[key], np.generic, np.generic.item)
            checkpoint[key] = _on_cpu(checkpoint[key])
        file.write_checkpoint(checkpoint, path, attachments)

    def load_checkpoint(self, path: file.PathLike, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint, self.to_load = self.to_load or file.read_checkpoint(path), None
        checkpoint.pop("loops", None)  # Their restart can repeat or skip a batch or a validation.
        return checkpoint


def _on_cpu(state: Any) -> Any:
    return apply_to_collection(state, torch.Tensor, torch.Tensor.cpu)
