"""Times `Trainer.fit` beside the `learn` of Stable-Baselines3, SBX and rejax, on the same work.

    python benchmarks/speed.py [WORKLOAD ...]

Stable-Baselines3 runs at whichever thread count suits it best in a short trial. Run nothing else
meanwhile.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peers import PEERS, peer_python
from workloads import WORKLOADS

Run = dict[str, float]

COLUMNS = (
    "Workload", "Steps / updates", "SB3", "SBX", "rejax", "Ours", "Over the fastest",
    "No compiler, over SB3", "Whole process, empty cache: SB3 / ours",
    "Floor: environment + matrices", "Peak MB: SB3 / SBX / ours",
)  # fmt: skip


def measure(python: Path | str, *arguments: str, **environment: str) -> Run:
    began = time.perf_counter()
    command = [python, Path(__file__).with_name("measure.py"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if result.returncode:
        sys.exit(result.stderr)
    if "eagerly" in result.stdout:
        sys.exit(f"The fast path did not run:\n{result.stdout}")
    run = json.loads(result.stdout.splitlines()[-1]) | {"whole": time.perf_counter() - began}
    print(*arguments, environment or "", run, file=sys.stderr, flush=True)
    return run


def floor(name: str, updates: float) -> str:
    """In a process of its own, since this one's size counts in each child's peak memory."""
    command = [sys.executable, Path(__file__).with_name("floor.py"), name, str(updates)]
    return subprocess.check_output(command, text=True).splitlines()[-1]


def time_sides(name: str, arguments: argparse.Namespace) -> dict[str, list[Run]]:
    flags = [name, f"--device={arguments.device}"]
    is_small = arguments.device == "cpu" and not WORKLOADS[name].is_atari

    def python(peer: str) -> Path | str:
        return sys.executable if arguments.installed else peer_python(peer)

    runs: dict[str, list[Run]] = {side: [] for side in (*PEERS, "ours", "no compiler")}
    runs["cold"] = [measure(sys.executable, "ours", *flags)]
    if WORKLOADS[name].is_vectorised:
        for seed in range(arguments.repeats):
            runs["ours"].append(measure(sys.executable, "ours", *flags, f"--seed={seed}"))
            if arguments.device == "cpu":
                runs["rejax"].append(measure(python("rejax"), "rejax", *flags, f"--seed={seed}"))
        return runs

    counts = sorted({1, os.cpu_count() or 1})
    trial = [*flags, "--scale=0.25"]
    threads = min(
        counts, key=lambda n: measure(python("sb3"), "sb3", *trial, f"--threads={n}")["seconds"]
    )
    for seed in range(arguments.repeats):  # In turns, so that a slow minute hits every side.
        seeded = [*flags, f"--seed={seed}"]
        runs["sb3"].append(measure(python("sb3"), "sb3", *seeded, f"--threads={threads}"))
        runs["ours"].append(measure(sys.executable, "ours", *seeded))
        if is_small or arguments.sbx_on_atari:
            runs["sbx"].append(measure(python("sbx"), "sbx", *seeded))
        if is_small and not seed:
            runs["no compiler"].append(measure(sys.executable, "ours", *seeded, CXX="none"))
    return runs


def table_row(name: str, runs: dict[str, list[Run]], device: str) -> list[str]:
    work = {(run["steps"], run["updates"]) for each in runs.values() for run in each}
    steps, updates = min(work)
    # Gymnasium's resets take no step of ours, so the last rollout goes a little past the budget.
    if max(work)[0] > 1.02 * steps if WORKLOADS[name].is_vectorised else len(work) > 1:
        sys.exit(f"{name}: the sides did different numbers of steps and updates: {work}")

    def median(side: str, figure: str = "seconds") -> float:
        return statistics.median([run[figure] for run in runs[side]] or [float("nan")])

    fastest = min((median(side) for side in PEERS if runs[side]), default=float("nan"))
    cells = [
        f"`{name}`",
        f"{steps:,} / {updates:,}",
        *(f"{median(side):.1f} s" for side in (*PEERS, "ours")),
        f"**{fastest / median('ours'):.1f}x**",
        f"{median('sb3') / median('no compiler'):.1f}x",
        f"{median('sb3', 'whole'):.1f} / {median('cold', 'whole'):.1f} s",
        floor(name, updates) if device == "cpu" and runs["sb3"] else "nan",
        " / ".join(f"{median(side, 'mb'):.0f}" for side in ("sb3", "sbx", "ours")),
    ]
    return [re.sub(r"^\**nan[ sx*]*$|nan", "-", cell) for cell in cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--installed", action="store_true", help="use the peers installed here")
    parser.add_argument("--sbx-on-atari", action="store_true", help="it takes minutes a run")
    arguments = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    for name in arguments.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["RL_LIGHTNING_CACHE"] = cache
            runs = time_sides(name, arguments)
        print(f"| {' | '.join(table_row(name, runs, arguments.device))} |", flush=True)


if __name__ == "__main__":
    main()
