"""The observations of a replay buffer, each frame kept once however many stacks it is part of."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.layout import MASK, Arrays, Layout


class FramePool:
    """Numbered slots that each hold one frame of every leaf, and the mask that went with it.

    A stack of observations is then a row of slot numbers.
    """

    def __init__(self, layout: Layout, size: int) -> None:
        self._depth = layout.frames
        self._free: list[int] = []
        self._used = 0
        """Slots from here on have never been handed out."""
        blank = self.newest(layout.blank_inputs(1))
        # The system lends memory as it is first written, so unused slots cost nothing.
        self._arrays = {
            name: np.empty((size, *row.shape[1:]), row.dtype) for name, row in blank.items()
        }

    def newest(self, inputs: Arrays) -> Arrays:
        """The last frame of each row."""
        if self._depth == 1:
            return inputs
        return {name: rows if name == MASK else rows[:, -1] for name, rows in inputs.items()}

    def claim(self) -> int:
        if self._free:
            return self._free.pop()
        self._used += 1
        return self._used - 1

    def release(self, slots: list[int]) -> None:
        self._free += dict.fromkeys(slots)

    def write(self, slots: list[int], frames: Arrays) -> None:
        self._make_room()
        for name, array in self._arrays.items():
            array[slots] = frames[name]

    def store_stack(self, inputs: Arrays, row: int) -> list[int]:
        """Slots for one row's whole stack. A frame that only pads the stack shares a slot."""
        slots: list[int] = []
        previous: Arrays = {}
        for depth in range(self._depth):
            frame = {
                name: rows[row] if name == MASK or self._depth == 1 else rows[row, depth]
                for name, rows in inputs.items()
            }
            if slots and all(np.array_equal(frame[name], previous[name]) for name in frame):
                slots.append(slots[-1])
            else:
                slots.append(self.claim())
                self.write(slots[-1:], frame)
            previous = frame
        return slots

    def read(self, slots: np.ndarray) -> dict[str, Tensor]:
        """A policy's inputs, from slots `[rows, depth]`."""
        latest = torch.from_numpy(slots[:, -1])
        inputs = {}
        for name, array in self._arrays.items():
            frames = torch.from_numpy(array)
            if name == MASK or self._depth == 1:
                inputs[name] = frames.index_select(0, latest)
            else:
                inputs[name] = frames.index_select(0, torch.from_numpy(slots.ravel())).unflatten(
                    0, slots.shape
                )
        return inputs

    def state_dict(self) -> dict[str, Any]:
        return {"used": self._used, "free": list(self._free)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._used, self._free = state["used"], state["free"]
        self._make_room()

    def filled(self) -> list[np.ndarray]:
        return [array[: self._used] for array in self._arrays.values()]

    def _make_room(self) -> None:
        """Each episode takes a frame more than it has steps, so short ones can outgrow the pool."""
        for name, array in self._arrays.items():
            if self._used > len(array):
                self._arrays[name] = np.empty((self._used * 5 // 4, *array.shape[1:]), array.dtype)
                self._arrays[name][: len(array)] = array
