"""`plot`: the numbers behind the curves, and the policy's heat map."""

import csv
import functools
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from helpers import BEST, LAST, RUN, StopAt, cli, curves, fit, small
from test_spaces import OBSERVATIONS
from torch.utils.tensorboard import SummaryWriter
from toy_envs import OneStep, Recall

from rl_lightning import load_policy, plot, plot_policy
from rl_lightning.errors import OptionError
from rl_lightning.reports.series import moving_average

RETURN = "train/episode_return"


def write_run(folder, points, model="PPOModule", seed=0, **options):
    """`points` maps steps to returns. An episode takes ten steps."""
    with SummaryWriter(folder) as writer:
        for step, value in points.items():
            writer.add_scalar(RETURN, value, step)
            writer.add_scalar("train/episodes", step / 10, step)
    config = {"class_path": f"rl_lightning.{model}", "init_args": {"env": "Toy-v0", **options}}
    Path(folder, "config.yaml").write_text(yaml.dump({"seed_everything": seed, "model": config}))


def numbers(runs, **arguments):
    plot(runs, "numbers.csv", **arguments)
    with open("numbers.csv") as file:
        rows = list(csv.DictReader(file))
    text = ("tag", "label")
    return {
        name: [row[name] if name in text else float(row[name] or "nan") for row in rows]
        for name in rows[0]
    }


def test_the_moving_average_looks_only_back():
    assert moving_average(np.array([2.0, 4, 9, 2]), 3).tolist() == [2, 3, 5, 5]


def test_seeds_merge_into_a_median_with_quartiles_and_none_is_extended():
    write_run("a", {10: 0, 20: 10, 30: 20}, seed=0)
    write_run("b", {10: 4, 30: 8}, seed=1, log_freq=20)
    write_run("c", {10: 100, 20: 100}, seed=2)
    found = numbers(".", window=1)
    assert found["steps"] == [10, 20, 30]
    assert found["value"] == [4, 10, 14]
    assert found["runs"] == [3, 3, 2]
    assert (found["low"][1], found["high"][1]) == (8, 55)
    assert set(numbers(".", separate=True)["label"]) == {"PPO, a", "PPO, b", "PPO, c"}


def test_a_label_is_no_formula():
    write_run("a", {10: -1})
    found = numbers("a", labels=["=1+1"])
    assert (found["label"], found["value"]) == (["'=1+1"], [-1])


def test_a_seed_that_ran_twice_counts_once():
    for seed, stop in ((0, 200), (0, 300), (0, 100), (1, 300)):
        fit(small("ppo", seed=seed, eval_freq=0), callbacks=[StopAt(stop)])
    assert set(numbers(".", tags="loss")["runs"]) == {2}


@pytest.mark.lowest
def test_lines_are_named_by_what_differs():
    write_run("a", {10: 0}, gamma=0.9)
    write_run("b", {10: 0}, gamma=0.99)
    write_run("c", {10: 0}, "DQNModule", gamma=0.5)
    assert numbers(".")["label"] == ["PPO, gamma=0.9", "PPO, gamma=0.99", "DQN"]
    legend = plot(["c", "a", "./c"], labels=["_$x", "mine"]).legends[0]
    assert [text.get_text() for text in legend.texts] == ["_$x", "mine"]
    assert numbers("a", x="episodes")["episodes"] == [1]


def test_a_resumed_run_has_each_point_once_and_its_clock_stood_still(monkeypatch):
    fit(small("ppo"), callbacks=[StopAt(300)])
    real_time = time.time
    monkeypatch.setattr("time.time", lambda: real_time() + 1e6)
    fit(small("ppo"), LAST)
    found = numbers(RUN, tags="loss")
    assert list(zip(found["steps"], found["raw"], strict=True)) == [
        (step, pytest.approx(value)) for step, value in curves()["train/loss"]
    ]
    seconds = numbers(RUN, tags="loss", x="time")["time"]
    assert seconds == sorted(seconds)
    assert seconds[0] > 0 and seconds[-1] < 1e5


def test_a_run_in_the_middle_of_a_write_is_read_and_left_alone():
    write_run("a", {10: 1, 20: 2})
    (events,) = Path("a").glob("events.*")
    whole = events.read_bytes()
    events.write_bytes(whole + whole[-60:-30])
    assert numbers("a")["raw"] == [1, 2]
    assert len(events.read_bytes()) == len(whole) + 30


