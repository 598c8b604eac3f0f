"""The replay buffer of DQN."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.errors import require_memory
from rl_lightning.experience.transitions import Transitions, columns, with_columns


class ReplayBuffer:
    """The newest `capacity` transitions, in arrays that are allocated once."""

    def __init__(self, capacity: int, example: Transitions[Tensor], local_ranks: int = 1) -> None:
        require_memory(
            local_ranks * capacity * sum(column[0].nbytes for column in columns(example)),
            f"A replay buffer of {capacity:,} transitions",
            "Lower buffer_size.",
        )
        self.capacity = capacity
        self._example = example
        self._added = 0
        # The system lends memory as it is first written, so an unfilled buffer costs little.
        self._tensors = [
            torch.empty(capacity, *column.shape[1:], dtype=column.dtype)
            for column in columns(example)
        ]
        self._arrays = [tensor.numpy() for tensor in self._tensors]

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, transitions: Transitions[np.ndarray]) -> None:
        count = len(transitions.rewards)
        kept = min(count, self.capacity)
        self._added += count
        start = (self._added - kept) % self.capacity
        fits = start + kept <= self.capacity
        places = (
            slice(start, start + kept) if fits else np.arange(start, start + kept) % self.capacity
        )
        for array, rows in zip(self._arrays, columns(transitions), strict=True):
            array[places] = rows if kept == count else rows[-kept:]

    def sample(self, size: int, source: np.random.Generator) -> Transitions[Tensor]:
        """`size` different transitions, each as likely as any other."""
        rows = torch.from_numpy(source.choice(len(self), size, replace=False, shuffle=False))
        return with_columns(
            self._example, [tensor.index_select(0, rows) for tensor in self._tensors]
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a copy, the arrays would no longer be views of the tensors."""
        vars(self).update(state, _arrays=[tensor.numpy() for tensor in state["_tensors"]])

    def state_dict(self) -> dict[str, Any]:
        """All but the transitions, which `filled` offers without a copy."""
        return {"added": self._added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._added = state["added"]

    def filled(self) -> list[np.ndarray]:
        """Views of the rows in use, to save from or to load into."""
        return [array[: len(self)] for array in self._arrays]
