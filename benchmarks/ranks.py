"""Steps a second with two ranks, beside one rank. Each rank does the same work.

    python benchmarks/ranks.py

The rate is that of the run's own curve, which leaves out the start and the build.
"""

import statistics
import subprocess
import sys
import tempfile

from lightning import Trainer
from measure import our_module
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from workloads import WORKLOADS

_STEPS_OF_A_RANK = 51_200
_OPTIONS = {
    "ppo-lander": dict(n_steps=128, batch_size=256, n_epochs=4),
    "dqn-small": dict(batch_size=256),
}
"""These workloads, on 8 environments of LunarLander-v3."""


def train(name: str, ranks: int) -> None:
    workload = WORKLOADS[name]
    own = dict(env="LunarLander-v3", n_envs=8, steps=ranks * _STEPS_OF_A_RANK)
    workload = workload._replace(options=workload.options | _OPTIONS[name], **own)
    with tempfile.TemporaryDirectory() as folder:
        module = our_module(workload, compile=True)
        Trainer(accelerator="cpu", devices=ranks, default_root_dir=folder).fit(module)
        if module.global_rank == 0:
            events = EventAccumulator(str(module.run_folder)).Reload()
            rates = [each.value for each in events.Scalars("time/steps_per_second")]
            print("Rate:", statistics.harmonic_mean(rates))


def rate(name: str, ranks: int) -> float:
    command = [sys.executable, __file__, name, str(ranks)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(printed.partition("Rate:")[2].split()[0])


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1], int(sys.argv[2]))
    else:
        print("| Algorithm | One rank | Two ranks | Ratio |\n|---|---|---|---|")
        for name in _OPTIONS:
            one, two = rate(name, 1), rate(name, 2)
            algorithm = WORKLOADS[name].algorithm
            print(f"| {algorithm} | {one:,.0f} | {two:,.0f} | {two / one:.2f}x |", flush=True)
