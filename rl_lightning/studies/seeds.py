"""`train_seeds`: one config over many seeds."""

import csv
import functools
import math
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from rl_lightning.checkpoints.run_folder import make_numbered_folder
from rl_lightning.console import say, shown
from rl_lightning.errors import DivergenceError, OptionError, require_count
from rl_lightning.launch.settings import Config, Settings
from rl_lightning.reports.output import PathLike, staged
from rl_lightning.studies.folders import claimed
from rl_lightning.studies.parallel import as_they_finish
from rl_lightning.studies.statistics import Estimate
from rl_lightning.studies.training import Result, prepare, train_and_score

MAX_SEEDS = 1000
_SCORES = "scores.csv"


class SeedsReport(NamedTuple):
    score: Estimate
    """The interquartile mean of the runs' scores, and its interval."""
    runs: list[Result]
    folder: Path


def train_seeds(
    config: Config,
    seeds: int = 5,
    *,
    episodes: int = 100,
    jobs: int | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> SeedsReport:
    """Trains a config once for each seed, and scores every run's best policy on new episodes.

    Args:
        config: The name of a shipped config, a YAML file, or what such a file holds.
        seeds: How many. They count up from `seed_everything`, here or in the config, or from 0.
        episodes: For each score.
        jobs: Runs at a time. By default, one for each core.
        output: The folder for the runs. Those that it already holds are resumed.
        options: The module's, in place of the config's.
    """
    require_count("seeds", seeds, most=MAX_SEEDS)
    settings, _, first, root, identity = task = prepare(config, options, episodes)
    jobs = min(task.count_jobs(jobs), seeds)
    require_count("The last seed", first + seeds - 1, least=0)
    try:
        folder = Path(output or make_numbered_folder(root / "lightning_logs", "seeds")).expanduser()
    except OSError as error:
        raise OptionError(f"Cannot make a folder in {root}: {error.strerror}.") from None

    runs = []
    with claimed(folder, identity):
        say(f"Training {seeds} seed(s), {jobs} at a time, in {shown(folder)}.")
        say(f"If stopped, go on with --output {shlex.quote(shown(folder))}.")
        wanted, rows = range(first, first + seeds), _read_scores(folder / _SCORES)
        unlike = [seed for seed, row in rows.items() if row.get("episodes") != str(episodes)]
        tasks = [
            functools.partial(_train, settings, seed, folder / f"seed_{seed}", episodes)
            for seed in sorted({*wanted, *unlike})
        ]
        for run in as_they_finish(tasks, jobs, settings.options.get("env")):
            runs.append(run)
            say(_describe(run))
        _write_scores(folder / _SCORES, rows, runs)

    runs = sorted(run for run in runs if run.seed in wanted)
    report = SeedsReport(Estimate.of([run.score for run in runs]), runs, folder)
    say(f"Interquartile mean over {seeds} seed(s), {episodes} episodes each: {report.score}")
    say(f"  Curves: python -m rl_lightning plot {shlex.quote(shown(folder))}")
    return report


def _train(settings: Settings, seed: int, root: Path, episodes: int) -> Result:
    try:
        return train_and_score(settings, seed, root, episodes)
    except DivergenceError:  # It counts as the worst of all, and does not end the others.
        return Result(seed, -math.inf, 0, math.nan, False, None, episodes)


def _describe(run: Result) -> str:
    if run.folder is None:
        return f"Seed {run.seed} diverged, and counts as the worst."
    time = "resumed" if math.isnan(run.seconds) else f"{run.seconds:.1f} s"
    return f"Seed {run.seed}: {run.score:.4g} after {run.steps:,} steps ({time})."


def _read_scores(path: Path) -> dict[int, dict[str, Any]]:
    rows = csv.DictReader(path.read_text("utf-8").splitlines() if path.exists() else [])
    return {int(row["seed"]): row for row in rows}


def _write_scores(path: Path, rows: dict[int, dict[str, Any]], runs: list[Result]) -> None:
    """`rows` of earlier calls stay, and a run that had finished then keeps its time."""
    for run in runs:
        old = rows.get(run.seed, {})
        kept = {"seconds": old["seconds"]} if old.get("steps") == str(run.steps) else {}
        rows[run.seed] = run._asdict() | kept
    with staged(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, Result._fields, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows[seed] for seed in sorted(rows))
