"""CartPole-v1's equations on tensors, reset in the same step, as a batched simulator would be."""

from typing import Any

import gymnasium
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

_TIME_LIMIT = 500


class TensorCartPole(VectorEnv):
    def __init__(self, num_envs: int, device: str) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs, self.device = num_envs, device
        self.task = task = gymnasium.make("CartPole-v1").unwrapped
        self.single_observation_space = task.observation_space
        self.single_action_space = task.action_space
        self.observation_space = batch_space(task.observation_space, num_envs)
        self.action_space = batch_space(task.action_space, num_envs)
        self.source = torch.Generator(device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.source.manual_seed(seed)
        self.state, self.steps = self.starts(), torch.zeros(self.num_envs, device=self.device)
        return self.state, {}

    def step(self, actions: torch.Tensor) -> Any:
        task, (_, speed, angle, spin) = self.task, self.state.T
        sin, cos, force = angle.sin(), angle.cos(), (2 * actions - 1) * task.force_mag
        push = (force + task.polemass_length * spin**2 * sin) / task.total_mass
        inertia = task.length * (4 / 3 - task.masspole / task.total_mass * cos**2)
        turn = (task.gravity * sin - cos * push) / inertia
        shove = push - task.polemass_length / task.total_mass * turn * cos
        last = self.state + task.tau * torch.stack([speed, shove, spin, turn], 1)

        has_fallen = last[:, 2].abs() > task.theta_threshold_radians
        terminated = has_fallen | (last[:, 0].abs() > task.x_threshold)
        truncated = self.steps + 1 >= _TIME_LIMIT
        ended = terminated | truncated
        self.state = torch.where(ended[:, None], self.starts(), last)
        self.steps = (self.steps + 1) * ~ended
        return self.state, torch.ones_like(angle), terminated, truncated, {"final_obs": last}

    def starts(self) -> torch.Tensor:
        blank = torch.empty(self.num_envs, 4, device=self.device)
        return blank.uniform_(-0.05, 0.05, generator=self.source)
