"""DQN, REINFORCE and PPO as PyTorch Lightning modules on Gymnasium."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_lightning.algorithms.dqn import DQNModule as DQNModule
    from rl_lightning.algorithms.ppo import PPOModule as PPOModule
    from rl_lightning.algorithms.reinforce import REINFORCEModule as REINFORCEModule
    from rl_lightning.checkpoints.policy import load_policy as load_policy
    from rl_lightning.objectives.losses import Loss as Loss
    from rl_lightning.policies.policy import Policy as Policy
    from rl_lightning.reports.curve_plot import plot as plot
    from rl_lightning.reports.exporting import export as export
    from rl_lightning.reports.policy_plot import plot_policy as plot_policy
    from rl_lightning.reports.recording import record as record
    from rl_lightning.studies.seeds import train_seeds as train_seeds
    from rl_lightning.studies.tuning import tune as tune
    from rl_lightning.training.schedules import Schedule as Schedule

__version__ = "0.1.0"

# Imported on first use: Lightning takes seconds to load, and `--help`, environment workers and
# `load_policy` have no need of it.
_HOMES = {
    "DQNModule": "algorithms.dqn",
    "PPOModule": "algorithms.ppo",
    "REINFORCEModule": "algorithms.reinforce",
    "load_policy": "checkpoints.policy",
    "plot": "reports.curve_plot",
    "plot_policy": "reports.policy_plot",
    "record": "reports.recording",
    "export": "reports.exporting",
    "train_seeds": "studies.seeds",
    "tune": "studies.tuning",
    "Loss": "objectives.losses",
    "Policy": "policies.policy",
    "Schedule": "training.schedules",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
