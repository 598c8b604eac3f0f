"""Trains both sides over several seeds, and rewrites the tables and curves of `docs/results.md`.

    python benchmarks/results.py [solve] [scores] [defaults]

Runs are kept in `benchmarks/.runs`, and only those that are missing are made. Delete that folder to
measure afresh. Each run has one core, so run nothing else meanwhile. A table that lacks runs is
only printed.
"""

import argparse
import math
import os
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import EngFormatter, NullFormatter
from runs import Job, Run, finish, our_job, peer_job, results_of
from tasks import PUBLISHED, RACES, UNTUNED

from rl_lightning.reports.figures import COLOURS, new_figure, save_figure
from rl_lightning.studies.statistics import Estimate

PAGE = Path(__file__).parent.parent / "docs/results.md"
CONFIG_SEEDS = range(7001, 7011)  # Choose new ones after revising a config in their light.
DEFAULTS_SEEDS = range(5001, 5004)
FEW = 3


class Row(NamedTuple):
    name: str
    ours: list[Job]
    peer: list[Job]
    level: float | None = None
    """The threshold, or the published score."""


def rows_of(table: str) -> Iterator[Row]:
    if table == "solve":
        for config, (env, threshold, steps, zoo) in RACES.items():
            task = dict(algorithm=config[:3].upper(), env=env, steps=steps, threshold=threshold)
            yield Row(
                config,
                [our_job(config, seed) for seed in CONFIG_SEEDS],
                [peer_job(seed, **task, **zoo) for seed in CONFIG_SEEDS[:FEW]],
                threshold,
            )
    elif table == "scores":
        for config, published in PUBLISHED.items():
            seeds = CONFIG_SEEDS if "cartpole" in config else CONFIG_SEEDS[:FEW]
            yield Row(config, [our_job(config, seed) for seed in seeds], [], published)
    else:
        for algorithm, tasks in UNTUNED.items():
            for env, steps, held_out in tasks:
                config = {"model": {"class_path": f"{algorithm}Module"}}
                task = dict(algorithm=algorithm, env=env, steps=steps, threshold=None)
                options = dict(env=env, total_timesteps=steps)
                yield Row(
                    f"{algorithm} {env.removeprefix('tasks:')}{' (held out)' * held_out}",
                    [our_job(config, seed, **options) for seed in DEFAULTS_SEEDS],
                    [peer_job(seed, **task) for seed in DEFAULTS_SEEDS],
                )


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    if math.isinf(value):
        return "never"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{4 if abs(value) >= 50 else 3}g}"


def median(values: Sequence[float]) -> float:
    return statistics.median(values or [math.nan])


def estimate(scores: Sequence[Any]) -> str:
    if not scores:
        return "-"
    middle, low, high = map(number, Estimate.of(scores))
    return middle if low in (high, "-") else f"{middle} ({low} to {high})"


def first_solved(runs: list[Run], threshold: float) -> tuple[float, float]:
    """The median steps and seconds. A run that never gets there counts as endless."""
    never = (math.inf, math.inf)
    points = [next((at for at in run.curve if at[2] >= threshold), never) for run in runs]
    return median([at[0] for at in points]), median([at[1] for at in points])


def solve_cells(row: Row, ours: list[Run], peer: list[Run]) -> dict[str, str]:
    threshold = row.level
    (steps, seconds), (peer_steps, peer_seconds) = (
        first_solved(runs, threshold) for runs in (ours, peer)
    )
    ratio = peer_seconds / seconds
    return {
        "Config": f"`{row.name}`",
        "Threshold": number(threshold),
        "Steps to it: SB3 / ours": f"{number(peer_steps)} / {number(steps)}",
        "Seconds: SB3 / ours": f"{number(peer_seconds)} / {number(seconds)}",
        "Ratio": f"**{ratio:.1f}x**" if math.isfinite(ratio) else "-",
        "Whole run": whole_run(ours),
        "Score": estimate([run.best for run in ours]),
        "Seeds that pass: `best.ckpt`, `last.ckpt`": ", ".join(
            f"{sum(getattr(run, which) >= threshold for run in ours)}/{len(ours)}"
            for which in ("best", "last")
        ),
    }


