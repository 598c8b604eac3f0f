"""Times `Trainer.fit` beside Stable-Baselines3's `learn`, on the same work.

    python benchmarks/speed.py [WORKLOAD ...]

Stable-Baselines3 is installed from PyPI into an environment of its own, with our torch and
Gymnasium versions, and runs at whichever thread count suits it best. Run nothing else meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from workloads import WORKLOADS

HERE = Path(__file__).parent
PEER = "stable-baselines3==2.9.2"


def peer_python() -> Path:
    folder = HERE / ".peers/sb3"
    python = folder / "bin/python"
    if not (folder / "installed").exists():
        pins = [f"torch=={version('torch').partition('+')[0]}"]
        pins.append(f"gymnasium[box2d,mujoco]=={version('gymnasium')}")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", PEER, *pins], check=True)
        (folder / "installed").touch()
    return python


def measure(python: Path | str, *arguments: str) -> dict[str, float]:
    result = subprocess.run(
        [python, HERE / "measure.py", *arguments], capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    if "--compile=true" in arguments and "compiled acting and updates" not in result.stdout:
        sys.exit(f"The compiled path did not run:\n{result.stdout}")
    return json.loads(result.stdout.splitlines()[-1])


def compare(name: str, repeats: int) -> str:
    peer = peer_python()
    counts = sorted({1, os.cpu_count() or 1})
    trials = {count: measure(peer, "sb3", name, f"--threads={count}") for count in counts}
    threads = min(trials, key=lambda count: trials[count]["seconds"])
    cold = measure(sys.executable, "ours", name, "--compile=true")

    sides = {
        "peer": (peer, "sb3", name, f"--threads={threads}"),
        "compiled": (sys.executable, "ours", name, "--compile=true"),
        "eager": (sys.executable, "ours", name, "--compile=false"),
    }
    runs = {side: [] for side in sides}
    for seed in range(repeats):  # In turns, so that a slow minute hits every side.
        for side, command in sides.items():
            runs[side].append(measure(*command, f"--seed={seed}"))
    work = {(run["steps"], run["updates"]) for each in runs.values() for run in each}
    if len(work) != 1:
        sys.exit(f"{name}: the sides did different numbers of steps and updates: {work}")

    seconds = {side: statistics.median(run["seconds"] for run in runs[side]) for side in sides}
    cells = [f"`{name}`", "{:,} / {:,}".format(*work.pop()), f"{seconds['peer']:.1f} s"]
    for time in (seconds["compiled"], cold["seconds"], seconds["eager"]):
        cells.append(f"{time:.1f} s ({seconds['peer'] / time:.1f}x)")
    peaks = (max(run["mb"] for run in runs[side]) for side in ("peer", "compiled"))
    cells.append("{:.0f} / {:.0f} MB".format(*peaks))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| Workload | Steps / updates | SB3 | Compiled | With the build | Eager | Memory |")
    print("|---" * 7 + "|")
    for name in arguments.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["RL_LIGHTNING_CACHE"] = cache
            print(compare(name, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
