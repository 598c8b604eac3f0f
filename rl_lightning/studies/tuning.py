"""`tune`: searches a space of options, and confirms the best on new seeds."""

import functools
import hashlib
import json
import math
import re
import shlex
import shutil
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium

from rl_lightning import user_code
from rl_lightning.console import say, shown
from rl_lightning.errors import DivergenceError, OptionError, require_count, require_extra
from rl_lightning.launch.settings import Config, Settings
from rl_lightning.redaction import without_secrets
from rl_lightning.reports.output import PathLike, checked_path, refuse_overwriting
from rl_lightning.studies.folders import SETTINGS, claimed, write_yaml
from rl_lightning.studies.parallel import as_they_finish
from rl_lightning.studies.space import Space
from rl_lightning.studies.statistics import Estimate
from rl_lightning.studies.training import Objective, Task, prepare

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial

    from rl_lightning.studies.search import Search


_FINALISTS = 3


class Finalist(NamedTuple):
    name: str
    options: dict[str, Any]
    """What it changes in the starting config."""
    values: list[float]
    """For each new seed, the score; or the seconds, infinite if the threshold was not reached."""


class TuneReport(NamedTuple):
    config_path: Path
    finalists: list[Finalist]
    """The winner first."""
    study: Path
    """The folder of `study.db`, which `optuna.load_study` opens."""


