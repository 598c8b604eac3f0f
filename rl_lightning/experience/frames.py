"""The observations of a replay buffer, each frame kept once however many stacks it is part of."""

from typing import Any

import numpy as np

from rl_lightning.envs.arrays import Array, Device, empty, on, take
from rl_lightning.envs.layout import Arrays, Layout
from rl_lightning.envs.masks import MASK


class FramePool:
    """Numbered slots that each hold one frame of every leaf, and the mask that went with it.

    A stack of observations is then a row of slot numbers.
    """

    def __init__(self, layout: Layout, size: int, device: Device) -> None:
        self.device = device
        self._depth = layout.frames
        self._free: list[int] = []
        self._used = 0
        """Slots from here on have never been handed out."""
        self._layout = layout
        self._blank = self.newest(layout.blank_inputs(1))
        self._arrays: Arrays = {}
        self._allocate(size)

    def newest(self, inputs: Arrays) -> Arrays:
        """The last frame of each row."""
        return inputs if self._depth == 1 else inputs | self._layout.newest(inputs)

    def store(self, frames: Arrays) -> np.ndarray:
        """Returns a slot for each row."""
        count = len(next(iter(frames.values())))
        reused, first = self._free[max(len(self._free) - count, 0) :], self._used
        del self._free[len(self._free) - len(reused) :]
        self._used += count - len(reused)
        self._make_room()
        slots = np.array([*reused, *range(first, self._used)], np.int64)
        for name, array in self._arrays.items():
            array[on(self.device, slots)] = on(self.device, frames[name])
        return slots

    def store_stacks(self, inputs: Arrays, rows: np.ndarray) -> np.ndarray:
        """Slots `[rows, depth]` for whole stacks. A frame that only pads a stack shares a slot."""
        stacks = {name: take(array, rows) for name, array in inputs.items()}
        if self._depth == 1:
            return self.store(stacks)[:, None]
        is_new = np.zeros((len(rows), self._depth), bool)
        is_new[:, 0] = True
        for name in stacks.keys() - {MASK}:
            differs = stacks[name][:, 1:] != stacks[name][:, :-1]
            is_new[:, 1:] |= on(None, differs.reshape(len(rows), self._depth - 1, -1).any(2))
        owners, depths = is_new.nonzero()
        frames = {
            name: array[owners] if name == MASK else array[owners, depths]
            for name, array in stacks.items()
        }
        return self.store(frames)[is_new.cumsum() - 1].reshape(is_new.shape)

    def release(self, slots: np.ndarray) -> None:
        self._free += slots.tolist()

    def read(self, slots: np.ndarray, into: Arrays) -> None:
        """A policy's inputs, from slots `[rows, depth]`."""
        for name, array in self._arrays.items():
            wanted = slots[:, -1] if name == MASK or self._depth == 1 else slots
            if self.device is None:
                array.take(wanted, 0, into[name], "clip")  # Any other mode copies twice.
            else:
                into[name][...] = take(array, wanted)

    def take(self, name: str, slots: np.ndarray) -> Array:
        return self._arrays[name][slots]

    def state_dict(self) -> dict[str, Any]:
        return {"used": self._used, "free": list(self._free)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._used, self._free = state["used"], state["free"]
        self._make_room()

    def filled(self) -> list[Array]:
        return [array[: self._used] for array in self._arrays.values()]

    def _make_room(self) -> None:
        """Each episode takes a frame more than it has steps, so short ones can outgrow the pool."""
        if self._used > self._size:
            self._allocate(self._used * 5 // 4)

    def _allocate(self, size: int) -> None:
        """The system lends memory as it is first written, so unused slots cost nothing."""
        self._size = size
        for name, row in self._blank.items():
            array = empty(self.device, size, row)
            if name in self._arrays:
                array[: len(self._arrays[name])] = self._arrays[name]
            self._arrays[name] = array
