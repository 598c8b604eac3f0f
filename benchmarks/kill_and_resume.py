"""Kills and resumes a run again and again, then compares it with an unbroken one.

    python benchmarks/kill_and_resume.py --kills 100

The killed run saves after every block, so that many kills land inside a save.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

EAGER_TO_SAVE = """
import sys
from rl_lightning.cli.main import main
from rl_lightning.training.callbacks import saving
saving.MIN_SECONDS_BETWEEN_SAVES, saving.SAVING_SHARE = 0, 1
main(sys.argv[1:])
"""
RUN = Path("lightning_logs/version_0")
LAST = RUN / "checkpoints/last.ckpt"


def kill_once(flags: list[str], folder: Path, longest_wait: float) -> bool:
    """Returns whether the kill came before the run's end."""
    command = [sys.executable, "-c", EAGER_TO_SAVE, "fit", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, **pipes) as process:
        printed = []
        for line in process.stdout:
            printed.append(line)
            if "environment(s)" in line:  # Training begins.
                break
        while not (folder / LAST).exists() and process.poll() is None:
            time.sleep(0.001)
        time.sleep(random.uniform(0, longest_wait))
        process.kill()
        if process.wait() > 0:
            sys.exit("".join(printed) + process.stdout.read())
    return process.returncode < 0


def outcome(folder: Path) -> dict[str, object]:
    weights = {
        (name, key): tensor.tolist()
        for name in ("last", "best")
        for key, tensor in torch.load(folder / LAST.with_stem(name))["state_dict"].items()
    }
    points = sorted(
        (value.tag, event.step, value.simple_value)
        for path in (folder / RUN).glob("events.*")
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
        if not value.tag.startswith("time/")
    )
    return {"weights": weights, "curves": points}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--config", default="dqn/cartpole")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--wait", type=float, default=0.2, help="longest seconds before a kill")
    arguments = parser.parse_args()
    start = [f"--config={arguments.config}", f"--model.total_timesteps={arguments.steps}"]
    start += ["--seed_everything=0", "--model.log_freq=100"]
    resume = [f"--ckpt_path={LAST}"]

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        unbroken, killed = Path(first), Path(second)
        fit = [sys.executable, "-m", "rl_lightning", "fit"]
        subprocess.run([*fit, *start], cwd=unbroken, check=True, capture_output=True)
        inside_a_save = 0
        for number in range(1, arguments.kills + 1):
            was_alive = kill_once(resume if number > 1 else start, killed, arguments.wait)
            step = torch.load(killed / LAST)["rl_lightning"]["progress"]["timesteps"]
            if not was_alive or step >= arguments.steps:
                sys.exit("The run ended before all the kills. Raise --steps.")
            for partial in (killed / LAST).parent.glob(".*.partial"):
                inside_a_save += 1
                partial.unlink()
            print(f"Kill {number}: last.ckpt opens, at step {step:,}.", flush=True)
        subprocess.run([*fit, *resume], cwd=killed, check=True, capture_output=True)
        expected, found = outcome(unbroken), outcome(killed)

    if different := [name for name in expected if expected[name] != found[name]]:
        sys.exit(f"The killed run has other {' and '.join(different)}.")
    print(
        f"{arguments.kills} kills, {inside_a_save} of them inside a save: same weights and curves."
    )


if __name__ == "__main__":
    main()
