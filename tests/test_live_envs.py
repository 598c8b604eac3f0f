"""Changing environments during a run, saving their state, and what is read from them."""

import collections
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from helpers import (
    BEST,
    DISCRETE,
    LAST,
    RUN,
    StopAt,
    after_blocks,
    assert_same,
    assert_same_run,
    cli,
    curves,
    fit,
    quiet_fit,
    score_of,
    small,
    small_flags,
    values_of,
)
from lightning.pytorch.callbacks import LambdaCallback
from toy_envs import Salaried
from untidy_envs import Bonus, KeptSeniority, Metered, Seniority, Windy

from rl_lightning.envs.plain import pack, unpack
from rl_lightning.errors import EnvError, OptionError

KINDS = {
    "local": lambda make: (make, {}),
    "workers": lambda make: (make, {"n_workers": 2}),
    "vector": lambda make: (SyncVectorEnv([make] * 2), {}),
}


def at_start(function):
    return LambdaCallback(on_fit_start=lambda _, module: function(module))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.lowest
def test_a_callback_reaches_every_environment(kind):
    answers = []

    def change(module):
        module.envs.set_attr("wage", [1.0, 4.0])
        answers.append(module.envs.call("raise_wage", by=1))
        module.envs.set_attr("wage", 3.0)
        module.eval_envs.call("raise_wage", 6)
        answers.extend(envs.get_attr("wage") for envs in (module.envs, module.eval_envs))

    env, options = KINDS[kind](lambda: gymnasium.wrappers.TimeLimit(Salaried(), 9))
    module = fit(small("ppo", env, **options), callbacks=[at_start(change)])
    assert answers == [(2, 5), (3, 3), (7, 7)]
    assert (values_of("train/episode_return"), values_of("eval/episode_return")) == ({12}, {28})
    with pytest.raises(OptionError, match="only while a Trainer runs"):
        module.envs.get_attr("wage")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda envs: envs.call("raise_wag"), "Did you mean 'raise_wage'"),
        (lambda envs: envs.set_attr("wage", [1, 2, 3]), "3 values of wage for 2 environments"),
    ],
)
def test_mistaken_calls(call, message):
    with pytest.raises((EnvError, OptionError), match=message):
        fit(small("ppo", Salaried), callbacks=[at_start(lambda module: call(module.envs))])


def test_each_environment_gets_a_value_of_its_own():
    def check(module):
        module.envs.set_attr("notes", {"seen": []})
        first, second = module.envs.get_attr("notes")
        assert first == second
        assert first["seen"] is not second["seen"]

    assert fit(small("ppo", Salaried, total_timesteps=1), callbacks=[at_start(check)]).num_updates


def harden(module):
    module.envs.call("blow", 0.01)
    module.envs.set_attr("length", 0.5 + module.num_timesteps / 1000)
    module.eval_envs.call("blow", 0.02)


@pytest.mark.parametrize(
    ("algorithm", "n_workers"), [*((name, 0) for name in DISCRETE), ("ppo", 2)]
)
def test_a_curriculum_from_a_callback_resumes_exactly(algorithm, n_workers, capsys):
    def run(*stop, **arguments):
        module = small(algorithm, wrappers=[Windy], n_workers=n_workers)
        fit(module, callbacks=[after_blocks(harden), *stop], **arguments)

    run(default_root_dir="whole")
    run(StopAt(150))
    run(StopAt(420), ckpt_path=LAST)
    run(ckpt_path=LAST)
    assert_same_run(RUN, "whole" / RUN)
    assert not re.search("Not restored|could not replay", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("algorithm", "n_workers"), [*((name, 0) for name in DISCRETE), ("dqn", 1)]
)
def test_the_state_of_an_environment_and_its_wrapper_resumes_exactly(algorithm, n_workers, capsys):
    def build():
        more = dict(n_steps=9) if algorithm == "ppo" else {}
        return small(algorithm, KeptSeniority, wrappers=[Bonus], n_workers=n_workers, **more)

    fit(build(), default_root_dir="whole")
    fit(build(), callbacks=[StopAt(250)])
    fit(build(), LAST)
    assert_same_run(RUN, "whole" / RUN)
    assert not re.search("Not restored|could not replay", capsys.readouterr().out)


def test_every_evaluation_starts_from_the_same_state():
    class Raised(KeptSeniority, Salaried):
        pass

    fit(small("ppo", Raised, n_eval_episodes=3))
    assert [value for _, value in curves()["eval/episode_return"]] == [4 * 3] * 3