def tune(
    config: Config,
    space: PathLike | Mapping[str, Any] | None = None,
    trials: int = 30,
    *,
    objective: Objective = "score",
    seeds: int = 1,
    confirm_seeds: int = 5,
    episodes: int = 100,
    pruning: bool = True,
    jobs: int | None = None,
    study: PathLike | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> TuneReport:
    """Writes the best config that it finds. Called again, it goes on with the same study.

    Args:
        config: The name of a shipped config, a YAML file, or what such a file holds.
        space: The options to search, as a YAML file or a mapping. By default the algorithm's own.
        trials: In all, counting those that the study already has.
        objective: The highest `score`, or the least `time` to reach `reward_threshold`.
        seeds: In each trial.
        confirm_seeds: New seeds on which the best three trials meet the starting config.
        episodes: New episodes on which each run is scored.
        pruning: Give up trials that lag behind.
        jobs: Runs at a time. By default, one for each core.
        study: Its folder. By default one under `tuning/`, named after the settings.
        output: The file for the tuned config. By default `best.yaml` in that folder.
        options: The module's, in place of the config's.
    """
    require_extra("tune", "Tuning", "optuna")
    from rl_lightning.studies.search import SCRATCH, Search

    require_count("trials", trials, most=100_000)
    require_count("seeds", seeds, most=100)
    require_count("confirm_seeds", confirm_seeds, least=0, most=1000)
    if objective not in typing.get_args(Objective):
        raise OptionError(f"objective must be score or time, not {objective!r}.")
    path = None if output is None else checked_path(output, (".yaml", ".yml"))
    task = prepare(config, options, episodes)
    jobs = task.count_jobs(jobs)
    if objective == "time":
        task.settings.options["reward_threshold"] = _threshold(task)
    checked = Space(space, task.settings, task.module)

    identity = task.identity | task.settings.to_config()
    identity |= {"space": without_secrets(checked.to_data()), "objective": objective}
    identity |= {"first_seed": task.first_seed, "seeds": seeds, "episodes": episodes}
    folder = Path(study).expanduser() if study else task.root / "tuning" / _name(task, identity)
    path = path or folder / "best.yaml"
    refuse_overwriting(path, [*task.settings.files, space])
    if path.resolve() == (folder / SETTINGS).resolve():
        raise OptionError(f"The output {path} is the study's own record. Name another file.")
    search = Search(
        folder, task.settings, checked, objective, task.first_seed, seeds, episodes, pruning
    )
    with claimed(folder, identity):
        try:
            _run_trials(search, trials, jobs)
            finalists = _confirm(search, confirm_seeds, jobs)
        finally:
            shutil.rmtree(folder / SCRATCH, ignore_errors=True)

    winner = finalists[0]
    verdict = f"{winner.name}: {_summary(winner.values, objective)}"
    write_yaml(path, Settings.of(task.settings, winner.options).to_config(), verdict)
    say(f"Winner: {winner.name.lower()}. {_listed(winner.options)}")
    if user_code.is_unsaved(identity):
        say(f"Wrote {shown(path)}. It names code that only your script has: give that again.")
    else:
        say(f"  Train:  python -m rl_lightning fit --config {shlex.quote(shown(path))}")
    return TuneReport(path, finalists, folder)


def _threshold(task: Task) -> float:
    options = task.module.options
    if options.eval_freq == 0:
        raise OptionError("The objective `time` needs evaluation, which eval_freq=0 turns off.")
    if options.reward_threshold is not None:
        return options.reward_threshold
    spec = gymnasium.registry.get(str(options.eval_env or options.env).rpartition(":")[2])
    if spec is None or spec.reward_threshold is None:
        raise OptionError("The objective `time` needs a reward_threshold, and the task has none.")
    return spec.reward_threshold


def _name(task: Task, identity: Mapping[str, Any]) -> str:
    algorithm = type(task.module).__name__.removesuffix("Module")
    words = re.findall(
        r"[a-z0-9]+", f"{algorithm} {task.module.description.options['env']}".lower()
    )
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"{'-'.join(words)[:60]}-{digest[:8]}"


def _run_trials(search: "Search", trials: int, jobs: int) -> None:
    search.give_up_interrupted()
    taken = {number_of(trial) for trial in search.finished()}
    done = len(taken)
    say(f"Study {shown(search.folder)}: {done} of {trials} trials done, {jobs} at a time.")
    how = (
        "name it as study"
        if user_code.is_unsaved(search.settings.to_config())
        else "run this again"
    )
    say(f"If stopped, {how} to go on.")
    numbers = [number for number in range(trials) if number not in taken][: max(0, trials - done)]
    tasks = [functools.partial(search.run_trial, number) for number in numbers]
    for trial in as_they_finish(tasks, jobs, search.settings.options.get("env")):
        done += 1
        if "reason" in trial.user_attrs:
            outcome = f"pruned. {trial.user_attrs['reason']}"
        else:
            outcome = f"{_summary([_value(trial, search)], search.objective)}."
        options = _listed(trial.user_attrs["options"])
        say(f"[{done}/{trials}] Trial {number_of(trial)}: {outcome} {options}")


def _confirm(search: "Search", seeds: int, jobs: int) -> list[Finalist]:
    """The best trial has had the best luck too, so new seeds decide among the first few."""
    finished = search.finished()
    complete = [trial for trial in finished if "reason" not in trial.user_attrs]
    if not complete:
        raise OptionError(f"No trial ran to its end. The last: {finished[-1].user_attrs['reason']}")
    complete.sort(key=lambda trial: trial.values[0], reverse=search.objective == "score")
    if not seeds:
        best = complete[0]
        return [
            Finalist(f"Trial {number_of(best)}", best.user_attrs["options"], [_value(best, search)])
        ]

    entrants: dict[str, dict[str, Any]] = {"The starting config": {}}
    for trial in complete:
        if len(entrants) <= _FINALISTS and trial.user_attrs["options"] not in entrants.values():
            entrants[f"Trial {number_of(trial)}"] = trial.user_attrs["options"]
    say(f"Confirming the best {len(entrants) - 1} and the starting config on {seeds} new seed(s).")
    study = search.open()
    keys = {name: [f"{name}, new seed {n}" for n in range(seeds)] for name in entrants}
    known = study.user_attrs
    tasks = [
        functools.partial(_try_again, search, entrants[name], number, key)
        for name in entrants
        for number, key in enumerate(keys[name])
        if key not in known
    ]
    for key, value in as_they_finish(tasks, jobs, search.settings.options.get("env")):
        known[key] = value
        study.set_user_attr(key, value)

    finalists = [
        Finalist(name, entrants[name], [known[key] for key in keys[name]]) for name in keys
    ]
    finalists.sort(key=lambda finalist: _rank(finalist.values, search.objective))
    for finalist in finalists:
        say(f"  {finalist.name}: {_summary(finalist.values, search.objective)}")
    return finalists


def _try_again(
    search: "Search", options: dict[str, Any], number: int, key: str
) -> tuple[str, float]:
    try:
        result = search.run(options, search.confirmation_seed(number))
    except DivergenceError:
        return key, -math.inf if search.objective == "score" else math.inf
    if search.objective == "score":
        return key, result.score
    return key, result.seconds if result.solved else math.inf


def number_of(trial: "FrozenTrial") -> int:
    """Optuna's own numbers also count the trials that were interrupted."""
    return trial.user_attrs.get("number", trial.number)


def _value(trial: "FrozenTrial", search: "Search") -> float:
    from rl_lightning.studies.search import UNSOLVED

    is_miss = search.objective == "time" and trial.values[0] >= UNSOLVED / search.seeds
    return math.inf if is_miss else trial.values[0]


def _rank(values: list[float], objective: Objective) -> tuple[float, float]:
    """Lower is better. A config that is sure beats one that is quick."""
    if objective == "score":
        return -Estimate.of(values).iqm, -min(values)
    return values.count(math.inf), Estimate.of(values).iqm


def _summary(values: list[float], objective: Objective) -> str:
    if objective == "score":
        return f"score {Estimate.of(values)}"
    reached = [value for value in values if value < math.inf]
    if not reached:
        return "threshold not reached"
    share = f", on {len(reached)} of {len(values)} seeds" if len(values) > 1 else ""
    return f"seconds to the threshold {Estimate.of(reached)}{share}"


def _listed(options: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={json.dumps(value)}" for name, value in options.items())
