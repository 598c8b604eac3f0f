"""Run folders read back: their curves, and which of them are seeds of one config."""

import collections
import contextlib
import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import yaml

from rl_lightning.contents import IDENTITY
from rl_lightning.errors import OptionError
from rl_lightning.redaction import without_secrets
from rl_lightning.reports.events import EVENT_FILES, read_events
from rl_lightning.reports.output import PathLike
from rl_lightning.user_code import is_unsaved

Axis = Literal["steps", "episodes", "time"]

_OBSERVING_OPTIONS = (
    "log_freq", "video_freq", "eval_freq", "n_eval_episodes", "n_eval_envs", "info_keys",
    "n_workers", "compile",
)  # fmt: skip
"""Runs that differ only in these learn alike."""
_MAX_OPTIONS_IN_LABEL = 2
TABLE = "metrics.csv"


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = _read_settings(folder / "config.yaml") or {"model": str(folder)}
        """What decides how it learns, apart from the seed."""
        self.identity = _read_identity(folder, self.settings)
        self._points = _read_events(folder) or _read_table(folder / TABLE)

    @property
    def tags(self) -> set[str]:
        return set(self._points)

    def is_part_of(self, other: "Run") -> bool:
        """Whether its losses are the other's first ones, as when one seed was run twice."""
        own, others = (run._points.get("train/loss") for run in (self, other))
        if own is None or others is None:
            return False
        return np.array_equal(own[:, ::2], others[: len(own), ::2])

    def curve(self, tag: str, axis: Axis) -> tuple[np.ndarray, np.ndarray]:
        """A tag's finite values, and where they lie on the axis."""
        points = self._points[tag]
        steps, seconds, values = points[np.isfinite(points[:, 2])].T
        if axis == "time" and np.isnan(seconds).any():
            raise OptionError(f"{self.folder} has only a CSV log, which holds no times.")
        if axis != "episodes":
            return (steps if axis == "steps" else seconds), values
        if "train/episodes" not in self._points:
            raise OptionError(f"{self.folder} has not logged a count of episodes.")
        counted_at, _, episodes = self._points["train/episodes"].T
        return np.interp(steps, counted_at, episodes), values


def find_runs(places: Iterable[PathLike]) -> list[Run]:
    """Each place is a run, or any folder with runs below it."""
    folders: dict[Path, Path] = {}
    for place in (Path(place).expanduser() for place in places):
        if not place.is_dir():
            hint = " To draw a checkpoint's policy, use --policy." if place.is_file() else ""
            raise OptionError(f"{place} is not a folder, such as lightning_logs/version_0.{hint}")
        found = {file.parent for name in (EVENT_FILES, TABLE) for file in place.rglob(name)}
        if not found:
            raise OptionError(f"There are no TensorBoard or CSV curves in {place}, or below it.")
        for folder in sorted(found, key=lambda folder: (len(str(folder)), folder)):
            folders.setdefault(folder.resolve(), folder)
    return [Run(folder) for folder in folders.values()]


def group_seeds(runs: Sequence[Run]) -> list[list[Run]]:
    """A run that only repeats another is no further seed, and is left out."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        settings = [run.settings, run.identity]
        group = groups.setdefault(json.dumps(settings, sort_keys=True, default=str), [])
        if not any(run.is_part_of(other) for other in group):
            group[:] = [*(other for other in group if not other.is_part_of(run)), run]
    return list(groups.values())


def label_groups(groups: Sequence[Sequence[Run]]) -> list[str]:
    """The algorithm, and what tells a group from the others: options, or else its folder."""
    firsts = [group[0] for group in groups]
    labels = []
    for run in firsts:
        own = run.settings
        words = [own["model"]]
        if len({str(other.settings.get("env")) for other in firsts}) > 1 and "env" in own:
            words[0] += f" on {own['env']}"
        rivals = [
            other.settings
            for other in firsts
            if other is not run
            and all(other.settings.get(key) == own.get(key) for key in ("model", "env"))
        ]
        names = [name for name in own if any(rival.get(name) != own[name] for rival in rivals)]
        if own in rivals or len(names) > _MAX_OPTIONS_IN_LABEL:
            words.append(_distinct_name(run.folder, [other.folder for other in firsts]))
        else:
            words += [f"{name}={_short(own[name])}" for name in names]
        labels.append(", ".join(words))
    return labels


def _distinct_name(folder: Path, all_folders: Sequence[Path]) -> str:
    common = set.intersection(*(set(each.absolute().parts) for each in all_folders))
    return "/".join(part for part in folder.absolute().parts if part not in common) or folder.name


def _short(value: Any) -> str:
    if isinstance(value, dict) and {"start", "end"} <= value.keys():
        return f"{value['start']:.3g} to {value['end']:.3g}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _read_settings(path: Path) -> dict[str, Any] | None:
    try:
        config = yaml.safe_load(path.read_bytes())
        name = config["model"]["class_path"].replace(":", ".").rpartition(".")[2]
        options, trainer = without_secrets(config["model"]["init_args"]), config.get("trainer", {})
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return None  # Another program's run is drawn by itself.
    return {
        "model": name.removesuffix("Module") or name,
        "class_path": config["model"]["class_path"],
        "eval_env_kwargs": {},
        **{key: value for key, value in options.items() if key not in _OBSERVING_OPTIONS},
        "precision": str(trainer.get("precision") or 32).removesuffix("-true"),
        "devices": trainer.get("devices", 1),
        "num_nodes": trainer.get("num_nodes", 1),
    }


def _read_identity(folder: Path, settings: dict[str, Any]) -> str:
    """A run that does not say which objects it had is like no other."""
    if (folder / IDENTITY).is_file():
        return (folder / IDENTITY).read_text()
    return str(folder.resolve()) if is_unsaved(settings) else ""


def _read_events(folder: Path) -> dict[str, np.ndarray]:
    """For each tag, rows of step, seconds and value. The clock stands still between resumes."""
    sittings = []
    for path in folder.glob(EVENT_FILES):
        with path.open("rb") as file:
            events = read_events(file)
            began = getattr(next(events, None), "wall_time", 0.0)  # The first holds no figures.
            rows = [
                (value.tag, event.step, event.wall_time - began, value.simple_value)
                for event in events
                for value in event.summary.value
                if value.HasField("simple_value")
            ]
        if rows:
            sittings.append((rows[-1][1], began, rows))

    by_tag = collections.defaultdict(list)
    elapsed = 0.0
    for *_, rows in sorted(sittings):
        for tag, step, seconds, value in rows:
            by_tag[tag].append((step, elapsed + seconds, value))
        elapsed += rows[-1][2]
    return {tag: np.array(points) for tag, points in by_tag.items()}


def _read_table(path: Path) -> dict[str, np.ndarray]:
    """The same from a CSVLogger's file. A run that is going may have written half a line."""
    by_tag = collections.defaultdict(list)
    for row in csv.DictReader(path.read_text("utf-8").split("\n")[:-1] if path.exists() else ()):
        step = row.pop("step", None)
        for tag, cell in row.items() if step else ():
            with contextlib.suppress(TypeError, ValueError):  # An empty cell, or text.
                by_tag[tag].append((float(step or 0), np.nan, float(cell)))
    return {tag: np.array(points) for tag, points in by_tag.items() if points}
