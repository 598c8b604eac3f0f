"""The work that both sides do. Option names are Stable-Baselines3's, which ours share."""

from typing import Any, NamedTuple


class Workload(NamedTuple):
    algorithm: str
    env: str
    steps: int
    n_envs: int
    net_arch: list[int]
    options: dict[str, Any]
    is_vectorised: bool = False
    """We step Gymnasium's vectorised version of the task. The peer is rejax, on its own version."""

    @property
    def is_atari(self) -> bool:
        return "NoFrameskip" in self.env


# Stable-Baselines3's defaults, spelt out because ours differ.
_DQN = {
    "gamma": 0.99,
    "buffer_size": 1_000_000,
    "gradient_steps": 1,
    "tau": 1.0,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.05,
    "max_grad_norm": 10.0,
    "learning_starts": 1_000,
    "n_steps": 1,
}
_PPO = {
    "learning_rate": 3e-4,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
}
_SAC = {
    "gamma": 0.99,
    "buffer_size": 1_000_000,
    "learning_starts": 1_000,
    "gradient_steps": 1,
    "tau": 0.005,
    "n_steps": 1,
}

WORKLOADS = {
    "dqn-small": Workload(
        "DQN", "CartPole-v1", 50_000, 1, [64, 64],
        _DQN | dict(batch_size=32, train_freq=4, target_update_interval=500, learning_rate=1e-3),
    ),
    "dqn-cartpole": Workload(
        "DQN", "CartPole-v1", 50_000, 1, [256, 256],
        _DQN | dict(batch_size=64, train_freq=256, gradient_steps=128, target_update_interval=10,
                    learning_rate=2.3e-3, exploration_final_eps=0.04, exploration_fraction=0.16),
    ),
    "ppo-cartpole": Workload(
        "PPO", "CartPole-v1", 100_000, 8, [64, 64],
        _PPO | dict(n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8,
                    learning_rate=1e-3),
    ),
    "ppo-lander": Workload(
        "PPO", "LunarLander-v3", 98_304, 16, [64, 64],
        _PPO | dict(n_steps=1024, batch_size=64, n_epochs=4, gamma=0.999, gae_lambda=0.98,
                    ent_coef=0.01),
    ),
    "ppo-cheetah": Workload(
        "PPO", "HalfCheetah-v5", 40_960, 1, [64, 64],
        _PPO | dict(n_steps=2048, batch_size=64, n_epochs=10),
    ),
    "ppo-wide": Workload(
        "PPO", "CartPole-v1", 1_966_080, 1_024, [64, 64],
        _PPO | dict(n_steps=32, batch_size=8_192, n_epochs=1), is_vectorised=True,
    ),
    "sac-small": Workload(
        "SAC", "Pendulum-v1", 20_000, 1, [64, 64], _SAC | dict(batch_size=128, learning_rate=1e-3)
    ),
    "sac-cheetah": Workload(
        "SAC", "HalfCheetah-v5", 10_000, 1, [256, 256],
        _SAC | dict(batch_size=256, learning_rate=3e-4),
    ),
    "dqn-pong": Workload(
        "DQN", "PongNoFrameskip-v4", 5_000, 1, [],
        _DQN | dict(batch_size=32, train_freq=4, buffer_size=100_000, learning_rate=1e-4,
                    target_update_interval=10_000),
    ),
    "ppo-pong": Workload(
        "PPO", "PongNoFrameskip-v4", 8_192, 8, [],
        _PPO | dict(n_steps=128, batch_size=256, n_epochs=4),
    ),
}  # fmt: skip
