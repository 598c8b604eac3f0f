"""`train_seeds`: one config over many seeds."""

import csv
import functools
import math
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from rl_lightning.console import say
from rl_lightning.errors import DivergenceError, OptionError, require_count
from rl_lightning.launch.settings import Config, Settings
from rl_lightning.reports.output import PathLike, staged
from rl_lightning.studies.folders import claimed
from rl_lightning.studies.parallel import as_they_finish, count_jobs
from rl_lightning.studies.statistics import Estimate
from rl_lightning.studies.training import Result, prepare, train_and_score
from rl_lightning.training.run_folder import make_numbered_folder
from rl_lightning.training.summary import shown

MAX_SEEDS = 1000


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
    jobs = min(count_jobs(jobs), seeds)
    settings, _, first, root = prepare(config, options, episodes)
    require_count("The last seed", first + seeds - 1, least=0)
    try:
        folder = Path(output or make_numbered_folder(root / "lightning_logs", "seeds")).expanduser()
    except OSError as error:
        raise OptionError(f"Cannot make a folder in {root}: {error.strerror}.") from None

    runs = []
    with claimed(folder, settings.to_config()):
        say(f"Training {seeds} seed(s), {jobs} at a time, in {shown(folder)}.")
        say(f"If stopped, go on with --output {shlex.quote(shown(folder))}.")
        tasks = [
            functools.partial(_train, settings, seed, folder / f"seed_{seed}", episodes)
            for seed in range(first, first + seeds)
        ]
        for run in as_they_finish(tasks, jobs, settings.options.get("env")):
            runs.append(run)
            say(_describe(run))
        runs.sort()
        _write_scores(folder / "scores.csv", runs)

    report = SeedsReport(Estimate.of([run.score for run in runs]), runs, folder)
    say(f"Interquartile mean over {seeds} seed(s), {episodes} episodes each: {report.score}")
    say(f"  Curves: python -m rl_lightning plot {shlex.quote(shown(folder))}")
    return report


def _train(settings: Settings, seed: int, root: Path, episodes: int) -> Result:
    try:
        return train_and_score(settings, seed, root, episodes)
    except DivergenceError:  # It counts as the worst of all, and does not end the others.
        return Result(seed, -math.inf, 0, math.nan, False, None)


def _describe(run: Result) -> str:
    if run.folder is None:
        return f"Seed {run.seed} diverged, and counts as the worst."
    time = "resumed" if math.isnan(run.seconds) else f"{run.seconds:.1f} s"
    return f"Seed {run.seed}: {run.score:.4g} after {run.steps:,} steps ({time})."


def _write_scores(path: Path, runs: list[Result]) -> None:
    """Rows of earlier calls stay, and a run that had finished then keeps its time."""
    earlier = csv.DictReader(path.read_text("utf-8").splitlines() if path.exists() else [])
    rows: dict[int, dict[str, Any]] = {int(row["seed"]): row for row in earlier}
    for run in runs:
        old = rows.get(run.seed, {})
        kept = {"seconds": old["seconds"]} if old.get("steps") == str(run.steps) else {}
        rows[run.seed] = run._asdict() | kept
    with staged(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, Result._fields, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows[seed] for seed in sorted(rows))