def test_the_command_writes_each_format_without_torch():
    write_run("lightning_logs/version_0", {10: 1, 20: 2})
    words = ["-X", "importtime", "-m", "rl_lightning", "plot", "-o", "new/a.png", "--output=b.svg"]
    result = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    assert " torch" not in result.stderr
    assert Path("new/a.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in Path("b.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a --output x.jpg", "must end in .png or .svg"),
        ("a --tags train/episode_retrun", "Did you mean 'train/episode_return'"),
        ("nowhere", "nowhere is not a folder"),
        ("empty", "no TensorBoard or CSV curves"),
        ("a --window 0", "window must be"),
        ("a --labels one two", "2 labels for 1 lines"),
        ("a --seed 0", "--seed needs --policy"),
        ("a --policy x.ckpt", "A run folder cannot go with --policy"),
        ("a --seperate", "Did you mean '--separate'"),
        ("a --output a/config.yaml/x.png", "Cannot write"),
    ],
)
def test_bad_flags_are_named(words, message):
    write_run("a", {10: 1})
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match=message):
        cli("plot", *words.split())
    assert not list(Path().glob("*.png"))


def painted(figure):
    """The centre and the value of each cell."""
    mesh = figure.axes[0].collections[0]
    corners = mesh.get_coordinates()
    return ((corners[1:, 1:] + corners[:-1, :-1]) / 2).reshape(-1, 2), mesh.get_array().ravel()


@pytest.mark.parametrize(
    ("algorithm", "show", "ask"),
    [
        ("ppo", None, lambda policy, state: policy.probabilities(state)[1]),
        ("ppo", "value", lambda policy, state: policy.value(state)),
        ("dqn", "value", lambda policy, state: policy.value(state)),
    ],
)
def test_the_map_holds_the_policys_answers_over_what_it_visits(algorithm, show, ask):
    states = [np.float32([100, 7, -1]), np.float32([120, 7, 1])]
    env = functools.partial(OneStep, spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(2))
    env = functools.partial(env, states, [0, 1])
    fit(small(algorithm, env, normalize_observations=True, normalize_rewards=True))
    points, values = painted(plot_policy(BEST, dims=[2, 0], show=show, env=env))
    assert points.min(0).tolist() == pytest.approx([-1.3, 97])
    assert points.max(0).tolist() == pytest.approx([1.3, 123])
    policy = load_policy(BEST)
    expected = [ask(policy, [y, 7, x]) for x, y in points[::997]]
    assert values[::997].tolist() == pytest.approx(expected, abs=1e-4)


def test_cartpoles_boundary_lies_where_the_action_changes():
    module = small("ppo", total_timesteps=1, net_arch=[], normalize_observations=False)
    module.policy.actor[0].weight.data = torch.tensor([[0.0, 0, 0, 0], [0, 0, 50, 10]])
    fit(module)
    axes = plot_policy(BEST, "map.svg").axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()[:12]) == ("Pole angle (rad)", "Pole angular")
    angle, velocity = axes.collections[1].get_paths()[0].vertices.T
    assert len(angle) > 100
    assert velocity == pytest.approx(-5 * angle, abs=2e-3)


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "flags"),
    [
        ("ppo", "Pendulum-v1", {}, []),
        ("dqn", "Blackjack-v1", {}, []),
        ("sac", "Pendulum-v1", {}, ["--show=value"]),
        ("reinforce", "Acrobot-v1", {}, ["--show=probability", "--action=0"]),
        ("ppo", Recall, dict(recurrent=True, frame_stack=2), ["--trust", "--dims", "cue", "clock"]),
    ],
)
def test_other_kinds_of_policy_get_a_map(algorithm, env, options, flags, monkeypatch):
    monkeypatch.setattr("rl_lightning.reports.policy_plot._ENOUGH_STATES", 200)
    fit(small(algorithm, env, total_timesteps=1, max_eval_episode_steps=5, **options))
    cli("plot", "--policy", BEST, *flags)
    assert Path("policy.png").stat().st_size > 10_000


def test_a_map_of_greedy_actions_shows_every_cell():
    fit(small("dqn", "Blackjack-v1", total_timesteps=1))
    axes = plot_policy(BEST).axes[0]
    assert axes.get_ylim() == (0.5, 10.5)
    assert axes.get_xlim()[0] == 3.5


def test_a_map_that_cannot_be_drawn_says_why():
    fit(small("dqn", total_timesteps=1))
    for arguments, message in [
        (dict(show="probability"), "no probabilities"),
        (dict(dims=[0, 4]), "no dimension '4'. They run from 0"),
        (dict(dims=[1, 1]), "two different"),
        (dict(action=2), "from 0 to 1"),
    ]:
        with pytest.raises(OptionError, match=message):
            plot_policy(BEST, **arguments)
    space, observations = OBSERVATIONS["small grid"]
    env = functools.partial(OneStep, space, spaces.Discrete(2), observations, [0, 1])
    module = fit(small("dqn", env, total_timesteps=1))
    with pytest.raises(OptionError, match="outside images"):
        plot_policy(module.run_folder / "checkpoints/best.ckpt", env=env)
