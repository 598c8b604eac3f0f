"""The replay buffer, for actions of any type."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.arrays import Array, Device, concatenate, device_of, on
from rl_lightning.envs.layout import Arrays, Layout
from rl_lightning.experience.batches import map_columns
from rl_lightning.experience.collector import Step
from rl_lightning.experience.frames import FramePool
from rl_lightning.experience.priorities import Priorities
from rl_lightning.memory import require_memory

_NONE = -1
_CHOICES = np.zeros(1, np.int64)
_SPARE_FRAMES = 0.1  # Room for each episode's last frame, if episodes average 10 steps or more.


class Sample(NamedTuple):
    observations: dict[str, Tensor]
    actions: Tensor
    rewards: Tensor
    """The discounted sum of the environment's own rewards, over up to n steps."""
    next_observations: dict[str, Tensor]
    """After those steps."""
    discounts: Tensor
    """For the value of `next_observations`: γ to the number of steps, or 0 after termination."""


class SampleRoom:
    """Tensors that samples are read into again and again, which is quicker than making new ones."""

    def __init__(self, layout: Layout, actions: np.ndarray, rows: int, device: Device) -> None:
        inputs, numbers = layout.blank_inputs(rows), np.zeros(rows, np.float32)
        blank = Sample(inputs, _like(actions, rows), numbers, inputs, numbers)  # type: ignore[arg-type]
        self.tensors: Sample = map_columns(torch.tensor, blank)
        self.arrays = map_columns(Tensor.numpy, self.tensors)
        for name in ("observations", "next_observations") if device else ():
            own = {key: on(device, each) for key, each in getattr(self.tensors, name).items()}
            for sample in (self.tensors, self.arrays):
                getattr(sample, name).update(own)

    def part(self, rows: slice) -> Self:
        part = copy.copy(self)
        part.tensors, part.arrays = map_columns(lambda own: own[rows], (self.tensors, self.arrays))
        return part


