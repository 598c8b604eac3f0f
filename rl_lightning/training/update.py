"""One gradient step on a module's `loss`, taken through Lightning's own backward and step."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from rl_lightning.objectives.losses import Loss
from rl_lightning.ranks import Ranks

VETO = "veto"


class Update(NamedTuple):
    applied: bool
    """False if the loss vetoed it."""
    errors: Tensor | None
    """The `errors` of the loss."""


def report_of(loss: Loss) -> tuple[list[str], list[Tensor]]:
    """The names of an update's figures; then their values in one tensor, and any errors."""
    figures = {"loss": loss.value, **loss.diagnostics}
    if loss.veto is not None:
        figures[VETO] = loss.veto
    with torch.no_grad():
        errors = [] if loss.errors is None else [loss.errors.detach()]
        return list(figures), [torch.stack(list(figures.values())).float(), *errors]


class LightningUpdate:
    """Serves every network, optimiser, precision, device and number of ranks."""

    def __init__(self, module: Any, ranks: Ranks) -> None:
        self.names: list[str] = []
        """What the entries of a report are."""
        self._module = module
        self._ranks = ranks
        self._max_grad_norm = module.options.max_grad_norm
        self._optimizer = module.optimizers()
        self.weights = [
            weight for group in self._optimizer.param_groups for weight in group["params"]
        ]
        self._scaler = getattr(module.trainer.precision_plugin, "scaler", None)
        strategy = module.trainer.strategy
        self._unsynced = (
            strategy.block_backward_sync
            if isinstance(strategy, ParallelStrategy)
            else contextlib.nullcontext
        )

    def __call__(self, batch: Any) -> Sequence[Tensor]:
        loss = loss_of(self._module, batch)
        self.names, (report, *errors) = report_of(loss)

        for weight in self.weights:
            weight.grad = None
        with self._unsynced():
            self._module.manual_backward(loss.value)
        if self._ranks.count > 1:
            report = self._average(report)
        if loss.veto is not None and report[-1] > 0:
            return [report, *errors]
        if self._max_grad_norm is not None:
            # Under 16-mixed, the gradients are unscaled only inside `step`.
            scale = 1.0 if self._scaler is None else self._scaler.get_scale()
            torch.nn.utils.clip_grad_norm_(self.weights, self._max_grad_norm * scale)
        self._optimizer.step()
        return [report, *errors]

    def _average(self, report: Tensor) -> Tensor:
        """One message carries gradients and report, so one rank's veto stops them all.

        DDP's own buckets are rearranged after the first step, which changes the order of its sums.
        A resumed run would then differ from an unbroken one.
        """
        weights = [weight for weight in self.weights if weight.requires_grad]
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        message = torch.cat([*(gradient.flatten() for gradient in gradients), report])
        self._ranks.average(message)
        *pieces, report = message.split([*(weight.numel() for weight in weights), len(report)])
        for weight, piece in zip(weights, pieces, strict=True):
            weight.grad = piece.view_as(weight)
        return report.clone()


def loss_of(module: Any, batch: Any) -> Loss:
    """Only a user's encoder can have layers, such as BatchNorm, that learn and act differently.

    A frozen layer stays as it acts, and so do all for a single row, which has no batch statistics.
    """
    encoder = module.policy.encoder.custom
    layers = list(encoder.modules()) if encoder is not None and batch.actions.shape[0] > 1 else []
    for layer in layers:
        thawed = [weight.requires_grad for weight in layer.parameters(recurse=False)]
        layer.training = any(thawed) or not thawed
    try:
        loss = module.loss(batch)
    finally:
        for layer in layers:
            layer.training = False
    return Loss(loss, {}) if isinstance(loss, Tensor) else loss
