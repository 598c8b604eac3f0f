"""Scores an Atari policy in Gymnasium's own wrappers, with nothing of ours but `policy.act`.

python benchmarks/plain_atari.py RUN/checkpoints/last.ckpt BreakoutNoFrameskip-v4 --games 40
"""

import argparse

import ale_py
import gymnasium
import joblib
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from rl_lightning import load_policy
from rl_lightning.training.evaluation import Score


def play(checkpoint: str, env_id: str, seed: int, greedy: bool) -> float:
    gymnasium.register_envs(ale_py)
    policy = load_policy(checkpoint)
    side = policy.spec.observation_space.shape[0]
    game = AtariPreprocessing(gymnasium.make(env_id, frameskip=1), screen_size=side)
    env = FrameStackObservation(game, 4)
    np.random.seed(seed)
    (observation, _), score, done = env.reset(seed=seed), 0.0, False
    while not done:
        observation, reward, *endings, _ = env.step(policy.act(observation, greedy))
        score, done = score + reward, any(endings)
    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("env")
    parser.add_argument("--games", type=int, default=20)
    parser.add_argument("--greedy", action="store_true")
    arguments = parser.parse_args()
    games = (
        joblib.delayed(play)(arguments.checkpoint, arguments.env, seed, arguments.greedy)
        for seed in range(arguments.games)
    )
    print(Score.of(joblib.Parallel(-1)(games)))


if __name__ == "__main__":
    main()
