"""The datasets that feed Lightning. One batch is a block of work, not one minibatch.

A Lightning step costs several times as much as a compiled update of a small network.
"""

import contextlib
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset

from rl_lightning.compiling.choice import Workload
from rl_lightning.console import say
from rl_lightning.errors import OptionError
from rl_lightning.experience.actor import Actor
from rl_lightning.experience.batches import Batch, columns, split_rows, take_rows, to_device
from rl_lightning.experience.hindsight import HindsightReplay
from rl_lightning.experience.replay import ReplayBuffer, Sample
from rl_lightning.experience.stream import ExperienceStream
from rl_lightning.experience.transitions import Transitions, join
from rl_lightning.memory import require_memory

Block = TypeVar("Block")

_ROLLOUT_COPIES = 4  # As steps, as rows, shuffled, and room to spare.
_TYPICAL_EPISODE_STEPS = 200
_BYTES_AT_ONCE = 2**16  # Each read has a fixed cost, but its result should stay in the cache.


class ExperienceDataset(IterableDataset[Block], ABC):
    def __init__(self, stream: ExperienceStream) -> None:
        self.stream = stream

    @abstractmethod
    def next_block(self) -> Block: ...

    @abstractmethod
    def workload(self, total_timesteps: int, total_episodes: int | None) -> Workload:
        """This rank's share of a run with that budget."""

    def __iter__(self) -> Iterator[Block]:
        while True:
            yield self.next_block()

    def __len__(self) -> int:
        """Without a length, Lightning fetches one block ahead, which would act on stale weights."""
        return sys.maxsize // 2

    def _steps_of_each(self, timesteps: float) -> float:
        return timesteps / (self.stream.collector.size * self.stream.ranks.count)


class RolloutDataset(ExperienceDataset[Transitions]):
    """Each block is `n_steps` steps of every environment. The other options shape `minibatches`."""

    def __init__(
        self,
        stream: ExperienceStream,
        n_steps: int,
        batch_size: int | None = None,
        n_epochs: int = 1,
    ) -> None:
        super().__init__(stream)
        self.n_steps, self.n_epochs = n_steps, n_epochs
        rows, self._length = stream.collector.size * n_steps, stream.policy.spec.sequence_length
        size = _ROLLOUT_COPIES * rows * (stream.policy.layout.row_bytes() + 64)
        require_memory(size, f"A rollout of {rows:,} steps", "Lower n_steps or n_envs.")
        wanted = min(batch_size or rows, rows)
        self.batch_size = wanted - wanted % self._length  # A batch holds whole sequences.

    def next_block(self) -> Transitions:
        return join(self.stream.take_steps(self.n_steps))

    def minibatches(self, rows: Batch) -> Iterator[Batch]:
        """`n_epochs` shuffled passes. For a policy with memory, it shuffles sequences of rows.

        Where resets left the rollout short, some rows come twice to fill each pass's last batch,
        since a build takes only one size.
        """
        first, length = columns(rows)[0], self._length
        count = min(self.stream.ranks.gather(len(first)))  # All ranks must update equally often.
        starts = np.minimum(np.arange(0, count, length), count - length)
        sequences = starts[:, None] + np.arange(length)
        missing = self.stream.idle_rows + len(first) - count
        spare = min(-sequences.size % self.batch_size, missing) // length
        for _ in range(self.n_epochs):
            if sequences.size == len(first) == self.batch_size:
                yield rows
                continue
            drawn = self.stream.shuffling.permutation(len(sequences))
            shuffled = sequences[np.resize(drawn, len(drawn) + spare)]
            order = to_device(torch.from_numpy(shuffled.ravel()), self.stream.policy.device)
            yield from split_rows(take_rows(rows, order), self.batch_size)

    def workload(self, total_timesteps: int, total_episodes: int | None) -> Workload:
        steps = self._steps_of_each(total_timesteps)
        batches = math.ceil(self.stream.collector.size * self.n_steps / self.batch_size)
        return Workload(steps / self.n_steps * self.n_epochs * batches, steps, self.batch_size)


class EpisodeDataset(ExperienceDataset[Transitions]):
    """Each block is `count` whole episodes. One that outlasts `step_limit` is an error."""

    def __init__(self, stream: ExperienceStream, count: int, step_limit: float = math.inf) -> None:
        super().__init__(stream)
        self.count, self.step_limit = count, step_limit

    def next_block(self) -> Transitions:
        return join(self.stream.play_episodes(self.count, self.step_limit))

    def workload(self, total_timesteps: int, total_episodes: int | None) -> Workload:
        steps = min(total_timesteps, (total_episodes or math.inf) * _TYPICAL_EPISODE_STEPS)
        rows = self.count * _TYPICAL_EPISODE_STEPS
        updates = steps / self.stream.ranks.count / rows
        return Workload(updates, self._steps_of_each(steps), rows, rows_vary=True)


