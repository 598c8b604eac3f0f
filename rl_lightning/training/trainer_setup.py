"""Fits a stock Trainer to a run that counts environment steps."""

from collections.abc import Sequence
from typing import Any

from lightning import Callback
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    Checkpoint,
    LearningRateFinder,
    ModelCheckpoint,
    ModelSummary,
    RichModelSummary,
)

from rl_lightning.errors import OptionError

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_DEFAULT_CALLBACKS = (ModelCheckpoint, ModelSummary, RichModelSummary)


def check_settings(trainer: Any) -> None:
    """Refuses settings that would otherwise be ignored, or give wrong results."""
    if any(isinstance(each, LearningRateFinder | BatchSizeFinder) for each in trainer.callbacks):
        raise OptionError(
            "The Tuner's lr_find and scale_batch_size judge by the loss, which says little about a "
            "policy. Use tune, which judges by the return."
        )
    if trainer.precision not in _PRECISIONS:
        raise OptionError(f"precision must be 32, bf16-mixed or 16-mixed, not {trainer.precision}.")
    if trainer.val_check_interval != 1.0 or trainer.check_val_every_n_epoch != 1:
        raise OptionError("Set eval_freq, not val_check_interval or check_val_every_n_epoch.")
    if trainer.gradient_clip_val:
        raise OptionError("Set the module's max_grad_norm, not the Trainer's gradient_clip_val.")
    if trainer.accumulate_grad_batches != 1:
        raise OptionError("Set the module's batch_size, not the Trainer's accumulate_grad_batches.")


def install_callbacks(trainer: Any, own: Sequence[Callback]) -> None:
    """Adds `own` after the user's callbacks, drops the defaults, and keeps savers last."""
    replaced = {type(callback) for callback in own}
    kept = [
        each for each in trainer.callbacks if type(each) not in replaced and not _is_default(each)
    ]
    for each in kept:  # That of a user's own LightningCLI would refuse the run's config.
        if getattr(each, "config_filename", None) == "config.yaml":
            each.config_filename, each.overwrite = "config-own.yaml", True
    trainer.callbacks = sorted([*kept, *own], key=lambda each: isinstance(each, Checkpoint))


def settings_that_matter(trainer: Any) -> dict[str, Any]:
    """Of a Trainer that was built in Python, what the command line needs to resume its run."""
    settings = {"precision": trainer.precision}
    if trainer.world_size > 1:
        settings.update(strategy="ddp", devices=trainer.num_devices, num_nodes=trainer.num_nodes)
    return settings


def _is_default(callback: Callback) -> bool:
    kind = type(callback)
    return kind in _DEFAULT_CALLBACKS and vars(kind()).items() <= vars(callback).items()
