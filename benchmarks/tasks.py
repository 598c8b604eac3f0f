"""What `results.py` trains on, and how Stable-Baselines3 is set for each task."""

from typing import Any, NamedTuple

import gymnasium
from gymnasium import wrappers


class Race(NamedTuple):
    """A task that both sides solve with their own tuned settings."""

    env: str
    threshold: float
    zoo_steps: int
    zoo: dict[str, Any]
    """From RL Zoo 2.9.2. A rate in a list falls linearly to 0."""


_ZOO_DQN = dict(
    learning_rate=6.3e-4, batch_size=128, buffer_size=50_000, learning_starts=0, train_freq=4,
    gradient_steps=-1, target_update_interval=250, exploration_fraction=0.12,
    exploration_final_eps=0.1, policy_kwargs={"net_arch": [256, 256]},
)  # fmt: skip

RACES = {
    "ppo/cartpole": Race(
        "CartPole-v1", 475, 100_000,
        dict(n_envs=8, n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8,
             learning_rate=[1e-3], clip_range=[0.2]),
    ),
    "ppo/acrobot": Race(
        "Acrobot-v1", -100, 1_000_000,
        dict(n_envs=16, n_steps=256, n_epochs=4, gae_lambda=0.94, normalize=True),
    ),
    "ppo/pendulum": Race(
        "Pendulum-v1", -200, 100_000,
        dict(n_envs=4, n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True,
             sde_sample_freq=4),
    ),
    "ppo/lunarlander": Race(
        "LunarLander-v3", 200, 1_000_000,
        dict(n_envs=16, n_steps=1024, n_epochs=4, gamma=0.999, gae_lambda=0.98, ent_coef=0.01),
    ),
    "dqn/cartpole": Race(
        "CartPole-v1", 475, 50_000,
        dict(learning_rate=2.3e-3, batch_size=64, buffer_size=100_000, learning_starts=1000,
             train_freq=256, gradient_steps=128, target_update_interval=10,
             exploration_fraction=0.16, exploration_final_eps=0.04,
             policy_kwargs={"net_arch": [256, 256]}),
    ),
    "dqn/acrobot": Race("Acrobot-v1", -100, 100_000, _ZOO_DQN),
    "dqn/lunarlander": Race("LunarLander-v3", 200, 100_000, _ZOO_DQN),
}  # fmt: skip

PUBLISHED = {
    "dqn/mountaincar": -100.8,
    "ppo/mountaincar-continuous": 88.3,
    "ppo/lunarlander-continuous": 270.9,
    "ppo/bipedalwalker": 287.9,
    "ppo/hopper": 2410,
    "ppo/halfcheetah": 5819,
    "reinforce/cartpole": None,
    "reinforce/acrobot": None,
    "reinforce/lunarlander": None,
    "dqn/cartpole-rainbow": None,
    "dqn/cartpole-textbook": None,
    "reinforce/cartpole-textbook": None,
    "ppo/pendulum-textbook": None,
    "dqn/taxi": None,
    "ppo/taxi": None,
    "ppo/minigrid-doorkey": None,
}
"""Configs that are only scored, with the figure in RL Zoo's `benchmark.md`."""


class Untuned(NamedTuple):
    """A task that both sides meet with their defaults."""

    env: str
    steps: int
    held_out: bool = False
    """It played no part in choosing our defaults."""


UNTUNED = {
    "DQN": [
        Untuned("CartPole-v1", 50_000),
        Untuned("Acrobot-v1", 50_000),
        Untuned("LunarLander-v3", 50_000),
        Untuned("FrozenLake-v1", 50_000),
        Untuned("tasks:Cliff", 50_000),
        Untuned("Taxi-v4", 50_000, held_out=True),
        Untuned("tasks:SmallRewards", 50_000, held_out=True),
        Untuned("tasks:LargeRewards", 50_000, held_out=True),
        Untuned("tasks:DiscretePole", 50_000, held_out=True),
    ],
    "PPO": [
        Untuned("CartPole-v1", 50_000),
        Untuned("Pendulum-v1", 50_000),
        Untuned("LunarLander-v3", 50_000),
        Untuned("FrozenLake-v1", 50_000),
        Untuned("Hopper-v5", 50_000),
        Untuned("Acrobot-v1", 50_000),
        Untuned("tasks:SmallRewards", 50_000, held_out=True),
        Untuned("Reacher-v5", 50_000, held_out=True),
        Untuned("HalfCheetah-v5", 50_000, held_out=True),
    ],
}


def _small_rewards() -> gymnasium.Env:
    return wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: reward / 1000)


def _large_rewards() -> gymnasium.Env:
    pendulum = wrappers.DiscretizeAction(gymnasium.make("Pendulum-v1"), 5)
    return wrappers.TransformReward(pendulum, lambda reward: reward * 100)


def _discrete_pole() -> gymnasium.Env:
    return wrappers.DiscretizeAction(gymnasium.make("InvertedPendulum-v5"), 5)


gymnasium.register("SmallRewards", _small_rewards, max_episode_steps=500)
gymnasium.register("LargeRewards", _large_rewards, max_episode_steps=200)
gymnasium.register("DiscretePole", _discrete_pole, max_episode_steps=1000)
gymnasium.register("Cliff", lambda: gymnasium.make("CliffWalking-v1"), max_episode_steps=200)