def test_a_resume_names_what_it_could_not_restore(capsys):
    def give(module):
        module.envs.set_attr("judge", object())

    fit(small("ppo", Seniority), callbacks=[StopAt(250), at_start(give)])
    fit(small("ppo", Seniority), LAST)
    assert "Not restored in the environments: Seniority.wage, judge." in capsys.readouterr().out


def test_state_that_is_not_plain_is_refused_at_once():
    class Keeps(KeptSeniority):
        def state_dict(self):
            return {"space": self.action_space}

    with pytest.raises(EnvError, match=r"Keeps\.state_dict\(\) holds a Discrete"):
        small("ppo", Keeps)


def test_plain_state_comes_back_with_its_types():
    generator = np.random.default_rng(1)
    state = {
        (1, "a"): [{2}, b"\xff", Path("x"), None, collections.deque([1.5], 3), ("list", [])],
        "array": np.arange(6, dtype=np.uint16).reshape(2, 3).T,
        "number": np.float32(0.1),
    }
    restored, twin = unpack(pack([state, generator]))
    assert repr(restored) == repr(state)
    assert_same(twin.random(3), generator.random(3))


def salaried(wage=1.0):
    return Salaried(wage)


@pytest.mark.parametrize(
    ("options", "score"),
    [
        (dict(eval_env_kwargs={"wage": 5}), 20),
        (dict(eval_env_kwargs={"other": 5}), 8),
        (dict(eval_env=salaried), 8),
        (dict(eval_env=salaried, eval_env_kwargs={"wage": 5}), 20),
        (dict(eval_env=Salaried(3)), 12),
    ],
)
def test_evaluation_gets_the_arguments_of_training_and_its_own(options, score):
    module = fit(small("ppo", Salaried, env_kwargs={"wage": 2, "unit": "h"}, **options))
    assert (values_of("train/episode_return"), values_of("eval/episode_return")) == ({8}, {score})
    assert score_of(module) == score


def test_a_flag_for_the_task_reaches_a_test_and_a_new_evaluation_starts_a_new_best(capsys):
    flags = small_flags("ppo", env="toy_envs:Salaried", eval_env_kwargs="{wage: 5}")
    cli("fit", *flags, "--trainer.max_epochs=1")
    for flag in ("env_kwargs.wage", "eval_env_kwargs.wage"):
        cli("test", "--ckpt_path", BEST, "--trust", f"--model.{flag}=7")
        assert "mean 28.00," in capsys.readouterr().out
    cli("fit", "--ckpt_path", LAST, "--trust", "--model.eval_env_kwargs.wage=2")
    assert "Best evaluation: 8" in capsys.readouterr().out
    assert sorted(path.stem for path in BEST.parent.iterdir()) == ["best", "best-at-224", "last"]


@pytest.mark.parametrize("kind", [*KINDS, "same step"])
def test_info_is_gathered_over_the_episode_and_printed_by_a_test(kind, capsys):
    kinds = KINDS | {
        "same step": lambda make: (SyncVectorEnv([make], autoreset_mode="SameStep"), {})
    }
    env, options = kinds[kind](Metered)
    keys = {"last": "last", "sum": "sum", "mean": "mean", "max": "max", "rare": "mean"}
    module = fit(small("dqn", env, info_keys=keys, total_timesteps=200, **options))
    score_of(module)
    printed = capsys.readouterr().out
    for key, value in zip(keys, [-7, -12, -4, -1, 6], strict=True):
        assert values_of(f"train/{key}") == values_of(f"eval/{key}") == {value}
        assert f"{key} ({keys[key]} of each episode): mean {value} over 2 episode(s)" in printed


def test_a_change_to_a_borrowed_instance_is_made_once():
    env, winds = gymnasium.make("LunarLander-v3", max_episode_steps=30), []

    def blow(module):
        module.envs.call("blow", 1)
        winds.extend(module.eval_envs.get_attr("wind"))
        with pytest.raises(OptionError, match="borrows the training environment"):
            module.eval_envs.set_attr("wind", 0)

    module = small("ppo", env, wrappers=[Windy], n_envs=1, total_timesteps=96, eval_freq=32)
    quiet_fit(module, callbacks=[after_blocks(blow)])
    assert winds == [1, 2, 3, 4, 5, 6]
