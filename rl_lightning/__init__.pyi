"""The public names. `__init__.py` reads this file, and imports each on first use."""

from .algorithms.base import RLModule as RLModule
from .algorithms.dqn import DQNBatch as DQNBatch
from .algorithms.dqn import DQNModule as DQNModule
from .algorithms.ppo import PPOBatch as PPOBatch
from .algorithms.ppo import PPOModule as PPOModule
from .algorithms.reinforce import EpisodeBatch as EpisodeBatch
from .algorithms.reinforce import REINFORCEModule as REINFORCEModule
from .algorithms.replay_options import ReplayOptions as ReplayOptions
from .algorithms.sac import SACBatch as SACBatch
from .algorithms.sac import SACModule as SACModule
from .algorithms.target_sync import TargetNetworkSync as TargetNetworkSync
from .checkpoints.policy import load_policy as load_policy
from .errors import OptionError as OptionError
from .experience.collector import Episode as Episode
from .experience.datasets import EpisodeDataset as EpisodeDataset
from .experience.datasets import ReplayDataset as ReplayDataset
from .experience.datasets import RolloutDataset as RolloutDataset
from .experience.replay import ReplayBuffer as ReplayBuffer
from .experience.replay import Sample as Sample
from .experience.transitions import Transitions as Transitions
from .objectives.losses import Loss as Loss
from .objectives.returns import discounted_sums as discounted_sums
from .objectives.returns import td_targets as td_targets
from .policies.actions import forbid as forbid
from .policies.actor_critic import ActorCritic as ActorCritic
from .policies.networks import mlp as mlp
from .policies.policy import Choice as Choice
from .policies.policy import Policy as Policy
from .policies.policy import PolicySpec as PolicySpec
from .policies.q_policy import QPolicy as QPolicy
from .policies.soft_actor_critic import SoftActorCritic as SoftActorCritic
from .reports.curve_plot import plot as plot
from .reports.exporting import export as export
from .reports.policy_plot import plot_policy as plot_policy
from .reports.recording import record as record
from .studies.seeds import train_seeds as train_seeds
from .studies.tuning import tune as tune
from .training.options import Count as Count
from .training.options import Options as Options
from .training.options import Rate as Rate
from .training.options import Share as Share
from .updates.objective import Objective as Objective
from .updates.objective import Update as Update
from .updates.objective import move_towards as move_towards
from .updates.schedules import Schedule as Schedule

__version__: str
__all__: list[str]

def classes_in(package: str) -> list[str]: ...
