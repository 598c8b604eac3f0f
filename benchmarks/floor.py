"""The least that a workload could take here: its environment steps, and its matrix products."""

import contextlib
import sys
import time

import numpy as np
import torch
from lightning import Trainer
from measure import our_module
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS, Workload

from rl_lightning.envs.batch import Turns
from rl_lightning.experience.actor import Actor


def matrix_rate() -> float:
    """Operations a second in a large product, on all cores."""
    square, times = torch.randn(1536, 1536), []
    for _ in range(10):
        began = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - began)
    return 2 * len(square) ** 3 / min(times)


def floor(workload: Workload, updates: int) -> tuple[float, float]:
    """Seconds for the environments alone, under random actions; and for the products alone."""
    module, batches = our_module(workload, compile=False), {}
    update = module.update
    module.update = lambda batch, name="loss": update(batches.setdefault(name, batch), name)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    with contextlib.redirect_stdout(sys.stderr):
        Trainer(accelerator="cpu", max_steps=1, **quiet).fit(module)
    policy, everyone = module.policy, list(range(workload.n_envs))
    actor = Actor(policy, workload.n_envs)
    with FlopCounterMode(display=False) as acting:
        actor(policy.layout.blank_inputs(workload.n_envs), 0.0)
    with FlopCounterMode(display=False) as updating:
        for name, objective in module.objectives().items():
            weights = [each for each in objective.weights if each.requires_grad]
            objective.loss(batches[name]).value.backward(inputs=weights)
    steps = workload.steps // workload.n_envs
    operations = steps * acting.get_total_flops() + updates * updating.get_total_flops()

    space = module.env_source.action_space
    actions = np.array([[space.sample() for _ in everyone] for _ in range(steps // 10)])
    with contextlib.closing(
        module.env_source.open_for_training(policy.layout, workload.n_envs, Turns())
    ) as envs:
        envs.reset(everyone, everyone)
        began = time.perf_counter()
        for row in actions:
            if ended := list(envs.step(row, everyone).endings):
                envs.reset(ended, [None] * len(ended))
        stepping = 10 * (time.perf_counter() - began)
    return stepping, operations / matrix_rate()


if __name__ == "__main__":
    print("{:.1f} + {:.1f} s".format(*floor(WORKLOADS[sys.argv[1]], int(sys.argv[2]))))
