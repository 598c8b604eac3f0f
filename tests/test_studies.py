"""Many seeds, and tuning."""

import csv
import itertools
import math
import subprocess
import time
from pathlib import Path

import gymnasium
import numpy as np
import optuna
import psutil
import pytest
import yaml
from helpers import COMMAND, LAST, RUN, assert_same, assert_same_run, cli, saved, small_flags
from toy_envs import Target

from rl_lightning import train_seeds, tune
from rl_lightning.errors import OptionError
from rl_lightning.studies.search import Search
from rl_lightning.studies.statistics import Estimate

TINY = dict(n_envs=1, n_steps=4, n_epochs=1, net_arch=[2], total_timesteps=8, n_eval_episodes=1)
TARGET = {"model": {"env": "toy_envs:Target", **TINY}}
KNOB = {"env_kwargs.knob": {"low": 0.0, "high": 1}}
QUICK = dict(jobs=1, episodes=1, confirm_seeds=0)


def trials_of(folder):
    url = f"sqlite:///{Path(folder).resolve()}/study.db"
    storage = optuna.storages.RDBStorage(url)
    try:
        return optuna.load_study(study_name=None, storage=storage).trials
    finally:
        storage.engine.dispose()


def test_the_interquartile_mean_ignores_both_tails():
    assert Estimate.of([-1e9, 0, 1, 2, 3, 6, 7, 1e9]).iqm == 3
    assert Estimate.of([-math.inf, 1, 2, 3, 50]).iqm == 2
    assert str(Estimate.of([4.0])) == "4"


def test_the_interval_covers_the_truth_about_as_often_as_it_says():
    samples = np.random.default_rng(0).normal(size=(100, 20))
    estimates = [Estimate.of(sample) for sample in samples]
    assert 88 <= sum(low < 0 < high for _, low, high in estimates) <= 99


def test_a_seed_of_many_is_the_run_that_fit_gives_and_a_stopped_one_is_resumed(capsys):
    flags = ["seeds", *small_flags("ppo"), "--seed_everything=3", "--jobs=1", "--episodes=4"]
    cli(*flags, "--seeds=2", "--output=many")
    cli("fit", *small_flags("ppo"), "--seed_everything=4")
    assert_same_run("many/seed_4" / RUN, RUN)
    with open("many/scores.csv") as file:
        scores = [float(row["score"]) for row in csv.DictReader(file)]
    printed = capsys.readouterr().out
    assert f"2 seed(s), 4 episodes each: {np.mean(scores):.4g} (95% interval" in printed

    stopped = ["--seed_everything=5", "--trainer.default_root_dir=many/seed_5"]
    cli("fit", *small_flags("ppo"), *stopped, "--trainer.max_epochs=1")
    cli(*flags, "--seeds=3", "--output=many")
    assert f"Seed 3: {scores[0]:.4g} after 608 steps (resumed)" in capsys.readouterr().out
    assert len(list(Path("many").rglob("last.ckpt"))) == 3
    assert saved("many/seed_5" / RUN / "checkpoints/last.ckpt")["global_step"] == 76
    cli(*flags, "--seeds=1", "--output=many")
    with open("many/scores.csv") as file:
        rows = [(row["seed"], row["seconds"] != "nan") for row in csv.DictReader(file)]
    assert rows == [("3", True), ("4", True), ("5", False)]
    with pytest.raises(SystemExit, match=r"other settings \(gamma\)"):
        cli(*flags, "--output=many", "--model.gamma=0.5")


def test_parallel_runs_equal_serial_ones_on_an_id_that_the_script_registered(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", lambda: gymnasium.make("CartPole-v1"))
    monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)
    reports = [train_seeds(TARGET, 3, env="Own-v0", episodes=3, jobs=jobs) for jobs in (1, 2)]
    assert [report.folder.name for report in reports] == ["seeds_0", "seeds_1"]
    for serial, parallel in zip(*(report.runs for report in reports), strict=True):
        assert serial[:3] == parallel[:3]
        assert_same(
            *(
                saved(run.folder / "checkpoints/last.ckpt")["state_dict"]
                for run in (serial, parallel)
            )
        )


def test_a_configs_logger_and_progress_bar_do_not_take_runs_out_of_their_folder():
    logger = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "own"}}
    bar = {"class_path": "lightning.pytorch.callbacks.TQDMProgressBar"}
    config = TARGET | {"trainer": {"logger": logger, "callbacks": [bar]}}
    train_seeds(config, 1, episodes=1, output="runs", seed_everything=7)
    assert [path.name for path in Path().iterdir()] == ["runs"]
    assert ("runs/seed_7" / RUN / "metrics.csv").exists()


