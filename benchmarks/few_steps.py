"""What SAC, hindsight and demonstrations reach. It prints the tables of their pages.

    python benchmarks/few_steps.py [scores] [solve] [hindsight] [demonstrations]

Runs are kept as those of `results.py` are, and it takes the same flags. The table
`hindsight` needs `pip install highway-env gymnasium-robotics "mujoco<4"`.
"""

import os
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import numpy as np
from results import (
    FEW,
    Row,
    first_solved,
    median,
    number,
    report,
    solve_cells,
    whole_run,
)
from runs import TEST_EPISODES, Run, our_job, peer_job
from tasks import Race

from rl_lightning.user_code import import_object

EXAMPLES = str(Path(__file__).parents[1] / "examples")
MANY_SEEDS = range(9001, 9011)  # Choose new ones after revising the defaults in their light.
SEEDS = MANY_SEEDS[:FEW]

TARGETS = {"sac/halfcheetah": 8593, "sac/hopper": 2160, "sac/walker2d": 2470, "sac/ant": 3532}
"""Published for textbook SAC after 300,000 steps."""
HELD_OUT = ("BipedalWalker-v3", "Reacher-v5")
RACES = {
    "sac/pendulum": Race("Pendulum-v1", -200, 20_000, dict(learning_rate=1e-3, check_every=500)),
    "sac/lunarlander-continuous": Race(
        "LunarLanderContinuous-v3", 200, 500_000,
        dict(learning_rate=[7.3e-4], tau=0.01, learning_starts=10_000, check_every=5_000,
             policy_kwargs={"net_arch": [400, 300]}),
    ),
}  # fmt: skip
GOAL_TASKS = ("dqn/bit-flip", "sac/fetchreach", "sac/parking")
TAUGHT = {
    "PPO MountainCar-v0": ("mountain_car", 30_000),
    "DQN MountainCar-v0": ("mountain_car", 40_000),
    "SAC MountainCarContinuous-v0": ("mountain_car_continuous", 5_000),
    "PPO Pendulum-v1": ("pendulum", 20_000),
    "PPO LunarLander-v3": ("lander", 40_000),
    "DQN LunarLander-v3": ("lander", 40_000),
    "SAC LunarLanderContinuous-v3": ("lander_continuous", 10_000),
}
"""The controller of each task, and the steps that a run with it gets."""


def rows_of(table: str) -> Iterator[Row]:
    if table == "scores":
        for config, published in TARGETS.items():
            yield Row(f"`{config}`", [our_job(config, seed) for seed in SEEDS], [], published)
        for env in HELD_OUT:
            config = {"model": {"class_path": "SACModule", "env": env}}
            yield Row(f"{env} (held out)", [our_job(config, seed) for seed in SEEDS], [])
    elif table == "solve":
        for config, (env, threshold, steps, zoo) in RACES.items():
            task = dict(algorithm="SAC", env=env, steps=steps, threshold=threshold, **zoo)
            ours = [our_job(config, seed) for seed in MANY_SEEDS]
            yield Row(config, ours, [peer_job(seed, **task) for seed in SEEDS], threshold)
    elif table == "hindsight":
        for config in GOAL_TASKS:
            yield Row(f"`{config}`", [our_job(config, seed) for seed in SEEDS], [])
        without = [our_job(GOAL_TASKS[0], seed, hindsight=False) for seed in SEEDS]
        yield Row(f"`{GOAL_TASKS[0]}` without hindsight", without, [])
    else:
        for name, (controller, steps) in TAUGHT.items():
            algorithm, env = name.split()
            config = {"model": {"class_path": f"{algorithm}Module", "env": env}}
            own = dict(demonstrations=f"controllers:{controller}", total_timesteps=steps)
            own |= dict(eval_freq=steps // 10, n_eval_episodes=20)
            alone = dict(total_timesteps=5 * steps, eval_freq=steps // 2, n_eval_episodes=20)
            yield Row(name, *([our_job(config, s, **each) for s in SEEDS] for each in (own, alone)))


def spread(scores: list[float]) -> str:
    """The mean, and each seed."""
    return f"{number(statistics.fmean(scores))} ({', '.join(map(number, scores))})"


def scores_cells(row: Row, ours: list[Run], _: list[Run]) -> dict[str, str]:
    return {
        "Task": row.name,
        "Whole run": whole_run(ours),
        "`last.ckpt`: mean (seeds)": spread([run.last for run in ours]),
        "Textbook SAC after 300,000": number(row.level),
    }


def hindsight_cells(row: Row, ours: list[Run], _: list[Run]) -> dict[str, str]:
    return {
        "Config": row.name,
        "Whole run": whole_run(ours),
        "Return: mean (seeds)": spread([run.last for run in ours]),
        "Share of successes": spread([run.success for run in ours]),
    }


def demonstrations_cells(row: Row, taught: list[Run], alone: list[Run]) -> dict[str, str]:
    env = gymnasium.make(row.name.split()[1])
    controller, total = import_object(f"controllers:{TAUGHT[row.name][0]}"), 0.0
    for seed in range(TEST_EPISODES):
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, reward, *ended, _ = env.step(controller(observation))
            total, is_over = total + reward, any(ended)
    means = np.mean([[score for *_, score in run.curve] for run in taught], 0)
    start, end = total / TEST_EPISODES, statistics.fmean(run.last for run in taught)
    halfway = [number(first_solved(runs, (start + end) / 2)[0]) for runs in (taught, alone)]
    return {
        "Task": row.name,
        "Controller": number(start),
        "Clone": number(means[0]),
        "Lowest evaluation": number(means.min()),
        "Steps": number(median([run.steps for run in taught])),
        "End: mean (seeds)": spread([run.last for run in taught]),
        "Without, in five times the steps": spread([run.last for run in alone]) if alone else "-",
        "Steps to half the gain: with / without": " / ".join(halfway) if end > start else "no gain",
    }


TABLES = {
    "scores": scores_cells,
    "solve": solve_cells,
    "hindsight": hindsight_cells,
    "demonstrations": demonstrations_cells,
}

if __name__ == "__main__":
    sys.path.append(EXAMPLES)
    os.environ["PYTHONPATH"] = os.pathsep.join([EXAMPLES, os.environ.get("PYTHONPATH", "")])
    for _ in report(__doc__, TABLES, rows_of):
        pass
