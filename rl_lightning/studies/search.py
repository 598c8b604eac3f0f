"""The Optuna study behind `tune`. Any process can open it and run a trial."""

import dataclasses
import math
import statistics
import tempfile
import warnings
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from optuna.trial import FrozenTrial, TrialState

from rl_lightning.algorithms.base import RLModule
from rl_lightning.errors import DivergenceError, OptionError
from rl_lightning.launch.settings import Settings
from rl_lightning.studies.space import Space
from rl_lightning.studies.training import Objective, Result, Watcher, train_and_score

UNSOLVED = 1e9
"""The time of a run that never reaches the threshold, less its score: the nearer miss is better."""
SCRATCH = ".runs"

_STAGES = 20  # Of a run's budget, at which it is compared with earlier trials.
_PATIENCE = 3  # Times the best time so far, after which a run is given up.
_RANDOM_TRIALS = 8
_SEEDS_PER_TRIAL = 100


@dataclasses.dataclass(frozen=True)
class Search:
    folder: Path
    settings: Settings
    space: Space
    objective: Objective
    first_seed: int
    seeds: int
    episodes: int
    pruning: bool

    def open(self, sampler_seed: int = 0) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore"):  # These settings count as experimental.
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS,
                multivariate=True,
                constant_liar=True,  # Parallel trials do not all try the same point.
                seed=(self.first_seed + sampler_seed) % 2**32,
            )
        return optuna.create_study(
            storage=_storage(self.folder.resolve() / "study.db"),
            sampler=sampler,
            pruner=optuna.pruners.MedianPruner(n_startup_trials=5, n_warmup_steps=_STAGES // 3),
            study_name="rl_lightning",
            direction="maximize" if self.objective == "score" else "minimize",
            load_if_exists=True,
        )

    def finished(self) -> list[FrozenTrial]:
        return self.open().get_trials(states=(TrialState.COMPLETE, TrialState.PRUNED))

    def give_up_interrupted(self) -> None:
        """Only for the holder of the folder's lock. The sampler and the pruner then ignore them."""
        study = self.open()
        for trial in study.get_trials(states=(TrialState.RUNNING,)):
            study.tell(trial.number, state=TrialState.FAIL)

    def run_trial(self, number: int) -> FrozenTrial:
        """Its options and its seeds follow from `number` and the trials that have finished."""
        study = self.open(number)
        trial = study.ask()
        trial.set_user_attr("number", number)
        options = self.space.suggest(trial)
        trial.set_user_attr("options", options)
        try:
            return study.tell(trial, self._value(trial, number, options))
        except (optuna.TrialPruned, DivergenceError, OptionError) as reason:
            trial.set_user_attr("reason", str(reason))
            return study.tell(trial, state=TrialState.PRUNED)

    def confirmation_seed(self, number: int) -> int:
        """They count down, and the trials' count up."""
        return (self.first_seed - 1 - number) % 2**32

    def run(self, options: dict[str, Any], seed: int, watch: Watcher | None = None) -> Result:
        (self.folder / SCRATCH).mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder / SCRATCH) as root:
            settings = Settings.of(self.settings, options)
            return train_and_score(settings, seed, Path(root), self.episodes, watch)

    def measure(self, result: Result) -> float:
        if self.objective == "score":
            return result.score
        return result.seconds if result.solved else 2 * UNSOLVED - min(result.score, UNSOLVED)

    def _value(self, trial: optuna.Trial, number: int, options: dict[str, Any]) -> float:
        """Each trial has seeds of its own, so that no setting wins by suiting one seed."""
        values = []
        for index in range(self.seeds):
            seed = (self.first_seed + number * _SEEDS_PER_TRIAL + index) % 2**32
            watch = self._watcher(trial, index) if self.pruning else None
            values.append(self.measure(self.run(options, seed, watch)))
        return statistics.fmean(values)

    def _watcher(self, trial: optuna.Trial, index: int) -> Watcher:
        reported = {0}
        done = trial.study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))
        best_time = min((each.values[0] for each in done), default=math.inf)

        def by_score(module: RLModule, _: float) -> None:
            progress = module.progress
            stage = min(_STAGES * progress.evaluated_at // module.options.total_timesteps, _STAGES)
            if stage not in reported and progress.best_evaluation is not None:
                reported.add(stage)
                trial.report(progress.best_evaluation, index * _STAGES + stage)
                if stage < _STAGES and index == 0 and trial.should_prune():
                    raise optuna.TrialPruned(f"Below the median at step {progress.timesteps:,}.")

        def by_time(module: RLModule, seconds: float) -> None:
            if seconds > _PATIENCE * best_time:
                if module.progress.best_evaluation is not None:  # Ranks it among pruned trials.
                    trial.report(-module.progress.best_evaluation, 0)
                raise optuna.TrialPruned(f"Not at the threshold after {seconds:.1f} s.")

        return by_score if self.objective == "score" else by_time


def _storage(path: Path) -> optuna.storages.RDBStorage:
    """It holds no connection between calls, and waits its turn while another process writes."""
    url = sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()
    settings = {"connect_args": {"timeout": 120}, "poolclass": sqlalchemy.NullPool}
    return optuna.storages.RDBStorage(url, engine_kwargs=settings)