class ReplayDataset(ExperienceDataset[Iterator[Sample]]):
    """Each block is a series of samples: `gradient_steps` of them for each `train_freq` steps.

    Steps are played only as samples are asked for, so they act on the newest weights. A later
    sample reuses the memory of an earlier one. With `priority_alpha`, rows are drawn by priority.
    If the run has demonstrations, they fill the last rows of each sample.
    """

    def __init__(
        self,
        stream: ExperienceStream,
        *,
        buffer_size: int,
        batch_size: int,
        gamma: float,
        learning_starts: int = 0,
        train_freq: int = 1,
        gradient_steps: int = 1,
        n_steps: int = 1,
        priority_alpha: float | None = None,
        hindsight_share: float | None = None,
        demonstration_share: float = 0.25,
    ) -> None:
        super().__init__(stream)
        if batch_size > buffer_size:
            raise OptionError(
                f"batch_size ({batch_size}) cannot exceed buffer_size ({buffer_size})."
            )
        layout = stream.policy.layout
        if stream.replay is None:
            actions = Actor(stream.policy, 1)(layout.blank_inputs(1), 0.0)[0]
            local_ranks = stream.ranks.on_this_machine
            own = buffer_size, layout, priority_alpha, local_ranks, actions, stream.device
            is_plain = hindsight_share is None
            stream.replay = ReplayBuffer(*own) if is_plain else HindsightReplay(stream, *own)
        self.replay = stream.replay
        if isinstance(self.replay, HindsightReplay):
            self.replay.share = hindsight_share or 0.0
        self._shown_rows = min(math.ceil(demonstration_share * batch_size), batch_size - 1)
        self.batch_size, self.gamma, self.n_steps = batch_size, gamma, n_steps
        self.learning_starts, self.train_freq = learning_starts, train_freq
        self._was_warm = False
        whole_round = train_freq * stream.collector.size
        self.batches = whole_round if gradient_steps == -1 else gradient_steps
        fitting = _BYTES_AT_ONCE // (batch_size * layout.row_bytes())
        if priority_alpha is not None:  # Each update changes the odds for the next batch.
            fitting = 1
        at_once = max((n for n in range(1, fitting + 1) if self.batches % n == 0), default=1)
        self._room = self.replay.room(at_once * batch_size)
        self._samples = list(split_rows(self._room.tensors, batch_size))
        own_rows = batch_size - self._shown_rows
        self._mixed = self._room.part(slice(own_rows)), self._room.part(slice(own_rows, batch_size))

    @property
    def shown_rows(self) -> int:
        """How many rows of each sample are demonstrations."""
        return 0 if self.stream.demonstrations is None else self._shown_rows

    def next_block(self) -> Iterator[Sample]:
        # This runs inside `training_step`. Acting is in full precision, even if learning is not.
        stream, replay, device = self.stream, self.replay, self.stream.policy.device
        is_mixed, is_full = torch.is_autocast_enabled(device.type), False
        while not is_full:
            with (
                torch.autocast(device.type, enabled=False) if is_mixed else contextlib.nullcontext()
            ):
                replay.add(stream.take_steps(self.train_freq, for_replay=True))
            if self._is_warm():
                for sample in self._mixed_samples() if self.shown_rows else self._own_samples():
                    yield to_device(sample, device)
            is_full = stream.block_is_full()

    def workload(self, total_timesteps: int, total_episodes: int | None) -> Workload:
        if self.learning_starts >= total_timesteps:
            say(
                "Nothing will be learned from the run's own steps, because"
                " learning_starts is not below total_timesteps."
            )
        learning = self._steps_of_each(max(0, total_timesteps - self.learning_starts))
        updates = learning / self.train_freq * self.batches
        return Workload(updates, self._steps_of_each(total_timesteps), self.batch_size)

    def _own_samples(self) -> Iterator[Sample]:
        replay, source = self.replay, self.stream.shuffling
        for _ in range(self.batches // len(self._samples)):
            chosen = [replay.choose(self.batch_size, source) for _ in self._samples]
            replay.read(np.concatenate(chosen), self.gamma, self.n_steps, self._room)
            for replay.drawn, sample in zip(chosen, self._samples, strict=True):
                yield sample

    def _mixed_samples(self) -> Iterator[Sample]:
        replay, shown, source = self.replay, self.stream.demonstrations, self.stream.shuffling
        assert shown is not None
        for _ in range(self.batches):
            replay.drawn = replay.choose(self.batch_size - self.shown_rows, source)
            replay.read(replay.drawn, self.gamma, self.n_steps, self._mixed[0])
            rows = source.integers(len(shown), size=self.shown_rows)
            shown.read(rows, self.gamma, self.n_steps, self._mixed[1])
            yield self._samples[0]

    def _is_warm(self) -> bool:
        if not self._was_warm and self.stream.progress.timesteps > self.learning_starts:
            self._was_warm = all(self.stream.ranks.gather(len(self.replay) >= self.batch_size))
        return self._was_warm
