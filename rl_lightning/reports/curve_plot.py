"""`plot`: the curves of one run or many."""

import csv
import itertools
import textwrap
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_lightning.errors import OptionError, did_you_mean, require_count
from rl_lightning.reports.figures import COLOURS, PICTURES, new_figure, save_figure
from rl_lightning.reports.output import PathLike, as_text, checked_path, listed, staged
from rl_lightning.reports.runs import TABLE, Axis, Run, find_runs, group_seeds, label_groups
from rl_lightning.reports.series import Series, summarize

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_X_LABELS = {"steps": "Environment steps", "episodes": "Episodes", "time": "Wall time (s)"}
_Y_LABELS = {
    "train/episode_return": "Training return",
    "eval/episode_return": "Evaluation return",
    "train/entropy": "Entropy",
    "train/epsilon": "Epsilon",
    "train/learning_rate": "Learning rate",
    "train/q_value": "Q-value",
    "train/approx_kl": "Approximate KL",
}
_PANELS_IN_A_ROW = 3

Panel = dict[int, Series]
"""One tag's series, by the number of their group."""


def plot(
    runs: PathLike | Sequence[PathLike],
    output: PathLike | Sequence[PathLike] | None = None,
    *,
    tags: str | Sequence[str] = "train/episode_return",
    x: Axis = "steps",
    window: int | None = None,
    labels: Sequence[str] | None = None,
    separate: bool = False,
    title: str | None = None,
) -> "Figure":
    """Draws each run's raw curve behind its moving average, or seeds' median and quartiles.

    Args:
        runs: Run folders, or folders with runs below them.
        output: Files to write: .png, .svg or .pdf for the figure, and .csv for its numbers.
        tags: The curves to draw, each in a panel.
        x: steps, episodes or time.
        window: Points in the moving average; by default 4% of them. 1 turns it off.
        labels: A name for each line, in place of the algorithm and the options that differ.
        separate: Draw every run by itself, even seeds of one config.
        title: By default the environment, if all runs share it.
    """
    if x not in typing.get_args(Axis):
        raise OptionError(f"x must be steps, episodes or time, not {x!r}.")
    if window is not None:
        require_count("window", window)
    found = find_runs(listed(runs))
    tables = [run.folder / TABLE for run in found]
    paths = [checked_path(each, (*PICTURES, ".csv"), tables) for each in listed(output)]
    groups = [[run] for run in found] if separate else group_seeds(found)
    names = label_groups(groups) if labels is None else listed(labels)
    if len(names) != len(groups):
        lines = "; ".join(label_groups(groups))
        raise OptionError(f"There are {len(names)} labels for {len(groups)} lines: {lines}.")
    known = set[str]().union(*(run.tags for run in found))
    tags = [f"train/{tag}" if f"train/{tag}" in known else tag for tag in listed(tags)]
    if not tags:
        raise OptionError("tags must name a curve, such as train/episode_return.")
    panels = {tag: _panel(groups, tag, x, window, known) for tag in tags}

    envs = {str(run.settings.get("env", "")) for run in found}
    if title is None and len(envs) == 1 and not min(envs).startswith("<"):
        title = min(envs).rpartition(":")[2]
    figure = _draw(panels, names, x, title)
    for path in paths:
        if path.suffix.lower() == ".csv":
            _write_numbers(path, panels, names, x)
        else:
            save_figure(figure, path)
    return figure


def _panel(
    groups: Sequence[Sequence[Run]], tag: str, x: Axis, window: int | None, known: set[str]
) -> Panel:
    panel = {}
    for number, group in enumerate(groups):
        curves = [run.curve(tag, x) for run in group if tag in run.tags]
        if curves := [curve for curve in curves if len(curve[0])]:
            panel[number] = summarize(curves, window)
    if not panel:
        others = ", ".join(sorted(known - {tag})) or "none yet"
        hint = did_you_mean(tag, known - {tag})
        raise OptionError(f"No run has a point of '{tag}'.{hint} Their curves are: {others}.")
    return panel


def _draw(panels: dict[str, Panel], names: Sequence[str], x: Axis, title: str | None) -> "Figure":
    columns = 2 if len(panels) == 4 else min(len(panels), _PANELS_IN_A_ROW)
    rows = -(-len(panels) // columns)
    width = 5.6 if columns == 1 else 3.7 * columns
    letters = int(width * 13)
    names = [textwrap.fill(name, letters - 18) for name in names]
    legend_columns = max(1, min(len(names), letters // (max(map(len, names)) + 18)))
    has_bands = any(
        series.low is not None for panel in panels.values() for series in panel.values()
    )
    legend_rows = -(-len(names) // legend_columns) + "".join(names).count("\n") + has_bands
    with new_figure(width, 0.3 + 2.9 * rows + 0.19 * legend_rows) as figure:
        from matplotlib.ticker import EngFormatter

        handles: dict[int, Any] = {}
        for place, (tag, panel) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, place)
            for number, series in panel.items():
                count = series.runs.max()
                label = names[number] + (f" ({count} seeds)" if count > 1 else "")
                handles.setdefault(number, _draw_series(axes, series, number, label))
            axes.set(xlabel=_X_LABELS[x], ylabel=_y_label(tag), xlim=(0, None))
            axes.grid()
            if x != "time":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if title:
            (axes.set_title if len(panels) == 1 else figure.suptitle)(title)
        lines = [handles[number] for number in sorted(handles)]
        texts = [line.get_label() for line in lines]
        note = "Median and quartiles over seeds" if has_bands else None
        figure.legend(
            lines,
            texts,
            loc="outside lower center",
            ncols=legend_columns,
            title=note,
            title_fontsize=8,
        )
    return figure


def _y_label(tag: str) -> str:
    section, _, name = tag.partition("/")
    words = {"train": "Training ", "eval": "Evaluation ", "time": ""}.get(section)
    return _Y_LABELS.get(tag) or (
        tag if words is None else f"{words}{name.replace('_', ' ')}".capitalize()
    )


def _draw_series(axes: "Axes", series: Series, number: int, label: str) -> Any:
    x, colour = series.x, COLOURS[number % len(COLOURS)]
    dashes = ("-", "--", "-.")[number // len(COLOURS) % 3]
    if series.raw is not None:
        axes.plot(x, series.raw, color=colour, alpha=0.22, linewidth=0.7, rasterized=len(x) > 5000)
    if series.low is not None and series.high is not None:
        axes.fill_between(x, series.low, series.high, color=colour, alpha=0.2, linewidth=0)
    # Where some seeds have no points, the median is of the others.
    complete = series.runs == series.runs.max()
    if not complete.all():
        axes.plot(x, series.values, ":", color=colour, linewidth=1.2)
    marker = "o" if len(x) <= 10 else None
    values = np.where(complete, series.values, np.nan)
    return axes.plot(
        x, values, dashes, color=colour, linewidth=1.6, marker=marker, markersize=3, label=label
    )[0]


def _write_numbers(path: Path, panels: dict[str, Panel], names: Sequence[str], x: Axis) -> None:
    with staged(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["tag", "label", x, "value", "runs", "raw", "low", "high"])
        for tag, panel in panels.items():
            for number, series in panel.items():
                cells = [
                    itertools.repeat("") if column is None else map("{:.10g}".format, column)
                    for column in series
                ]
                texts = as_text(tag), as_text(names[number])
                writer.writerows([*texts, *row] for row in zip(*cells, strict=False))