def test_another_number_of_episodes_scores_every_seed_again():
    arguments = dict(env="CartPole-v1", jobs=1)
    train_seeds(TARGET, 2, episodes=1, output="again", **arguments)
    train_seeds(TARGET, 1, episodes=9, output="again", **arguments)
    fresh = train_seeds(TARGET, 2, episodes=9, output="fresh", **arguments)
    with open("again/scores.csv") as file:
        assert [float(row["score"]) for row in csv.DictReader(file)] == [
            run.score for run in fresh.runs
        ]


@pytest.mark.parametrize("name", ["space.yaml", "config.yaml", "link.yaml"])
def test_tune_overwrites_no_input(name):
    Path("config.yaml").write_text(yaml.dump(TARGET))
    Path("space.yaml").write_text(yaml.dump(KNOB))
    Path("link.yaml").symlink_to("space.yaml")
    with pytest.raises(SystemExit, match="is also an input"):
        cli("tune", "--config=config.yaml", "--space=space.yaml", f"--output={name}")


def test_an_interrupted_study_ends_as_an_unbroken_one(monkeypatch):
    def finished(study):
        tune(TARGET, KNOB, 12, **QUICK, study=study)
        trials = [trial for trial in trials_of(study) if trial.state.name != "FAIL"]
        return [(trial.params, trial.value) for trial in trials]

    def interrupted(search, *arguments):
        if next(runs) in (3, 10):
            raise KeyboardInterrupt
        return run(search, *arguments)

    unbroken, run, runs = finished("unbroken"), Search.run, itertools.count()
    monkeypatch.setattr(Search, "run", interrupted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            finished("broken")
    assert finished("broken") == unbroken


def test_two_lambdas_do_not_share_a_study():
    reports = [
        tune(TARGET, {"gamma": [0.9]}, 1, env=lambda k=k: Target(k), **QUICK) for k in (1, 2)
    ]
    assert [report.finalists[0].values[0] for report in reports] == pytest.approx([-0.7, -1.7])


def test_without_evaluation_the_last_policy_is_scored():
    assert train_seeds(TARGET, 1, episodes=1, eval_freq=0).score.iqm == pytest.approx(-0.7)


def test_a_seed_that_diverges_counts_as_the_worst():
    options = dict(env="CartPole-v1", learning_rate=1e30, max_grad_norm=None, activation="relu")
    report = train_seeds(TARGET, 1, jobs=1, **options, total_timesteps=100)
    assert report.score.iqm == -math.inf


@pytest.mark.lowest
def test_tuning_finds_the_best_setting_confirms_it_and_writes_a_config_for_fit(capsys):
    space = KNOB | {"net_arch": [[2], [3, 3]], "n_epochs": {"low": 1, "high": 2}}
    report = tune(TARGET, space, 12, **{**QUICK, "confirm_seeds": 2}, output="tuned.yaml")
    winner, *_, last = report.finalists
    knob = winner.options["env_kwargs.knob"]
    assert abs(knob - 0.3) < 0.1
    assert winner.values == pytest.approx([-abs(knob - 0.3)] * 2)
    assert (last.name, last.values) == ("The starting config", pytest.approx([-0.7] * 2))
    cli("fit", "--config", "tuned.yaml")
    options = yaml.safe_load((RUN / "config.yaml").read_text())["model"]["init_args"]
    assert (options["env_kwargs"], options["net_arch"]) == (
        {"knob": knob},
        winner.options["net_arch"],
    )
    assert sorted(path.name for path in report.study.glob("[!.]*")) == ["study.db", "study.yaml"]

    capsys.readouterr()
    assert tune(TARGET, space, 12, **{**QUICK, "confirm_seeds": 2}).finalists == report.finalists
    assert "12 of 12 trials done" in capsys.readouterr().out


def test_the_starting_config_wins_if_nothing_beats_it():
    arguments = {**QUICK, "confirm_seeds": 1, "env_kwargs": {"knob": 0.3}}
    report = tune(TARGET, {"env_kwargs.knob": [0.9]}, 1, **arguments)
    assert yaml.safe_load(report.config_path.read_text())["model"]["init_args"]["env_kwargs"] == {
        "knob": 0.3
    }


def test_trials_below_the_median_are_pruned():
    report = tune(TARGET, KNOB, 9, **QUICK, eval_freq=4)
    trials = trials_of(report.study)
    pruned = [trial for trial in trials if trial.state.name == "PRUNED"]
    assert pruned
    for trial in pruned:
        earlier = [each.value for each in trials[: trial.number] if each.state.name == "COMPLETE"]
        assert -abs(trial.params["env_kwargs.knob"] - 0.3) < np.median(earlier)


def test_the_time_objective_prefers_reaching_the_threshold(capsys):
    arguments = dict(objective="time", reward_threshold=-0.1, pruning=False)
    report = tune(
        TARGET, {"env_kwargs.knob": [0.3, 0.9]}, 4, **{**QUICK, "confirm_seeds": 1}, **arguments
    )
    assert report.finalists[0].options == {"env_kwargs.knob": 0.3}
    assert [math.isinf(each.values[0]) for each in report.finalists] == [False, True, True]
    assert "threshold not reached" in capsys.readouterr().out


@pytest.mark.parametrize("model", ["DQNModule", "PPOModule", "REINFORCEModule", "SACModule"])
def test_each_default_space_runs(model):
    config = {"model": {"class_path": model, "env": Target, "total_timesteps": 8, "n_envs": 1}}
    config["model"]["wrappers"] = ["toy_envs:Lever"] * (model == "SACModule")
    (winner,) = tune(config, trials=1, **QUICK, compile=False).finalists
    assert {"learning_rate.start", "gamma"} <= winner.options.keys()


@pytest.mark.parametrize(
    ("space", "arguments", "message"),
    [
        ({"learning_rat": [1e-3]}, {}, "Did you mean 'learning_rate'"),
        ({"gamma": {"low": 0.9, "high": 2}}, {}, "gamma cannot be 2"),
        ({"gamma": {"low": 1, "high": 0}}, {}, "low must be below high"),
        ({"gamma": {"low": 0, "high": 1, "log": True}}, {}, "log needs a low above 0"),
        ({"gamma": {"min": 0, "high": 1}}, {}, "low: Field required"),
        ({"gamma": 0.9}, {}, "a list of choices"),
        ({"env_kwargs.nob": [1]}, {}, "Did you mean 'knob'"),
        ({"n_envs": {"low": 1, "high": 9, "step": 2.5}}, {}, "a whole step"),
        ({}, {}, "empty"),
        ("missing.yaml", {}, "Cannot read missing.yaml"),
        (KNOB, {"objective": "time"}, "needs a reward_threshold"),
        (KNOB, {"output": "best.txt"}, "must end in .yaml"),
    ],
)
def test_a_bad_space_fails_before_any_trial(space, arguments, message):
    with pytest.raises(OptionError, match=message):
        tune(TARGET, space, **QUICK, **arguments)
    assert not list(Path().iterdir())


def test_a_share_from_0_to_1_is_no_whole_number_and_1e3_can_be_one():
    Path("space.yaml").write_bytes(
        b"\xef\xbb\xbfgae_lambda: {low: 0, high: 1}\r\nmodel.log_freq: {low: 1e3, high: 1e4}\r\n"
    )
    (winner,) = tune(TARGET, "space.yaml", 1, **QUICK).finalists
    assert 0 < winner.options["gae_lambda"] < 1
    assert isinstance(winner.options["log_freq"], int)


def test_a_killed_study_leaves_no_process_and_goes_on_with_its_open_trials():
    Path("config.yaml").write_text(yaml.dump(TARGET))
    Path("space.yaml").write_text(yaml.dump(KNOB))
    words = ["tune", "--config=config.yaml", "--space=space.yaml", "--study=study", "--episodes=1"]
    words += ["--model.total_timesteps=120", "--confirm_seeds=0", "--no_pruning"]
    with subprocess.Popen([*COMMAND, *words, "--jobs=2"], stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if line.startswith(b"[1/30]"))
        with pytest.raises(SystemExit, match="Another process"):
            cli(*words)
        children = psutil.Process(process.pid).children(recursive=True)
        while not any(
            trial.params and not trial.state.is_finished() for trial in trials_of("study")
        ):
            time.sleep(0.01)
        process.kill()
    for child in children:
        while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
            assert time.time() - child.create_time() < 200
            time.sleep(0.05)

    before = trials_of("study")
    cli(*words, "--jobs=1", f"--trials={len(before)}")
    complete = [trial for trial in trials_of("study") if trial.state.name == "COMPLETE"]
    assert len(complete) == len(before)
    assert {str(each.params) for each in before if each.params} <= {str(t.params) for t in complete}


def test_a_dask_cluster_on_loopback_gives_the_results_of_one_process():
    distributed = pytest.importorskip("distributed")
    flags = [*small_flags("ppo", total_timesteps=200), "--episodes=2"]
    cli("seeds", *flags, "--seeds=3", "--jobs=1", "--output=here")
    # With two threads in one worker, runs that did not take turns would share their seeds.
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        with pytest.importorskip("dask").config.set(scheduler_address=cluster.scheduler_address):
            cli("seeds", *flags, "--seeds=3", "--backend=dask", "--output=there")
            cli("tune", *flags, "--trials=2", "--confirm_seeds=0", "--backend=dask", "--study=s")
        assert cluster.scheduler.n_tasks >= 5
    assert Path("s/best.yaml").exists()
    for seed in range(3):
        own, other = (saved(Path(root, f"seed_{seed}", LAST)) for root in ("here", "there"))
        assert_same(own["state_dict"], other["state_dict"])
