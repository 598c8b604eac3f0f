"""Trains configs over several seeds, and scores each run's checkpoints on 100 new episodes.

    python benchmarks/scores.py ppo/cartpole dqn/cartpole --seeds 1 2 3 4 5 [FLAG=VALUE ...]

Other flags go to `fit`.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rl_lightning.checkpoints.file import SECTION, read_checkpoint

TEST_SEED = 1_000_000


def command(*words: str) -> str:
    result = subprocess.run(
        [sys.executable, "-m", "rl_lightning", *words], capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def score(checkpoint: Path, seed: int) -> float:
    flags = ["--model.n_eval_episodes=100", "--model.n_eval_envs=100", "--trust"]
    printed = command(
        "test", f"--ckpt_path={checkpoint}", f"--seed_everything={TEST_SEED + seed}", *flags
    )
    return float(re.search(r"mean (\S+),", printed)[1])


def train(config: str, seed: int, flags: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as root:
        settings = [f"--config={config}", f"--seed_everything={seed}"]
        command("fit", *settings, f"--trainer.default_root_dir={root}", *flags)
        checkpoints = Path(root, "lightning_logs/version_0/checkpoints")
        progress = read_checkpoint(checkpoints / "last.ckpt")[SECTION]["progress"]
        return {
            "steps": progress["timesteps"],
            "best": score(checkpoints / "best.ckpt", seed),
            "last": score(checkpoints / "last.ckpt", seed),
            "training": statistics.fmean(progress["recent_scores"]),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    arguments, flags = parser.parse_known_args()
    print("| Config | Steps | `best.ckpt` | `last.ckpt` | Last 100 training episodes, median |")
    print("|---" * 5 + "|")
    for config in arguments.configs:
        runs = [train(config, seed, flags) for seed in arguments.seeds]
        best, last = (", ".join(f"{run[name]:.3g}" for run in runs) for name in ("best", "last"))
        steps, training = (
            statistics.median(run[name] for run in runs) for name in ("steps", "training")
        )
        print(f"| `{config}` | {steps:,.0f} | {best} | {last} | {training:.3g} |", flush=True)


if __name__ == "__main__":
    main()
