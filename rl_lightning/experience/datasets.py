"""The datasets that feed Lightning. One batch is a block of work, not one minibatch.

A Lightning step costs several times as much as a compiled update of a small network.
"""

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset

from rl_lightning.experience.batches import split_rows
from rl_lightning.experience.replay import ReplayBuffer, Sample, SampleRoom
from rl_lightning.experience.stream import ExperienceStream
from rl_lightning.experience.transitions import Transitions, join

Block = TypeVar("Block")
Round = Iterator[tuple[np.ndarray, Sample]]
"""The batches of one round: rows of the replay, and what they hold. Later ones reuse the memory."""

_BYTES_AT_ONCE = 2**16  # Each read has a fixed cost, but its result should stay in the cache.


class ExperienceDataset(IterableDataset[Block], ABC):
    def __init__(self, stream: ExperienceStream) -> None:
        self.stream = stream

    @abstractmethod
    def next_block(self) -> Block: ...

    def __iter__(self) -> Iterator[Block]:
        while True:
            yield self.next_block()

    def __len__(self) -> int:
        """Without a length, Lightning fetches one block ahead, which would act on stale weights."""
        return sys.maxsize // 2


class RolloutDataset(ExperienceDataset[Transitions]):
    """Each block is `n_steps` steps of every environment."""

    def __init__(self, stream: ExperienceStream, n_steps: int) -> None:
        super().__init__(stream)
        self.n_steps = n_steps

    def next_block(self) -> Transitions:
        return join(self.stream.take_steps(self.n_steps))


class EpisodeDataset(ExperienceDataset[Transitions]):
    """Each block is `count` whole episodes."""

    def __init__(self, stream: ExperienceStream, count: int, step_limit: float) -> None:
        super().__init__(stream)
        self.count = count
        self.step_limit = step_limit

    def next_block(self) -> Transitions:
        return join(self.stream.play_episodes(self.count, self.step_limit))


class ReplayDataset(ExperienceDataset[Iterator[Round]]):
    """Each block is a series of rounds: `train_freq` steps into the replay, then `batches` out.

    A round is played only when it is asked for, so it acts on the updates of the round before.
    """

    def __init__(
        self,
        stream: ExperienceStream,
        replay: ReplayBuffer,
        *,
        train_freq: int,
        batch_size: int,
        batches: int,
        gamma: float,
        n_steps: int,
    ) -> None:
        super().__init__(stream)
        self.replay = replay
        self.train_freq = train_freq
        self.batch_size = batch_size
        self.batches = batches
        self.gamma = gamma
        self.n_steps = n_steps
        layout = stream.policy.layout
        fitting = _BYTES_AT_ONCE // (batch_size * layout.row_bytes())
        if replay.priorities is not None:  # Each update changes the odds for the next batch.
            fitting = 1
        at_once = max((n for n in range(1, fitting + 1) if batches % n == 0), default=1)
        self._room = SampleRoom(layout, at_once * batch_size)
        self._samples = list(split_rows(self._room.tensors, batch_size))

    def next_block(self) -> Iterator[Round]:
        # This runs inside `training_step`. Acting is in full precision, even if learning is not.
        device = self.stream.policy.device.type
        is_mixed = torch.is_autocast_enabled(device)
        while True:
            with torch.autocast(device, enabled=False) if is_mixed else contextlib.nullcontext():
                self.replay.add(self.stream.take_steps(self.train_freq, for_replay=True))
            yield self._round()

    def _round(self) -> Round:
        replay, samples = self.replay, self._samples
        for _ in range(self.batches // len(samples)):
            chosen = [replay.choose(self.batch_size, self.stream.shuffling) for _ in samples]
            replay.read(np.concatenate(chosen), self.gamma, self.n_steps, self._room)
            yield from zip(chosen, samples, strict=True)
