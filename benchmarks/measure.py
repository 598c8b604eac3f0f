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
_SAME_IN_REJAX = ("learning_rate", "gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm")
_TEXTBOOK = {"DQN": dict(loss="huber", double=False), "SAC": dict(batch_norm=False, policy_delay=1)}


def our_module(
    workload: Workload, tensors_on: str | None = None, with_defaults: bool = False, **options: Any
) -> Any:
    import gymnasium
    from tensor_cartpole import TensorCartPole

    import rl_lightning

    def vectorised() -> Any:
        if tensors_on:
            return TensorCartPole(workload.n_envs, tensors_on)
        return gymnasium.make_vec(workload.env, workload.n_envs)

    learning = dict(
        net_arch=workload.net_arch,
        activation="tanh" if workload.algorithm == "PPO" else "relu",
        layer_norm=False,
        normalize_observations=False,
        normalize_rewards=False,
        **_TEXTBOOK.get(workload.algorithm, {}),
        **workload.options,
    )
    if with_defaults:  # The same number of steps is learned from, in our own way.
        learning = {"learning_starts": workload.options["learning_starts"]}
    return getattr(rl_lightning, f"{workload.algorithm}Module")(
        vectorised if workload.is_vectorised else workload.env,
        total_timesteps=workload.steps,
        n_envs=workload.n_envs,
        eval_freq=0,
        **learning,
        **options,
    )


def ours(workload: Workload, arguments: argparse.Namespace) -> Result:
    import torch
    from lightning import Trainer, seed_everything

    torch.zeros(1, device=arguments.device)  # The peers start their device before `learn`, too.
    seed_everything(arguments.seed)
    has_tensors = arguments.tensors or arguments.device != "cpu"
    model = our_module(
        workload,
        arguments.device if has_tensors else None,
        arguments.defaults,
        compile=arguments.compile,
    )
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


def rejax(workload: Workload, arguments: argparse.Namespace) -> Result:
    """Its compiling is left out."""
    import jax
    from rejax import PPO

    own, rows = workload.options, workload.n_envs * workload.options["n_steps"]
    algorithm = PPO.create(
        env=workload.env,
        agent_kwargs={"hidden_layer_sizes": workload.net_arch, "activation": "tanh"},
        total_timesteps=workload.steps,
        eval_freq=workload.steps,
        skip_initial_evaluation=True,
        num_envs=workload.n_envs,
        num_steps=own["n_steps"],
        num_epochs=own["n_epochs"],
        num_minibatches=rows // own["batch_size"],
        clip_eps=own["clip_range"],
        **{name: own[name] for name in _SAME_IN_REJAX},
    ).replace(eval_callback=lambda *_: 0)
    key = jax.random.PRNGKey(arguments.seed)
    train = jax.jit(algorithm.train).lower(key).compile()
    began = time.perf_counter()
    state, _ = jax.block_until_ready(train(key))
    return time.perf_counter() - began, int(state.global_step), int(state.actor_ts.step)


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
    sides = {"ours": ours, "sb3": sb3, "sbx": sbx, "rejax": rejax}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=sides)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", default="auto")
    parser.add_argument("--tensors", action="store_true", help="on the CPU too, for ppo-wide")
    parser.add_argument("--defaults", action="store_true", help="ours, for DQN or SAC")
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
