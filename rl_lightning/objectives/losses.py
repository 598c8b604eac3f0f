"""The terms of the three algorithms' losses. Unless they say otherwise, inputs are `[rows]`."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Loss(NamedTuple):
    """What an algorithm's `loss` method returns."""

    value: Tensor
    """The scalar to minimise, logged as `train/loss`."""
    diagnostics: dict[str, Tensor]
    """Further scalars, each logged as `train/<name>`."""
    veto: Tensor | None = None
    """A boolean scalar. Where it is true, the update is not made."""
    errors: Tensor | None = None
    """How wrong each row was, `[rows]`. `update` hands them back, for prioritised replay."""


def td_losses(q_values: Tensor, targets: Tensor, kind: Literal["huber", "mse"]) -> Tensor:
    """One for each row."""
    distance = functional.smooth_l1_loss if kind == "huber" else functional.mse_loss
    return distance(q_values, targets, reduction="none")


def quantile_losses(quantiles: Tensor, targets: Tensor) -> Tensor:
    """The quantile regression loss (Dabney et al., 2018) of each row, from `[rows, quantiles]`.

    Every target pulls on every quantile, with a weight that depends on which side it lies. The
    paper's Huber variant would bias the quantiles of returns that are small beside its threshold.
    """
    count = quantiles.shape[1]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    errors = targets[:, None, :] - quantiles[:, :, None]
    return (errors * torch.where(errors < 0, levels - 1, levels)).mean(2).sum(1)


def policy_gradient_loss(log_probs: Tensor, weights: Tensor) -> Tensor:
    """Descending it makes actions with a positive weight more likely."""
    return -(log_probs * weights).mean()


class Surrogate(NamedTuple):
    loss: Tensor
    approx_kl: Tensor
    clip_fraction: Tensor


def clipped_surrogate(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip_range: float | Tensor
) -> Surrogate:
    """PPO's objective (Schulman et al., 2017): nothing is gained past a ratio of 1 ± clip_range."""
    log_ratios = log_probs - old_log_probs
    ratios = log_ratios.exp()
    clipped = ratios.clamp(1 - clip_range, 1 + clip_range)  # type: ignore[arg-type]
    loss = -torch.minimum(ratios * advantages, clipped * advantages).mean()
    approx_kl = (ratios - 1 - log_ratios).mean()
    clip_fraction = (clipped != ratios).float().mean()
    return Surrogate(loss, approx_kl, clip_fraction)


def clip_values(values: Tensor, old_values: Tensor, clip_range: Tensor) -> Tensor:
    """Keeps value estimates within `clip_range` of those made for the rollout."""
    return old_values + (values - old_values).clamp(-clip_range, clip_range)
