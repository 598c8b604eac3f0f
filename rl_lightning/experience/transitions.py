"""Steps as rows, the form in which fresh experience is learned from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.arrays import Array, concatenate, on, take
from rl_lightning.experience.collector import Step


class Transitions(NamedTuple):
    """One row for each step. Each environment's rows are together, in order."""

    observations: dict[str, Tensor]
    actions: Tensor
    rewards: Tensor
    """Not scaled."""
    terminated: Tensor
    """Nothing that follows counts: the episode is over, or a life is lost. Not a time limit."""
    ends: Tensor
    """The next row does not follow on from this one, for whatever reason."""
    last_observations: dict[str, Tensor]
    """Only for the rows that `ends` marks: what followed, and never the next episode's start."""
    scores: Tensor
    """Those of each `Choice`. It has no columns if the policy gave none."""


def join(steps: Sequence[Step]) -> Transitions:
    count, size = len(steps), len(steps[0].rewards)
    is_real, terminated, ends = np.zeros((3, size, count), bool)
    for time, step in enumerate(steps):
        is_real[slice(None) if len(step.stepped) == size else step.stepped, time] = True
        for index, ending in step.endings.items():
            terminated[index, time], ends[index, time] = ending.terminated, True
        for index in step.lives_lost:  # The game plays on.
            terminated[index, time] = ends[index, time] = True
    ends[:, -1] = is_real[:, -1]
    real = np.flatnonzero(is_real)

    def rows(grid: Tensor) -> Tensor:
        flat = grid.flatten(0, 1)
        return flat if len(real) == len(flat) else flat.index_select(0, on(flat.device, real))

    scores = [step.scores for step in steps if step.scores is not None]
    names = steps[0].observations
    return Transitions(
        {name: rows(_stack([step.observations[name] for step in steps])) for name in names},
        rows(_stack([step.actions for step in steps])),
        rows(_stack([step.rewards for step in steps]).float()),
        rows(torch.tensor(terminated)),
        rows(torch.tensor(ends)),
        _last_observations(steps, ends),
        rows(_stack(scores) if scores else torch.empty(size, count, 0)),
    )


def _last_observations(steps: Sequence[Step], ends: np.ndarray) -> dict[str, Tensor]:
    times, envs = np.nonzero(ends.T)
    moments, firsts = np.unique(times, return_index=True)
    groups = list(zip(moments.tolist(), np.split(envs, firsts[1:]), strict=True))
    order, last = np.argsort(envs, kind="stable"), {}
    for name in steps[0].observations:
        parts = [take(steps[time].next_observations[name], own) for time, own in groups]
        last[name] = take(torch.as_tensor(concatenate(parts)), order)
    return last


def _stack(arrays: Sequence[Array]) -> Tensor:
    """`[environments, steps, ...]`, straight into torch's memory, which is always aligned alike."""
    if isinstance(arrays[0], Tensor):
        return torch.stack(list(arrays), 1)
    size, *shape = arrays[0].shape
    stacked = torch.empty(size, len(arrays), *shape, dtype=getattr(torch, arrays[0].dtype.name))
    if arrays[0].nbytes > 4096:
        np.stack(arrays, 1, out=stacked.numpy())
    else:  # A second copy costs less than `np.stack` spends on each array.
        stacked.numpy()[...] = np.array(arrays).swapaxes(0, 1)
    return stacked
