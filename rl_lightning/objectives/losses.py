"""The terms of the three algorithms' losses. Inputs are `[rows]`, and results are scalars."""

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


def td_loss(q_values: Tensor, targets: Tensor, kind: Literal["huber", "mse"]) -> Tensor:
    distance = functional.smooth_l1_loss if kind == "huber" else functional.mse_loss
    return distance(q_values, targets.detach())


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
    with torch.no_grad():
        approx_kl = (ratios - 1 - log_ratios).mean()
        clip_fraction = (clipped != ratios).float().mean()
    return Surrogate(loss, approx_kl, clip_fraction)


def clip_values(values: Tensor, old_values: Tensor, clip_range: Tensor) -> Tensor:
    """Keeps value estimates within `clip_range` of those made for the rollout."""
    return old_values + (values - old_values).clamp(-clip_range, clip_range)
