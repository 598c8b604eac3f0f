"""What a network's outputs mean in each kind of action space.

Sampling is a plain function of the outputs and of noise drawn beforehand, and zero noise gives
the greedy action. That keeps randomness out of compiled graphs and inside the run's own streams.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl_lightning.envs.spaces import NESTED_SPACES, choice_counts, nest, parts_of

FORBIDDEN = -1e30
"""The score of a masked action. It is finite, so that 0 x log(0) in the entropy stays 0."""

_SMOOTHING = 0.05
_UNBOUNDED = 1e9  # Environments write float32's largest number and the like to mean "no bound".


class Categorical(NamedTuple):
    log_probs: Tensor
    """`[rows, choices]`, or `[rows, components, choices]` for independent components."""

    def log_prob(self, actions: Tensor) -> Tensor:
        return _sum_per_row(self.log_probs.gather(-1, actions[..., None]))

    def entropy(self) -> Tensor:
        return -_sum_per_row(self.log_probs.exp() * self.log_probs)

    def imitation_losses(self, actions: Tensor) -> Tensor:
        """Cross-entropy, with a little of each label spread over all that is allowed."""
        allowed = self.log_probs > FORBIDDEN / 2
        spread = _sum_per_row(self.log_probs * allowed / allowed.sum(-1, keepdim=True))
        return -self.log_prob(actions).lerp(spread, _SMOOTHING)


class Gaussian(NamedTuple):
    mean: Tensor
    """`[rows, dimensions]`"""
    log_std: Tensor
    """`[dimensions]`"""

    def log_prob(self, actions: Tensor) -> Tensor:
        distances = (actions - self.mean) * (-self.log_std).exp()
        return (-0.5 * distances**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(1)

    def entropy(self) -> Tensor:
        entropy = (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
        return entropy.expand(self.mean.shape[0])

    def imitation_losses(self, actions: Tensor) -> Tensor:
        return -Gaussian(self.mean, self.log_std.detach()).log_prob(actions)


class Joint(NamedTuple):
    """Independent parts, whose actions lie side by side as floats."""

    parts: list[Categorical | Gaussian]
    widths: list[int]

    def log_prob(self, actions: Tensor) -> Tensor:
        return torch.stack([part.log_prob(own) for part, own in self._shares(actions)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)

    def imitation_losses(self, actions: Tensor) -> Tensor:
        losses = [part.imitation_losses(own) for part, own in self._shares(actions)]
        return torch.stack(losses).sum(0)

    def _shares(self, actions: Tensor) -> Iterator[tuple[Categorical | Gaussian, Tensor]]:
        for part, own in zip(self.parts, actions.split(self.widths, 1), strict=True):
            is_choice = isinstance(part, Categorical)
            yield part, own.long().reshape(part[0].shape[:-1]) if is_choice else own


Distribution = Categorical | Gaussian | Joint


def forbid(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else torch.where(mask, scores, FORBIDDEN)


class ActionHead(nn.Module, ABC):
    size: int
    """How many outputs the network needs."""
    noise_shape: tuple[int, ...]

    @abstractmethod
    def draw_noise(self, source: np.random.Generator, rows: tuple[int, ...]) -> np.ndarray: ...

    @abstractmethod
    def choose(self, outputs: Tensor, noise: Tensor, mask: Tensor | None) -> Tensor:
        """Actions as the distribution counts them."""

    @abstractmethod
    def to_env(self, actions: Tensor) -> Tensor:
        """The same actions as the environment takes them."""

    @abstractmethod
    def from_env(self, actions: Tensor) -> Tensor:
        """The reverse of `to_env`."""

    @abstractmethod
    def distribution(self, outputs: Tensor, mask: Tensor | None) -> Distribution: ...

    def probabilities(self, distribution: Any) -> Any:
        """Those of the first row, as arrays. Amounts have none."""
        return None


class DiscreteHead(ActionHead):
    def __init__(self, space: Any) -> None:
        super().__init__()
        self.counts = choice_counts(space)
        self.size = sum(self.counts)
        self.noise_shape = (self.size,)
        self._start: Any = int(space.start) if isinstance(space, spaces.Discrete) else 0

    def draw_noise(self, source: np.random.Generator, rows: tuple[int, ...]) -> np.ndarray:
        """The largest of logits plus Gumbel noise is a sample from their softmax."""
        return source.gumbel(size=(*rows, *self.noise_shape))

    def choose(self, outputs: Tensor, noise: Tensor, mask: Tensor | None) -> Tensor:
        return self._allowed(self._logits(outputs) + noise, mask).argmax(-1)

    def to_env(self, actions: Tensor) -> Tensor:
        return actions + self._start if self._start else actions

    def from_env(self, actions: Tensor) -> Tensor:
        return actions - self._start

    def distribution(self, outputs: Tensor, mask: Tensor | None) -> Categorical:
        return Categorical(self._allowed(self._logits(outputs).float(), mask).log_softmax(-1))

    def probabilities(self, distribution: Categorical) -> np.ndarray:
        return self._chances(distribution.log_probs[0].exp()).cpu().numpy()

    def _chances(self, padded: Tensor) -> Tensor:
        return padded

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def _allowed(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        return forbid(scores, mask)


class MultiDiscreteHead(DiscreteHead):
    """One categorical for each component, padded to the longest with forbidden choices."""

    places: Tensor
    exists: Tensor
    starts: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__(space)
        counts = torch.tensor(self.counts)[:, None]
        choices = torch.arange(max(self.counts))
        places = (counts.cumsum(0) - counts + choices).clamp(max=self.size - 1)
        starts = np.broadcast_to(getattr(space, "start", 0), space.shape).astype(np.int64)
        self.register_buffer("places", places, persistent=False)
        self.register_buffer("exists", choices < counts, persistent=False)
        self.register_buffer("starts", torch.tensor(starts), persistent=False)

    def to_env(self, actions: Tensor) -> Tensor:
        return actions.reshape(-1, *self.starts.shape) + self.starts

    def from_env(self, actions: Tensor) -> Tensor:
        return actions.flatten(1) - self.starts.flatten()

    def _chances(self, padded: Tensor) -> Tensor:
        """The components' probabilities, one after another, as in a mask."""
        return padded[self.exists]

    def _allowed(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        padded = forbid(scores, mask).index_select(1, self.places.flatten())
        return forbid(padded.unflatten(1, self.places.shape), self.exists)


class MultiBinaryHead(MultiDiscreteHead):
    """A Bernoulli for each bit: a choice of two, whose first logit is fixed at 0."""

    def __init__(self, space: Any) -> None:
        super().__init__(space)
        self.size = len(self.counts)

    def _chances(self, padded: Tensor) -> Tensor:
        """The probability that each bit is 1."""
        return padded[:, 1].reshape(self.starts.shape)

    def _logits(self, outputs: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(outputs), outputs], dim=2).flatten(1)


