"""Prints the resident memory at each tenth of a long run, on Linux.

python benchmarks/memory.py {PPO,DQN} [--steps 10000000]
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

import rl_lightning

OPTIONS: dict[str, dict[str, Any]] = {
    "PPO": dict(n_envs=64, n_steps=32, batch_size=512, n_epochs=1),
    "DQN": dict(n_envs=64, train_freq=4, gradient_steps=1, buffer_size=100_000),
}


class Gauge(Callback):
    def __init__(self) -> None:
        self.megabytes: list[int] = []

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any, **__: Any) -> None:
        if 10 * module.num_timesteps // module.options.total_timesteps > len(self.megabytes):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            self.megabytes.append(round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=OPTIONS)
    parser.add_argument("--steps", type=int, default=10_000_000)
    arguments = parser.parse_args()
    build, gauge = getattr(rl_lightning, f"{arguments.algorithm}Module"), Gauge()
    model = build("CartPole-v1", total_timesteps=arguments.steps, **OPTIONS[arguments.algorithm])
    with tempfile.TemporaryDirectory() as folder:
        Trainer(accelerator="cpu", default_root_dir=folder, callbacks=[gauge]).fit(model)
    print("MB at each tenth:", *gauge.megabytes)


if __name__ == "__main__":
    main()
