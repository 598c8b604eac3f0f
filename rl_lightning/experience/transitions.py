"""Steps as rows, the form in which fresh experience is learned from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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
    real = torch.from_numpy(np.flatnonzero(is_real))

    def rows(grid: Tensor) -> Tensor:
        flat = grid.flatten(0, 1)
        return flat if len(real) == len(flat) else flat.index_select(0, real)

    scores = [step.scores for step in steps if step.scores is not None]
    names, last = steps[0].observations, np.argwhere(ends).tolist()
    return Transitions(
        {name: rows(_stack([step.observations[name] for step in steps], 1)) for name in names},
        rows(_stack([step.actions for step in steps], 1)),
        rows(torch.tensor(np.array([step.rewards for step in steps], np.float32).T)),
        rows(torch.tensor(terminated)),
        rows(torch.tensor(ends)),
        {
            name: _stack([steps[time].next_observations[name][index] for index, time in last], 0)
            for name in names
        },
        rows(_stack(scores, 1) if scores else torch.empty(size, count, 0)),
    )


def _stack(arrays: Sequence[np.ndarray], axis: int) -> Tensor:
    """Straight into torch's memory, which is always aligned alike."""
    shape = list(arrays[0].shape)
    shape.insert(axis, len(arrays))
    stacked = torch.empty(shape, dtype=getattr(torch, arrays[0].dtype.name))
    if arrays[0].nbytes > 4096:
        np.stack(arrays, axis, out=stacked.numpy())
    else:  # A second copy costs less than `np.stack` spends on each array.
        stacked.numpy()[...] = np.array(arrays).swapaxes(0, axis)
    return stacked