class BoxHead(ActionHead):
    """A Gaussian whose range of -1 to 1 covers the box. Only the environment's copy is clipped."""

    low: Tensor
    high: Tensor
    centre: Tensor
    reach: Tensor

    def __init__(self, space: spaces.Box, log_std_init: float) -> None:
        super().__init__()
        self.size = math.prod(space.shape)
        self.noise_shape = (self.size,)
        self.log_std = nn.Parameter(torch.full((self.size,), log_std_init))
        self._shape = space.shape
        self._whole_numbers = not np.issubdtype(space.dtype, np.floating)

        low, high = torch.tensor(np.array([space.low, space.high], np.float64).reshape(2, -1))
        bounded = torch.tensor(is_bounded(space).ravel())
        buffers = {
            "low": _to_float32(low, towards=high),
            "high": _to_float32(high, towards=low),
            "centre": torch.where(
                bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high)
            ),
            "reach": torch.where(bounded, (high - low) / 2, 1.0),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values.float(), persistent=False)

    def draw_noise(self, source: np.random.Generator, rows: tuple[int, ...]) -> np.ndarray:
        return source.standard_normal((*rows, self.size))

    def choose(self, outputs: Tensor, noise: Tensor, mask: Tensor | None) -> Tensor:
        return outputs + self.log_std.exp() * noise

    def to_env(self, actions: Tensor) -> Tensor:
        actions = torch.addcmul(self.centre, self.reach, actions).clamp(self.low, self.high)
        return (actions.round() if self._whole_numbers else actions).reshape(-1, *self._shape)

    def from_env(self, actions: Tensor) -> Tensor:
        return ((actions.reshape(-1, self.size) - self.centre) / self.reach).nan_to_num(0, 0, 0)

    def distribution(self, outputs: Tensor, mask: Tensor | None) -> Gaussian:
        return Gaussian(outputs.float(), self.log_std)


