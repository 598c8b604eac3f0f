"""Keeps a target network in step with the network that learns."""

from typing import cast

from lightning import Callback, LightningModule, Trainer
from torch import nn

from rl_lightning.algorithms.base import RLModule
from rl_lightning.updates.objective import move_towards


class TargetNetworkSync(Callback):
    """Every `interval` environment steps, moves the target by the share `tau` to the source."""

    def __init__(self, source: nn.Module, target: nn.Module, interval: int, tau: float) -> None:
        self.source, self.target = source, target
        self.interval, self.tau = interval, tau
        self._intervals = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = cast(RLModule, pl_module).num_timesteps
        self._intervals = steps // self.interval
        if steps == 0:  # The source may have been given other weights since it was built.
            move_towards(self.target, self.source, 1)

    def on_steps_collected(self, trainer: Trainer, pl_module: RLModule) -> None:
        if due := pl_module.num_timesteps // self.interval - self._intervals:
            self._intervals += due
            # The source stood still meanwhile, so several moves add up to one.
            move_towards(self.target, self.source, 1 - (1 - self.tau) ** due)
