"""A goal environment: flip one bit a step until the row equals the goal.

With 15 bits, random play almost never gets there, so only hindsight has anything to learn from.
The task is that of Andrychowicz et al. (2017).
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class BitFlip(gymnasium.Env):
    def __init__(self, bits: int = 15) -> None:
        row = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=row, desired_goal=row)
        self.action_space = spaces.Discrete(bits)
        self.bits = bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.row, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.row[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.row, self.goal, {})
        success = self.compute_terminated(self.row, self.goal, {})
        return self.observe(), reward, success, self.steps == self.bits, {"is_success": success}

    def observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.row.copy(), "desired_goal": self.goal.copy()}

    # With `axis=-1`, both methods also take many rows at once, which is quicker.

    def compute_terminated(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return (achieved == desired).all(axis=-1)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved, desired, info) - 1.0