class ReplayBuffer:
    """The newest `capacity` transitions, in arrays that are allocated once.

    A row holds no observation, but the pool's slots of its stack and of the frame that followed.
    """

    def __init__(
        self,
        capacity: int,
        layout: Layout,
        alpha: float | None = None,
        local_ranks: int = 1,
        actions: np.ndarray = _CHOICES,
        device: Device = None,
    ) -> None:
        """With `alpha`, rows are sampled by priority. `actions` shows their shape and type.

        `device` holds the observations.
        """
        frames = int(capacity * (1 + _SPARE_FRAMES))
        size = frames * layout.row_bytes() / layout.frames + capacity * (
            4 * layout.frames + 24 + actions.nbytes
        )
        what = f"A replay buffer of {capacity:,} transitions"
        require_memory(local_ranks * size, what, "Lower buffer_size.")
        self.capacity = capacity
        self._layout = layout
        self.priorities = None if alpha is None else Priorities(capacity, alpha)
        self._pool = FramePool(layout, frames, device)
        index = np.int32 if capacity * (layout.frames + 1) < 2**31 else np.int64
        self._slots = np.empty((capacity, layout.frames + 1), index)
        self._following = np.empty(capacity, index)
        """The row of the same episode's next step."""
        self._actions = _like(actions, capacity)
        self._rewards = np.empty(capacity, np.float32)
        self._terminated = np.empty(capacity, bool)
        self.drawn = np.empty(0, index)
        """The rows of the latest sample."""
        self._added = 0
        self._latest = np.empty(0, np.int64)
        """For each environment in the middle of an episode, the number of its newest transition."""

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, steps: Sequence[Step]) -> None:
        held, capacity, pool, slots = len(self), self.capacity, self._pool, self._slots
        kept, before, terminated = self._link(steps)
        rows = np.arange(self._added - len(before), self._added)
        if self._added > capacity:
            rows %= capacity
            self._evict(rows if held == capacity else rows[rows < held])

        def columns(inputs: list[Arrays]) -> Arrays:
            return {name: concatenate([each[name] for each in inputs])[kept] for name in inputs[0]}

        self._actions[rows] = on(None, concatenate([step.actions for step in steps]))[kept]
        self._rewards[rows] = concatenate([step.rewards for step in steps])[kept]
        self._terminated[rows], self._following[rows] = terminated, _NONE
        if self.priorities is not None:
            self.priorities.admit(rows)
        slots[rows, -1] = pool.store(columns([pool.newest(s.next_observations) for s in steps]))

        is_first = before < max(self._added - capacity, 0)  # Or the first that is still here.
        if len(starts := is_first.nonzero()[0]):
            stacks = columns([step.observations for step in steps])
            slots[rows[starts], :-1] = pool.store_stacks(stacks, starts)
            rows, before = rows[~is_first], before[~is_first]
        before = before % capacity
        self._following[before] = rows
        for depth in reversed(range(self._layout.frames)):  # The row before may be new as well.
            slots[rows, depth] = slots[before, depth + 1]

    def cut(self, envs: Iterable[int]) -> None:
        """These environments have left their episodes unfinished."""
        self._latest[[env for env in envs if env < len(self._latest)]] = _NONE

    def choose(self, size: int, source: np.random.Generator) -> np.ndarray:
        """Rows by priority; or else different rows, each as likely as any other."""
        if self.priorities is not None:
            return self.priorities.sample(size, source)
        count = len(self)
        if size * size < count:  # A first try is then likely to do, and is several times quicker.
            rows = (source.random(size) * count).astype(np.int64)
            if len(set(rows.tolist())) == size:
                return rows
        return source.choice(count, size, replace=False, shuffle=False)

    def importance(self, beta: float) -> Tensor:
        """Weights for the rows of the latest sample, which undo the share `beta` of its bias."""
        assert self.priorities is not None
        return torch.from_numpy(self.priorities.weights(self.drawn, beta)).float()

    def reprioritize(self, errors: Tensor) -> None:
        """Of the rows of the latest sample."""
        assert self.priorities is not None
        self.priorities.update(self.drawn, errors[: len(self.drawn)].cpu().numpy())

    def room(self, rows: int) -> SampleRoom:
        return SampleRoom(self._layout, self._actions, rows, self._pool.device)

    def sibling(self, capacity: int) -> "ReplayBuffer":
        """An empty, plain buffer for the same kind of steps."""
        return ReplayBuffer(capacity, self._layout, None, 1, self._actions[:1], self._pool.device)

    def read(
        self, rows: np.ndarray, gamma: float, n_steps: int = 1, into: SampleRoom | None = None
    ) -> Sample:
        """Looks up to `n_steps` ahead from each row, but never past the end of its episode."""
        into = into or self.room(len(rows))
        self._read(rows, gamma, n_steps, into, self._outcomes)
        return into.tensors

    def state_dict(self) -> dict[str, Any]:
        """All but the arrays, which `filled` offers without a copy."""
        return {
            "added": self._added,
            "latest": {env: n for env, n in enumerate(self._latest.tolist()) if n != _NONE},
            "pool": self._pool.state_dict(),
            "largest_priority": self.priorities and self.priorities.largest,
        }

    def load(self, state: dict[str, Any], fill: Callable[[np.ndarray], None]) -> None:
        """`fill` writes what was saved into each array of `filled`, in turn."""
        self._added, latest = state["added"], state["latest"]
        self._latest = np.full(max(latest, default=-1) + 1, _NONE)
        self._latest[list(latest)] = list(latest.values())
        self._pool.load_state_dict(state["pool"])
        if self.priorities is not None:
            self.priorities.leaves[:] = 0
        for array in self.filled():
            fill(own := on(None, array))
            array[...] = on(device_of(array), own)
        if self.priorities is not None:
            self.priorities.largest = state["largest_priority"]
            self.priorities.rebuild()

    def filled(self) -> list[Array]:
        """Views of all that is in use."""
        arrays: list[np.ndarray] = [
            self._actions,
            self._rewards,
            self._terminated,
            self._slots,
            self._following,
        ]
        if self.priorities is not None:
            arrays.append(self.priorities.leaves)
        return [array[: len(self)] for array in arrays] + self._pool.filled()

    def _outcomes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rewards, and whether each step terminated."""
        return self._rewards[rows], self._terminated[rows]

    def _read(
        self,
        rows: np.ndarray,
        gamma: float,
        n_steps: int,
        into: SampleRoom,
        outcomes: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    ) -> None:
        observations, actions, rewards, next_observations, discounts = into.arrays
        actions[:], discounts[:], last = self._actions[rows], gamma, rows
        rewards[:], terminated = outcomes(rows)
        for _ in range(n_steps - 1):
            following = self._following[last]
            goes_on = (following != _NONE) & ~terminated
            last = np.where(goes_on, following, last)
            more, terminated = outcomes(last)
            np.add(rewards, discounts * more, out=rewards, where=goes_on)
            np.multiply(discounts, gamma, out=discounts, where=goes_on)
        discounts[terminated] = 0
        slots = self._slots.take(rows, 0)
        self._pool.read(slots[:, :-1], observations)
        self._pool.read(
            (slots if last is rows else self._slots.take(last, 0))[:, 1:], next_observations
        )

    def _link(self, steps: Sequence[Step]) -> tuple[Any, np.ndarray, np.ndarray]:
        """Numbers the real rows of these steps, and returns the places of those that there is room
        for. For each, also the number of its episode's step before, and whether it terminated."""
        size, first = len(steps[0].rewards), self._added
        count = size * len(steps)
        self._added += sum([len(step.stepped) for step in steps])
        # For each environment its newest row: before the first step, and then after each.
        newest, terminated = np.arange(first - size, first + count), np.zeros(count, bool)
        newest[:size] = _NONE
        newest[: len(self._latest)] = self._latest
        kept: Any = slice(-self.capacity, None)
        if self._added < first + count:
            real = np.concatenate([size * n + np.array(s.stepped) for n, s in enumerate(steps)])
            newest[size:], kept = _NONE, real[kept]  # One that is idle has ended its episode.
            newest[size + real] = np.arange(first, self._added)
        for time, step in enumerate(steps):
            for env, ending in step.endings.items():
                newest[size * (time + 1) + env] = _NONE
                terminated[size * time + env] = ending.terminated
            for env in step.lives_lost:
                terminated[size * time + env] = True
        self._latest = newest[count:]
        return kept, newest[:count][kept], terminated[kept]

    def _evict(self, rows: np.ndarray) -> None:
        """Frees the frames that each episode's next step, if there is one, does not share."""
        slots = self._slots[rows]
        is_free = np.ones(slots.shape, bool)
        is_free[:, :-1] = slots[:, :-1] != slots[:, 1:]  # Padding shares a slot.
        is_free[self._following[rows] != _NONE, 1:] = False
        self._pool.release(slots[is_free])


def _like(actions: np.ndarray, rows: int) -> np.ndarray:
    return np.zeros((rows, *actions.shape[1:]), actions.dtype)
