"""Times features one by one beside Stable-Baselines3 or sb3-contrib, at two sizes ten times apart.

    python benchmarks/features.py [FEATURE ...]

Each side runs in one process, on one thread. Ours runs twice, and the second time counts, so that
its builds are cached.
"""

import argparse
import contextlib
import io
import json
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from peers import peer_python


def dict_cartpole() -> gymnasium.Env:
    half = spaces.Box(-float("inf"), float("inf"), (2,))
    return TransformObservation(
        gymnasium.make("CartPole-v1"),
        lambda state: {"cart": state[:2], "pole": state[2:]},
        spaces.Dict(cart=half, pole=half),
    )


class MaskedTaxi(gymnasium.Wrapper):
    """sb3-contrib asks for masks by this method."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Taxi-v4"))

    def action_masks(self) -> Any:
        return self.unwrapped.action_mask(self.unwrapped.s).astype(bool)


PPO = dict(n_envs=8, n_steps=32, batch_size=128, n_epochs=4)
DQN = dict(n_envs=1, learning_starts=100, train_freq=4, batch_size=32)
TRAINING = {
    # The environment, steps, our class and options, and the peer's class, policy and options.
    "dict": (dict_cartpole, 2048, "PPO", PPO, "PPO", "MultiInputPolicy", {}),
    "masks": (MaskedTaxi, 2048, "PPO", PPO, "MaskablePPO", "MlpPolicy", {}),
    "recurrent": (
        "CartPole-v1", 1024, "PPO", PPO | {"recurrent": True}, "RecurrentPPO", "MlpLstmPolicy",
        {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False},
    ),
    "1024-envs": (
        "CartPole-v1", 16384, "PPO", dict(n_envs=1024, n_steps=16, batch_size=4096, n_epochs=4),
        "PPO", "MlpPolicy", {},
    ),
    "n-step": ("CartPole-v1", 2000, "DQN", DQN | {"n_steps": 3}, "DQN", "MlpPolicy", {}),
    "distributional": (
        "CartPole-v1", 2000, "DQN", DQN | {"distributional": True}, "QRDQN", "MlpPolicy",
        {"n_quantiles": 32},
    ),
}  # fmt: skip
USING = {"evaluate": 20, "act": 2000, "save": 50_000, "load": 50_000}
"""Episodes, calls, and transitions in the replay."""


def seconds_of(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def ours(feature: str, scale: int, folder: Path) -> float:
    from lightning import Trainer

    import rl_lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = Trainer(accelerator="cpu", default_root_dir=folder, enable_progress_bar=False)
    plain = dict(eval_freq=0, normalize_observations=False, normalize_rewards=False)
    if feature in TRAINING:
        env, steps, algorithm, options, *_ = TRAINING[feature]
        build = getattr(rl_lightning, f"{algorithm}Module")
        model = build(env, total_timesteps=steps * scale, **plain, **options)
        return seconds_of(lambda: trainer.fit(model))

    size = USING[feature] * scale
    if feature == "evaluate":
        model = rl_lightning.PPOModule("Pendulum-v1", n_eval_episodes=size, **plain)
        return seconds_of(lambda: trainer.test(model, verbose=False))
    if feature == "act":
        policy = rl_lightning.PPOModule("CartPole-v1", **plain).policy
        observation = policy.spec.observation_space.sample()
        return seconds_of(lambda: [policy.act(observation) for _ in range(size)])
    options = dict(
        total_timesteps=size, buffer_size=size, learning_starts=size, n_envs=100, **plain
    )
    trainer.fit(rl_lightning.DQNModule("CartPole-v1", **options))
    path = folder / "lightning_logs/version_0/checkpoints/last.ckpt"
    if feature == "save":
        return seconds_of(lambda: trainer.save_checkpoint(path, weights_only=False))
    again = Trainer(accelerator="cpu", default_root_dir=folder, enable_progress_bar=False)
    return seconds_of(
        lambda: again.fit(rl_lightning.DQNModule("CartPole-v1", **options), ckpt_path=path)
    )


def peer(feature: str, scale: int, folder: Path) -> float:
    import sb3_contrib
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    if feature in TRAINING:
        env, steps, _, options, name, policy, networks = TRAINING[feature]
        own = ("n_envs", "recurrent", "distributional")
        shared = {key: value for key, value in options.items() if key not in own}
        build = getattr(sb3, name, None) or getattr(sb3_contrib, name)
        model = build(
            policy, make_vec_env(env, options["n_envs"]), policy_kwargs=networks, **shared
        )
        return seconds_of(lambda: model.learn(steps * scale))

    size = USING[feature] * scale
    if feature == "evaluate":
        model = sb3.PPO("MlpPolicy", "Pendulum-v1")
        return seconds_of(lambda: evaluate_policy(model, make_vec_env("Pendulum-v1", 20), size))
    if feature == "act":
        model = sb3.PPO("MlpPolicy", "CartPole-v1")
        observation = model.observation_space.sample()
        return seconds_of(
            lambda: [model.predict(observation, deterministic=True) for _ in range(size)]
        )
    envs = make_vec_env("CartPole-v1", 100)
    model = sb3.DQN("MlpPolicy", envs, buffer_size=size, learning_starts=size).learn(size)
    saving = seconds_of(
        lambda: (model.save(folder / "model"), model.save_replay_buffer(folder / "replay"))
    )
    if feature == "save":
        return saving
    return seconds_of(
        lambda: sb3.DQN.load(folder / "model", make_vec_env("CartPole-v1", 100)).load_replay_buffer(
            folder / "replay"
        )
    )


def measure(side: str, features: list[str]) -> None:
    torch.set_num_threads(1)
    for feature in features:
        times = []
        for scale in (1, 10):
            for _ in range(2 if side == "ours" and feature in TRAINING else 1):
                with (
                    tempfile.TemporaryDirectory() as folder,
                    contextlib.redirect_stdout(io.StringIO()),
                ):
                    seconds = (ours if side == "ours" else peer)(feature, scale, Path(folder))
            times.append(seconds)
        print(json.dumps(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=[*TRAINING, *USING])
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        measure(arguments.side, arguments.features)
        return
    sides = [
        subprocess.check_output([python, __file__, f"--side={side}", *arguments.features])
        for side, python in (("peer", peer_python("sb3")), ("ours", sys.executable))
    ]
    print("| Feature | Small: SB3 / ours | Ten times larger: SB3 / ours |\n|---|---|---|")
    for feature, *lines in zip(arguments.features, *map(bytes.splitlines, sides), strict=True):
        pairs = zip(*map(json.loads, lines), strict=True)
        cells = [f"{theirs:.2f} / {own:.2f} s ({theirs / own:.1f}x)" for theirs, own in pairs]
        print(f"| {feature} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
