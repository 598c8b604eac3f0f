"""Trains configs over several seeds, and scores each run's checkpoints on 100 new episodes.

python benchmarks/scores.py ppo/cartpole dqn/cartpole --seeds 5 [--output FOLDER]
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

from lightning import seed_everything

from rl_lightning import train_seeds
from rl_lightning.launch.lightning_cli import module_class, quiet_lightning
from rl_lightning.launch.settings import Settings
from rl_lightning.studies.training import score_checkpoint
from rl_lightning.training.run_folder import LAST

EPISODES = 100


def table_row(config: str, seeds: int, folder: Path) -> list[str]:
    report = train_seeds(config, seeds, episodes=EPISODES, output=folder, seed_everything=1)
    settings = Settings.of(config)
    seed_everything(0, verbose=False)
    module = module_class(settings.class_path)(**settings.options)
    with quiet_lightning():
        last = [score_checkpoint(module, run.folder / LAST, EPISODES) for run in report.runs]
    return [
        f"`{config}`",
        f"{statistics.median(run.steps for run in report.runs):,.0f}",
        f"{statistics.median(run.seconds for run in report.runs):.1f}",
        "{:.3g} ({:.3g} to {:.3g})".format(*report.score),
        f"{min(run.score for run in report.runs):.3g}",
        f"{min(last):.3g}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--output", help="keep the runs in this folder")
    arguments = parser.parse_args()
    print("| Config | Steps | Seconds | Score | Worst `best.ckpt` | Worst `last.ckpt` |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for config in arguments.configs:
            with contextlib.redirect_stdout(io.StringIO()):
                row = table_row(config, arguments.seeds, Path(arguments.output or scratch, config))
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