def scores_cells(row: Row, ours: list[Run], _: list[Run]) -> dict[str, str]:
    return {
        "Config": f"`{row.name}`",
        "Seeds": str(len(ours)),
        "Whole run": whole_run(ours),
        "Score": estimate([run.best for run in ours]),
        "Worst `last.ckpt`": number(min(run.last for run in ours)),
        "RL Zoo": number(row.level),
    }


def defaults_cells(row: Row, ours: list[Run], peer: list[Run]) -> dict[str, str]:
    times = [median([run.seconds for run in runs]) for runs in (peer, ours)]
    return {
        "Task": row.name,
        "SB3": estimate([run.last for run in peer]),
        "Ours, `last.ckpt`": estimate([run.last for run in ours]),
        "Ours, `best.ckpt`": estimate([run.best for run in ours]),
        "Seconds: SB3 / ours": " / ".join(map(number, times)),
    }


def whole_run(runs: list[Run]) -> str:
    steps, seconds = median([run.steps for run in runs]), median([run.seconds for run in runs])
    return f"{number(steps)} steps, {number(seconds)} s"


def draw(rows: list[Row], path: Path, *, by_time: bool) -> None:
    """One line for each seed."""
    columns = 4
    lines = math.ceil(len(rows) / columns)
    with new_figure(10, 2.3 * lines) as figure:
        for place, row in enumerate(rows, 1):
            axes = figure.add_subplot(lines, columns, place, title=row.name)
            for jobs, colour, label in zip(row[1:3], COLOURS, ("Ours", "SB3"), strict=False):
                for index, run in enumerate(results_of(jobs)):
                    points = np.array(run.curve).T
                    style = dict(color=colour, alpha=0.6, lw=0.9, marker=".", ms=2)
                    axes.plot(points[int(by_time)], points[2], label="_" * index + label, **style)
            if row.level is not None:
                axes.axhline(row.level, color="grey", lw=0.8, ls="--")
            if by_time:
                axes.set_xscale("log")
                axes.xaxis.set_minor_formatter(NullFormatter())
            axes.xaxis.set_major_formatter("{x:g}" if by_time else EngFormatter(sep=""))
            axes.set(
                xlabel="Seconds" if by_time else "Steps",
                ylabel="Evaluation return" if place % columns == 1 else "",
            )
        if by_time:
            figure.legend(*axes.get_legend_handles_labels(), loc=(0.82, 0.25))
        save_figure(figure, path)


Cells = Callable[[Row, list[Run], list[Run]], dict[str, str]]
TABLES: dict[str, Cells] = {
    "solve": solve_cells,
    "scores": scores_cells,
    "defaults": defaults_cells,
}


def markdown(cells: list[dict[str, str]]) -> str:
    header, *lines = (f"| {' | '.join(line)} |\n" for line in (cells[0], *map(dict.values, cells)))
    return f"{header}{'|---' * len(cells[0])}|\n{''.join(lines)}"


def publish(table: str, text: str, rows: list[Row]) -> None:
    """The page has its tables in the order of `TABLES`."""
    parts = re.split(r"((?:^\|.*\n)+)", PAGE.read_text(), flags=re.MULTILINE)
    parts[2 * list(TABLES).index(table) + 1] = text
    PAGE.write_text("".join(parts))
    if table != "defaults":
        draw(rows, PAGE.parent / f"images/{table}.png", by_time=table == "solve")


def report(
    description: str, tables: dict[str, Cells], rows_of: Callable[[str], Iterator[Row]]
) -> Iterator[tuple[str, str, list[Row]]]:
    """Makes the runs that the command line asks for, prints each table, and yields whole ones."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    parser.add_argument(
        "--only", nargs="+", default=[""], help="rows whose name holds one of these"
    )
    parser.add_argument("--train", nargs="*", default=["ours", "sb3"], help="the sides to train")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    for table in arguments.tables:
        rows = list(rows_of(table))
        chosen = [row for row in rows if any(part in row.name for part in arguments.only)]
        jobs = [job for row in chosen for job in (*row.peer, *row.ours)]
        finish([job for job in jobs if job.side in arguments.train], arguments.jobs)

        if begun := [row for row in rows if results_of(row.ours)]:
            cells = tables[table]
            text = markdown([cells(row, *map(results_of, (row.ours, row.peer))) for row in begun])
            print(text, flush=True)
            if all(job.path.exists() for row in rows for job in (*row.peer, *row.ours)):
                yield table, text, rows


if __name__ == "__main__":
    for whole in report(__doc__, TABLES, rows_of):
        publish(*whole)
