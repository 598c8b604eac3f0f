"""TorchRL's batched pendulum as a Gymnasium vector environment. Needs `pip install torchrl`."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torchrl.envs import PendulumEnv

EPISODE_STEPS = 200


class Pendulums(VectorEnv):
    def __init__(self, num_envs: int = 256, device: str = "cpu") -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = num_envs
        self.single_observation_space = spaces.Box(-8, 8, (3,), np.float32)
        self.single_action_space = spaces.Box(-2, 2, (1,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.simulator = PendulumEnv(device=device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.simulator.set_seed(seed)
        settings = self.simulator.gen_params(batch_size=[self.num_envs])
        self.state, self.steps = self.simulator.reset(settings.to(self.simulator.device)), 0
        return self.observe(), {}

    def step(self, actions: torch.Tensor) -> Any:
        self.state = self.simulator.step(self.state.set("action", actions))["next"]
        self.steps += 1
        rewards, is_over = self.state["reward"], self.steps == EPISODE_STEPS
        observations, info = self.observe(), {}
        if is_over:
            observations, info = self.reset()[0], {"final_obs": observations}
        truncated = torch.full_like(rewards, is_over, dtype=torch.bool)
        return observations, rewards, torch.zeros_like(truncated), truncated, info

    def observe(self) -> torch.Tensor:
        angle = self.state["th"]
        return torch.stack([angle.cos(), angle.sin(), self.state["thdot"]], 1)
