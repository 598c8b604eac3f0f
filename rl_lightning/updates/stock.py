"""A gradient step through Lightning's own backward and step.

It serves every network, optimiser, precision, device and number of ranks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from rl_lightning.ranks import Ranks


class StockStep(NamedTuple):
    optimizers: Sequence[Optimizer]
    """In Lightning's wrappers."""
    backward: Callable[[Tensor, list[Tensor]], float]
    """Gives these weights their gradients, and returns the factor by which those are scaled."""
    ranks: Ranks

    def __call__(self, loss: Tensor, report: Tensor, can_veto: bool, limit: float | None) -> Tensor:
        """`limit` is the gradients' largest norm. Returns the mean `report` of all ranks."""
        weights = weights_in(self.optimizers)
        for weight in weights:
            weight.grad = None
        weights = [weight for weight in weights if weight.requires_grad]
        scale = self.backward(loss, weights)
        if self.ranks.count > 1:
            report = self._average(weights, report)
        if not (can_veto and report[-1] > 0):
            if limit is not None:
                torch.nn.utils.clip_grad_norm_(weights, limit * scale)
            for optimizer in self.optimizers:
                optimizer.step()
        return report

    def _average(self, weights: list[Tensor], report: Tensor) -> Tensor:
        """One message carries gradients and report, so one rank's veto stops them all.

        DDP's own buckets are rearranged after the first step, which changes the order of its sums.
        A resumed run would then differ from an unbroken one.
        """
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        *means, report = self.ranks.average([*gradients, report])
        for weight, mean in zip(weights, means, strict=True):
            weight.grad = mean
        return report.clone()


def weights_in(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [weight for group in groups for weight in group["params"]]
