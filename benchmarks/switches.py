"""What each of DQN's switches gains and costs, alone and together, on one task."""

import argparse
import contextlib
import io
import statistics
import tempfile

from rl_lightning import train_seeds
from rl_lightning.reports.runs import Run
from rl_lightning.studies.statistics import Estimate

SWITCHES = {
    "double": True, "dueling": True, "n_steps": 3, "prioritized": True, "noisy": True,
    "distributional": True,
}  # fmt: skip
PLAIN = {
    "class_path": "DQNModule", "n_envs": 4, "train_freq": 1, "net_arch": [64, 64],
    "layer_norm": False, "normalize_observations": False, "normalize_rewards": False,
    "learning_rate": 1e-3, "target_update_interval": 500, "n_quantiles": 16, "compile": True,
    "batch_size": 64, "loss": "huber", "exploration_fraction": 0.1,
    **dict.fromkeys(SWITCHES, False), "n_steps": 1,
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    variants = {"None": {}, **{f"`{name}`": {name: on} for name, on in SWITCHES.items()}}
    variants["All six"] = SWITCHES

    print(
        "| Switch | Score of `best.ckpt` | Mean over all evaluations | Seconds |\n|---|---|---|---|"
    )
    for name, switches in variants.items():
        epsilon = {} if "noisy" in switches else {"exploration_final_eps": 0.05}
        config = {"model": PLAIN | epsilon | switches | {"env": arguments.env}}
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            score, runs, _ = train_seeds(
                config,
                arguments.seeds,
                jobs=arguments.jobs,
                output=folder,
                total_timesteps=arguments.steps,
                n_eval_episodes=20,
            )
            curves = [Run(run.folder).curve("eval/episode_return", "steps")[1] for run in runs]
        area = Estimate.of([curve.mean() for curve in curves])
        cells = ["{:.0f} ({:.0f} to {:.0f})".format(*estimate) for estimate in (score, area)]
        seconds = statistics.median(run.seconds for run in runs)
        print(f"| {name} | {' | '.join(cells)} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