class NestedHead(ActionHead):
    """For `Dict` and `Tuple`: a head for each part. A mask covers the parts that are choices."""

    def __init__(self, space: Space[Any], log_std_init: float) -> None:
        super().__init__()
        parts = [part for _, part in parts_of(space)]
        self._heads = [action_head(part, log_std_init) for part in parts]
        self.heads = nn.ModuleList(self._heads)
        self._space = space
        self._widths = [math.prod(part.shape) for part in parts]
        self._choices = [sum(choice_counts(part)) for part in parts]
        self.size = sum(head.size for head in self._heads)
        self.noise_shape = (sum(head.noise_shape[0] for head in self._heads),)

    def draw_noise(self, source: np.random.Generator, rows: tuple[int, ...]) -> np.ndarray:
        return np.concatenate([head.draw_noise(source, rows) for head in self._heads], -1)

    def choose(self, outputs: Tensor, noise: Tensor, mask: Tensor | None) -> Tensor:
        noises = noise.split([head.noise_shape[0] for head in self._heads], 1)
        shares = zip(self._shares(outputs, mask), noises, strict=True)
        return self._joined([head.choose(own, noise, mask) for (head, own, mask), noise in shares])

    def to_env(self, actions: Tensor) -> Tensor:
        shares = zip(self._heads, actions.split(self._widths, 1), strict=True)
        return self._joined([head.to_env(own) for head, own in shares])

    def from_env(self, actions: Tensor) -> Tensor:
        shares = zip(self._heads, actions.split(self._widths, 1), strict=True)
        return self._joined([head.from_env(own) for head, own in shares])

    def distribution(self, outputs: Tensor, mask: Tensor | None) -> Joint:
        parts: list[Any] = [
            head.distribution(own, mask) for head, own, mask in self._shares(outputs, mask)
        ]
        return Joint(parts, self._widths)

    def probabilities(self, distribution: Joint) -> Any:
        parts = zip(self._heads, distribution.parts, strict=True)
        return nest(self._space, [head.probabilities(part) for head, part in parts])

    def _shares(self, outputs: Tensor, mask: Tensor | None) -> Iterator[Any]:
        masks = [None] * len(self._heads) if mask is None else mask.split(self._choices, 1)
        own = outputs.split([head.size for head in self._heads], 1)
        return zip(self._heads, own, masks, strict=True)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        pairs = zip(parts, self._widths, strict=True)
        return torch.cat([part.reshape(-1, width).float() for part, width in pairs], 1)


def action_head(space: Space[Any], log_std_init: float) -> ActionHead:
    if isinstance(space, NESTED_SPACES):
        return NestedHead(space, log_std_init)
    if isinstance(space, spaces.Box):
        return BoxHead(space, log_std_init)
    if isinstance(space, spaces.Discrete):
        return DiscreteHead(space)
    return (MultiBinaryHead if isinstance(space, spaces.MultiBinary) else MultiDiscreteHead)(space)


def is_bounded(space: spaces.Box) -> np.ndarray:
    return np.asarray(
        (space.low.astype(float) > -_UNBOUNDED) & (space.high.astype(float) < _UNBOUNDED)
    )


def _sum_per_row(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1)


def _to_float32(bound: Tensor, towards: Tensor) -> Tensor:
    """Rounds inwards, since the float32 nearest to a bound such as 0.1 lies outside the box."""
    nearest = bound.float()
    outside = (nearest - bound).sign() * (towards - bound).sign() < 0
    return torch.where(outside, nearest.nextafter(towards.float()), nearest)
