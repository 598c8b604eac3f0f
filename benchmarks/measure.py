"""Times one workload on one side, and prints the result as JSON. `speed.py` calls it."""

import argparse
import importlib
import json
import resource
import sys
import tempfile
import time
from typing import Any

from workloads import WORKLOADS, Workload

Result = tuple[float, int, int]
"""Seconds, steps and updates."""
_TEXTBOOK = {"DQN": dict(loss="huber", double=False), "SAC": dict(batch_norm=False, policy_delay=1)}


def our_module(workload: Workload, **options: Any) -> Any:
    import rl_lightning

    return getattr(rl_lightning, f"{workload.algorithm}Module")(
        workload.env,
        total_timesteps=workload.steps,
        n_envs=workload.n_envs,
        net_arch=workload.net_arch,
        activation="tanh" if workload.algorithm == "PPO" else "relu",
        layer_norm=False,
        normalize_observations=False,
        normalize_rewards=False,
        eval_freq=0,
        **_TEXTBOOK.get(workload.algorithm, {}),
        **workload.options,
        **options,
    )


def ours(workload: Workload, arguments: argparse.Namespace) -> Result:
    import torch
    from lightning import Trainer, seed_everything

    torch.zeros(1, device=arguments.device)  # The peers start their device before `learn`, too.
    seed_everything(arguments.seed)
    model = our_module(workload, compile=arguments.compile)
    with tempfile.TemporaryDirectory() as folder:  # Logging and checkpointing stay on.
        trainer = Trainer(accelerator=arguments.device, devices=1, default_root_dir=folder)
        began = time.perf_counter()
        trainer.fit(model)
        return time.perf_counter() - began, model.num_timesteps, model.num_updates


def sb3(workload: Workload, arguments: argparse.Namespace) -> Result:
    import torch

    torch.set_num_threads(arguments.threads)
    model = peer_model("stable_baselines3", workload, arguments, net_arch=workload.net_arch)
    began = time.perf_counter()
    model.learn(workload.steps)
    learner = model.critic if workload.algorithm == "SAC" else model.policy
    adam_state = next(iter(learner.optimizer.state.values()))
    return time.perf_counter() - began, model.num_timesteps, int(adam_state["step"])


def sbx(workload: Workload, arguments: argparse.Namespace) -> Result:
    import flax.linen

    if workload.is_atari:
        networks = {}  # Its default is the Nature CNN.
    elif workload.algorithm != "PPO":
        networks = {"net_arch": workload.net_arch}
    else:
        networks = {"net_arch": workload.net_arch, "activation_fn": flax.linen.tanh}
    model = peer_model("sbx", workload, arguments, **networks)
    began = time.perf_counter()
    model.learn(workload.steps)
    state = model.policy.actor_state if workload.algorithm == "PPO" else model.policy.qf_state
    updates = int(state.step)  # Waits for JAX to finish.
    return time.perf_counter() - began, model.num_timesteps, updates


def peer_model(
    package: str, workload: Workload, arguments: argparse.Namespace, **networks: Any
) -> Any:
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    options = dict(workload.options)
    if package == "sbx" and workload.algorithm == "DQN":
        del options["max_grad_norm"]  # It has no such option, and does not clip.
    if workload.is_atari:
        importlib.import_module("ale_py")
        envs = VecFrameStack(make_atari_env(workload.env, workload.n_envs, arguments.seed), 4)
    else:
        envs = make_vec_env(workload.env, workload.n_envs, arguments.seed)
    return getattr(importlib.import_module(package), workload.algorithm)(
        "CnnPolicy" if workload.is_atari else "MlpPolicy",
        envs,
        policy_kwargs=networks,
        seed=arguments.seed,
        device=arguments.device,
        **options,
    )


def main() -> None:
    sides = {"ours": ours, "sb3": sb3, "sbx": sbx}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=sides)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", default="auto")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the steps")
    arguments = parser.parse_args()

    workload = WORKLOADS[arguments.workload]
    workload = workload._replace(steps=round(workload.steps * arguments.scale))
    seconds, steps, updates = sides[arguments.side](workload, arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6
    print(json.dumps({"seconds": seconds, "steps": steps, "updates": updates, "mb": megabytes}))


if __name__ == "__main__":
    main()
