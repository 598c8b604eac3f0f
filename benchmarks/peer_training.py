"""Trains Stable-Baselines3 once, and prints the run as JSON. `results.py` calls it."""

import json
import sys
import time
from typing import Any

import gymnasium
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

CHECKS = 20
CHECK_EPISODES = 20
TEST_EPISODES = 100


def mean_return(model: Any, envs: Any, episodes: int) -> float:
    if isinstance(envs, VecNormalize):
        sync_envs_normalization(model.get_env(), envs)
    return float(evaluate_policy(model, envs, episodes)[0])


class UntilSolved(BaseCallback):
    def __init__(self, envs: Any, interval: int, threshold: float) -> None:
        super().__init__()
        self.envs, self.interval, self.threshold = envs, interval, threshold
        self.curve: list[tuple[int, float, float]] = []
        self.began = time.perf_counter()

    def _on_step(self) -> bool:
        if self.num_timesteps < (len(self.curve) + 1) * self.interval:
            return True
        score = mean_return(self.model, self.envs, CHECK_EPISODES)
        self.curve.append((self.num_timesteps, time.perf_counter() - self.began, score))
        return score < self.threshold


def train(
    algorithm: str, env: str, steps: int, seed: int, threshold: float | None, **options: Any
) -> dict[str, Any]:
    """Without a threshold, nothing is evaluated until the end."""
    envs = make_vec_env(lambda: gymnasium.make(env), options.pop("n_envs", 1), seed)
    judges = make_vec_env(lambda: gymnasium.make(env), CHECK_EPISODES, seed + 10**6)
    if options.pop("normalize", False):
        envs = VecNormalize(envs)
        judges = VecNormalize(judges, training=False, norm_reward=False)
    interval = options.pop("check_every", steps // CHECKS)
    for name, value in options.items():
        if isinstance(value, list):
            options[name] = LinearSchedule(value[0], 0, 1)
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", envs, seed=seed, **options)

    checks = None if threshold is None else UntilSolved(judges, interval, threshold)
    began = time.perf_counter()
    model.learn(steps, checks)
    return {
        "seconds": time.perf_counter() - began,
        "steps": model.num_timesteps,
        "curve": checks.curve if checks else [],
        "last": mean_return(model, judges, TEST_EPISODES),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(train(**json.loads(sys.argv[1]))))
