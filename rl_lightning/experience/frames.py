"""The observations of a replay buffer, each frame kept once however many stacks it is part of."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lightning.envs.layout import Arrays, Layout
from rl_lightning.envs.masks import MASK


class FramePool:
    """Numbered slots that each hold one frame of every leaf, and the mask that went with it.

    A stack of observations is then a row of slot numbers.
    """

    def __init__(self, layout: Layout, size: int) -> None:
        self._depth = layout.frames
        self._free: list[int] = []
        self._used = 0
        """Slots from here on have never been handed out."""
        self._layout = layout
        self._size = size
        # The system lends memory as it is first written, so unused slots cost nothing.
        self._arrays = {
            name: np.empty((size, *row.shape[1:]), row.dtype)
            for name, row in self._newest(layout.blank_inputs(1)).items()
        }

    def claim(self) -> int:
        if self._free:
            return self._free.pop()
        self._used += 1
        if self._used > self._size:
            self._grow()
        return self._used - 1

    def release(self, slots: list[int]) -> None:
        self._free += dict.fromkeys(slots)

    def write(self, slots: list[int], inputs: Arrays, rows: Sequence[int]) -> None:
        """Keeps the last frame of these rows."""
        frames = inputs if self._depth == 1 else self._newest(inputs)
        for name, array in self._arrays.items():
            if len(slots) == 1:  # Several times quicker than indexing by a list.
                array[slots[0]] = frames[name][rows[0]]
            else:
                array[slots] = (
                    frames[name] if len(rows) == len(frames[name]) else frames[name][rows]
                )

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
                for name, array in self._arrays.items():
                    array[slots[-1]] = frame[name]
            previous = frame
        return slots

    def read(self, slots: np.ndarray, into: Arrays) -> None:
        """A policy's inputs, from slots `[rows, depth]`."""
        for name, array in self._arrays.items():
            wanted = slots[:, -1] if name == MASK or self._depth == 1 else slots
            array.take(wanted, 0, into[name], "clip")  # Any other mode copies twice.

    def take(self, name: str, slots: np.ndarray) -> np.ndarray:
        return self._arrays[name][slots]

    def state_dict(self) -> dict[str, Any]:
        return {"used": self._used, "free": list(self._free)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._used, self._free = state["used"], state["free"]
        if self._used > self._size:
            self._grow()

    def filled(self) -> list[np.ndarray]:
        return [array[: self._used] for array in self._arrays.values()]

    def _newest(self, inputs: Arrays) -> Arrays:
        return inputs | self._layout.newest(inputs)

    def _grow(self) -> None:
        """Each episode takes a frame more than it has steps, so short ones can outgrow the pool."""
        self._size = self._used * 5 // 4
        for name, array in self._arrays.items():
            self._arrays[name] = np.empty((self._size, *array.shape[1:]), array.dtype)
            self._arrays[name][: len(array)] = array
