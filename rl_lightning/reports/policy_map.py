"""What a policy answers over a plane of observations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from rl_lightning.envs.layout import Arrays, Leaf
from rl_lightning.errors import OptionError
from rl_lightning.policies.actions import Categorical
from rl_lightning.policies.actor_critic import ActorCritic
from rl_lightning.policies.policy import Policy
from rl_lightning.policies.q_policy import QPolicy

_POINTS = 200
_MARGIN = 0.15
_BYTES_AT_ONCE = 2**22


class Dimension(NamedTuple):
    """One number of an observation."""

    leaf: Leaf
    place: int

    @property
    def name(self) -> str:
        name = self.leaf.name.removeprefix("observation.")
        return f"{name}[{self.place}]" if math.prod(self.leaf.shape) > 1 else name

    @property
    def is_whole(self) -> bool:
        return not np.issubdtype(self.leaf.space.dtype, np.floating)

    def of(self, states: Arrays) -> np.ndarray:
        rows = states[self.leaf.name]
        return rows.reshape(len(rows), -1)[:, self.place]

    def span(self, states: Arrays) -> np.ndarray:
        """Points over what was visited and a little more, but inside the space."""
        values, space = self.of(states).astype(float), self.leaf.space
        if self.is_whole:
            low, high = values.min(), values.max()
            return np.unique(np.linspace(low, high, min(int(high - low) + 1, _POINTS)).round())
        assert isinstance(space, spaces.Box)
        low, high = np.quantile(values, [0.002, 0.998])
        margin = _MARGIN * (high - low) or 1.0
        # Some environments break their own bounds, and what they visit should still show.
        low = max(low - margin, min(low, space.low.flat[self.place]))
        high = min(high + margin, max(high, space.high.flat[self.place]))
        return np.linspace(low, high, _POINTS)


class Answers(NamedTuple):
    """Each has a row for every point of the plane."""

    actions: np.ndarray
    """Greedy, as the environment takes them: `[rows, components]`."""
    scores: np.ndarray | None
    """Q-values or log-probabilities, `[rows, components, choices]`, if actions are discrete."""
    values: np.ndarray | None


def dimensions(policy: Policy) -> list[Dimension]:
    """All the numbers of an observation, apart from those of images."""
    leaves = [leaf for leaf in policy.layout.leaves if not leaf.is_image]
    found = [Dimension(leaf, index) for leaf in leaves for index in range(math.prod(leaf.shape))]
    if len(found) < 2:
        raise OptionError(
            f"A map needs two numbers of an observation, and {policy.spec.observation_space} has "
            f"{len(found)} outside images. Use record to see this policy."
        )
    return found


@torch.no_grad()
def answers_over(
    policy: Policy, visited: Arrays, dims: Sequence[Dimension], spans: Sequence[np.ndarray]
) -> Answers:
    """All other numbers stay at their median. Rows run along the first span, then the second."""
    median = {name: np.quantile(rows, 0.5, 0, method="lower") for name, rows in visited.items()}
    points = np.stack(np.meshgrid(*spans), -1).reshape(-1, 2)
    pieces = math.ceil(len(points) * max(policy.layout.row_bytes(), 1024) / _BYTES_AT_ONCE)
    answers = []
    for piece in np.array_split(points, min(pieces, len(points))):
        raw = {name: np.repeat(state[None], len(piece), 0) for name, state in median.items()}
        for dim, values in zip(dims, piece.T, strict=True):
            dim.of(raw)[:] = values
        answers.append(_answer(policy, raw, len(piece)))
    columns = zip(*answers, strict=True)
    return Answers(*(None if parts[0] is None else torch.cat(parts).numpy() for parts in columns))  # type: ignore[arg-type]


def _answer(policy: Policy, raw: Arrays, rows: int) -> tuple[torch.Tensor | None, ...]:
    for leaf in policy.layout.mask_leaves:  # The median of each entry could forbid every action.
        raw[leaf.name][...] = 1
    inputs = {name: torch.tensor(each) for name, each in policy.layout.first_inputs(raw).items()}
    actions = policy(inputs, torch.zeros(rows, *policy.noise_shape)).env_actions.reshape(rows, -1)
    if isinstance(policy, QPolicy):
        q_values = policy.q_values_of(inputs)
        return actions, q_values[:, None], q_values.amax(1)
    if not isinstance(policy, ActorCritic):
        return actions, None, policy.values(inputs) * policy.reward_scale.unit
    distribution, values = policy.evaluate(inputs)
    scores = None
    if isinstance(distribution, Categorical):
        scores = distribution.log_probs.reshape(rows, actions.shape[1], -1)
    return actions, scores, None if policy.critic is None else values * policy.reward_scale.unit
