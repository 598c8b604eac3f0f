"""Returns and advantages over rows of consecutive steps."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solves `sums[t] = terms[t] + discounts[t] * sums[t + 1]`. All are `[rows]`.

    Each pass doubles the number of terms that a row has gathered, so the loop runs log2(rows)
    times, not once a row.
    """
    span = 1
    while span < len(terms):
        terms = terms + discounts * pad(terms[span:], (0, span))
        discounts = discounts * pad(discounts[span:], (0, span))
        span *= 2
    return terms


def discounted_returns(rewards: Tensor, ends: Tensor, gamma: float) -> Tensor:
    """The discounted sum of rewards from each row to the next row that `ends` marks."""
    return discounted_sums(rewards, gamma * ~ends)


def td_targets(rewards: Tensor, next_values: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """The reward, plus the value of what follows unless the episode terminated.

    A truncated episode would have gone on, so its last observation keeps its value.
    """
    return rewards + gamma * torch.where(terminated, 0.0, next_values)


def generalized_advantages(
    td_errors: Tensor, ends: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """GAE (Schulman et al., 2016): TD errors, summed like rewards at a rate of γλ."""
    return discounted_returns(td_errors, ends, gamma * gae_lambda)


def standardize(values: Tensor) -> Tensor:
    """To mean 0 and population deviation 1. A single value is left as it is."""
    if values.shape[0] == 1:
        return values
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)


def explained_variance(predictions: Tensor, targets: Tensor) -> Tensor:
    """1 if the predictions are perfect, 0 if no better than a constant; NaN for equal targets."""
    variance = targets.var(correction=0)
    unexplained = (targets - predictions).var(correction=0) / variance
    return torch.where(variance > 0, 1 - unexplained, torch.nan)
