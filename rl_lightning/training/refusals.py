"""Settings and stock callbacks that would be ignored, or give wrong results."""

from collections.abc import Sequence
from typing import Any

from lightning import Callback, LightningModule
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.model_helpers import is_overridden

from rl_lightning.errors import OptionError
from rl_lightning.training.checkpoint_io import RunCheckpointIO

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_BY_THE_LOSS = "judges by the loss, which says little about a policy"
_CALLBACKS = {
    callbacks.LearningRateFinder: f"lr_find {_BY_THE_LOSS}. Use tune, which judges by the return",
    callbacks.BatchSizeFinder: "scale_batch_size seeks the largest batch, not the best. Use tune",
    callbacks.SpikeDetection: f"it {_BY_THE_LOSS}. A loss that is not finite stops the run anyway",
    callbacks.GradientAccumulationScheduler: "every batch is one update. Set batch_size",
    callbacks.StochasticWeightAveraging: "it needs a torch scheduler. Use WeightAveraging",
    callbacks.ModelPruning: "checkpoints would not hold the scored policy. Prune after training",
    callbacks.BaseFinetuning: "a resume would freeze the weights again. Call requires_grad_ from a "
    "callback of your own, by num_timesteps",
    callbacks.ThroughputMonitor: "it counts batches, not steps. See time/steps_per_second",
}
_AUTOMATIC_HOOKS = (
    "optimizer_step", "optimizer_zero_grad", "on_before_zero_grad", "configure_gradient_clipping",
)  # fmt: skip


def first_override(trainer: Any, hooks: Sequence[str]) -> str | None:
    """The first of these hooks that the module or a callback overrides, as `Class.hook`."""
    listeners = [(trainer.lightning_module, LightningModule)]
    for listener, base in [*listeners, *((each, Callback) for each in trainer.callbacks)]:
        for hook in hooks:
            if hasattr(base, hook) and is_overridden(hook, listener, base):
                return f"{type(listener).__name__}.{hook}"
    return None


def check_trainer(trainer: Any) -> None:
    if hook := first_override(trainer, _AUTOMATIC_HOOKS):
        raise OptionError(
            f"Lightning calls {hook} only under automatic optimisation. "
            "Use on_before_optimizer_step, or a callback's on_update_end."
        )
    for callback in trainer.callbacks:
        for kind, reason in _CALLBACKS.items():
            if isinstance(callback, kind):
                raise OptionError(f"{type(callback).__name__} cannot work here: {reason}.")
    if (plugin := type(trainer.strategy.checkpoint_io)) not in (TorchCheckpointIO, RunCheckpointIO):
        raise OptionError(f"Remove the plugin {plugin.__name__}: it cannot stream a replay buffer.")
    if trainer.precision not in _PRECISIONS:
        raise OptionError(f"precision must be 32, bf16-mixed or 16-mixed, not {trainer.precision}.")
    if trainer.val_check_interval != 1.0 or trainer.check_val_every_n_epoch != 1:
        raise OptionError("Set eval_freq, not val_check_interval or check_val_every_n_epoch.")
    if trainer.gradient_clip_val:
        raise OptionError("Set the module's max_grad_norm, not the Trainer's gradient_clip_val.")
    if trainer.accumulate_grad_batches != 1:
        raise OptionError("Set the module's batch_size, not the Trainer's accumulate_grad_batches.")
