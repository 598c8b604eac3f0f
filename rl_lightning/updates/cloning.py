"""Behaviour cloning: a policy learns to act as demonstrations do, and what that is worth."""

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.layout import MEMORY
from rl_lightning.experience.batches import take_rows, to_device
from rl_lightning.experience.transitions import Transitions
from rl_lightning.objectives.returns import discounted_returns, td_targets
from rl_lightning.policies.policy import Example, Policy

_RATE, _DEEP_RATE = 5e-3, 5e-4
_ROWS, _DEEP_ROWS = 256, 64
_SWEEPS = 20
"""How often the returns and memories, which depend on the policy, are worked out again."""


def clone(
    policy: Policy, shown: Transitions, gamma: float, steps: int, source: np.random.Generator
) -> None:
    """`steps` of Adam on the policy's `imitation_loss`. `shown` stays on the CPU."""
    rate, size = (_DEEP_RATE, _DEEP_ROWS) if policy.encoder.is_deep else (_RATE, _ROWS)
    length, count = policy.spec.sequence_length, len(shown.actions)
    optimizer = torch.optim.Adam(policy.parameters(), rate, fused=True)
    for step in range(steps):
        if step % max(1, steps // _SWEEPS) == 0:
            examples = _examples(policy, shown, gamma)
        starts = source.integers(count, size=(max(1, size // length), 1))
        rows = torch.from_numpy((starts + np.arange(length)).ravel() % count)
        optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        policy.imitation_loss(to_device(take_rows(examples, rows), policy.device)).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        policy.constrain_weights()


@torch.no_grad()
def _examples(policy: Policy, shown: Transitions, gamma: float) -> Example:
    """The policy's own estimate stands in for what a time limit cut off."""
    if policy.layout.memory_size:
        _remember(policy, shown)
    last_values = torch.zeros_like(shown.rewards)
    last_values[shown.ends] = policy.values(to_device(shown.last_observations, policy.device)).cpu()
    rewards = policy.reward_scale(shown.rewards.to(policy.device)).cpu()
    rewards = td_targets(rewards, last_values, shown.terminated, gamma)
    returns = discounted_returns(rewards, shown.ends, gamma)
    return Example(shown.observations, shown.actions, returns, ~shown.ends.roll(1))


def _remember(policy: Policy, shown: Transitions) -> None:
    """Gives each row the memory that the policy would now have there. Episodes go side by side."""
    rows, episode_of = shown.ends.roll(1).nonzero()[:, 0], shown.ends.cumsum(0) - 1
    while len(rows):
        inputs = to_device(take_rows(shown.observations, rows), policy.device)
        noise = torch.zeros(len(rows), *policy.noise_shape, device=policy.device)
        memory: Tensor = policy(inputs, noise).memory.cpu()
        ends = shown.ends[rows]
        shown.last_observations[MEMORY][episode_of[rows[ends]]] = memory[ends]
        rows = rows[~ends] + 1
        shown.observations[MEMORY][rows] = memory[~ends]
