"""Keeps DQN's target network in step with the network that learns."""

from typing import Any

import torch
from lightning import Callback, Trainer
from torch import nn

from rl_lightning.experience.progress import Progress


class TargetNetworkSync(Callback):
    """Every `interval` environment steps, moves the target by the share `tau` towards the source.

    A Lightning batch holds many rounds of DQN, so the module calls `on_steps_collected` after each.
    """

    def __init__(self, source: nn.Module, target: nn.Module, interval: int, tau: float) -> None:
        self.source = source
        self.target = target
        self.interval = interval
        self.tau = tau
        self._seen_steps = 0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._seen_steps = pl_module.num_timesteps
        # The source may have been given other weights since it was built.
        if self._seen_steps == 0:
            self.sync(1.0)

    def on_steps_collected(self, progress: Progress) -> None:
        due = progress.multiples_since(self._seen_steps, self.interval)
        self._seen_steps = progress.timesteps
        if due:
            # The source stood still meanwhile, so several moves add up to one.
            self.sync(1 - (1 - self.tau) ** due)

    @torch.no_grad()
    def sync(self, share: float) -> None:
        """Buffers, such as the statistics of BatchNorm, are always copied whole."""
        for own, other in zip(self.target.parameters(), self.source.parameters(), strict=True):
            own.copy_(other) if share == 1 else own.lerp_(other, share)
        for buffer, source in zip(self.target.buffers(), self.source.buffers(), strict=True):
            buffer.copy_(source)
