"""Times one workload on one side, and prints the result as JSON. `speed.py` calls it."""

import argparse
import json
import resource
import sys
import tempfile
import time

from workloads import WORKLOADS, Workload


def ours(workload: Workload, seed: int, compile: str) -> tuple[float, int, int]:
    from lightning import Trainer, seed_everything

    import rl_lightning

    seed_everything(seed)
    model = getattr(rl_lightning, f"{workload.algorithm}Module")(
        workload.env,
        total_timesteps=workload.steps,
        n_envs=workload.n_envs,
        net_arch=workload.net_arch,
        activation="relu" if workload.algorithm == "DQN" else "tanh",
        normalize_observations=False,
        normalize_rewards=False,
        eval_freq=0,
        compile=compile,
        **workload.options,
    )
    with tempfile.TemporaryDirectory() as folder:  # Logging and checkpointing stay on.
        trainer = Trainer(accelerator="cpu", default_root_dir=folder)
        began = time.perf_counter()
        trainer.fit(model)
        return time.perf_counter() - began, model.num_timesteps, model.num_updates


def sb3(workload: Workload, seed: int, threads: int) -> tuple[float, int, int]:
    import stable_baselines3
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(threads)
    model = getattr(stable_baselines3, workload.algorithm)(
        "MlpPolicy",
        make_vec_env(workload.env, workload.n_envs, seed=seed),
        policy_kwargs={"net_arch": workload.net_arch},
        seed=seed,
        device="cpu",
        **workload.options,
    )
    began = time.perf_counter()
    model.learn(workload.steps)
    seconds = time.perf_counter() - began
    adam_state = next(iter(model.policy.optimizer.state.values()))
    return seconds, model.num_timesteps, int(adam_state["step"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["ours", "sb3"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compile", default="true")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()

    workload = WORKLOADS[arguments.workload]
    if arguments.side == "ours":
        seconds, steps, updates = ours(workload, arguments.seed, arguments.compile)
    else:
        seconds, steps, updates = sb3(workload, arguments.seed, arguments.threads)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6
    print(json.dumps({"seconds": seconds, "steps": steps, "updates": updates, "mb": megabytes}))


if __name__ == "__main__":
    main()
