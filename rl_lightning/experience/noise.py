"""Exploration noise, drawn many steps ahead, since each draw has a fixed cost."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Draw = Callable[[np.random.Generator, np.ndarray], np.ndarray]
"""From a generator, and the run's count at each of some steps, to `[steps, environments, ...]`."""

_MAX_STEPS = 256
_MAX_NUMBERS = 2**16


class NoiseSupply:
    def __init__(self, source: np.random.Generator, draw: Draw, shape: tuple[int, ...]) -> None:
        """`shape` is that of one step's noise."""
        self._source = source
        self._draw = draw
        self._size = min(max(_MAX_NUMBERS // math.prod(shape), 1), _MAX_STEPS)
        self._rows: np.ndarray | None = None
        self._used = 0
        self._state_before = source.bit_generator.state
        self._timesteps = self._stride = 0

    def expect(self, timesteps: int, stride: int) -> None:
        """The next step is at `timesteps`, and each adds `stride`."""
        self._timesteps, self._stride = timesteps, stride

    def take(self) -> np.ndarray:
        if self._rows is None:
            steps = np.arange(-self._used, self._size - self._used)
            self._rows = self._draw(self._source, self._timesteps + self._stride * steps)
        row = self._rows[self._used]
        self._used += 1
        self._timesteps += self._stride
        if self._used == self._size:
            self._rows, self._used, self._state_before = None, 0, self._source.bit_generator.state
        return row

    def state_dict(self) -> dict[str, Any]:
        """The rows in hand are drawn again on resume, so a changed epsilon applies at once."""
        return {"source": self._state_before, "used": self._used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source.bit_generator.state = self._state_before = state["source"]
        self._rows, self._used = None, state["used"]
