"""A run plays exactly the task that it was given, however few instances that allows."""

import contextlib
import ctypes
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import (
    BEST,
    DISCRETE,
    LAST,
    RUN,
    StopAt,
    after_blocks,
    assert_same,
    assert_same_run,
    fit,
    learner,
    mean_return,
    quiet_fit,
    score_of,
    small,
    values_of,
)
from toy_envs import Lamp, Salaried
from untidy_envs import Client, Closable, SharedWorld

from rl_lightning import PPOModule, REINFORCEModule, load_policy, train_seeds
from rl_lightning.errors import EnvError, OptionError


class Rebuilt(Closable, EzPickle):
    def __init__(self):
        super().__init__()
        EzPickle.__init__(self)


class Forgetful(Closable):
    def __deepcopy__(self, _):
        return Forgetful()


class Finalised(Closable):
    def __del__(self):
        self.close()


def watching_the_original():
    env = Closable()
    return gymnasium.wrappers.TransformReward(env, lambda _: env.wage)


UNCOPYABLE = {
    "EzPickle": Rebuilt,
    "pointer": lambda: Closable(handle=ctypes.pointer(ctypes.c_int(1))),
    "lock": lambda: gymnasium.wrappers.TimeLimit(Closable(lock=threading.Lock()), 9),
    "lossy copy": Forgetful,
    "finaliser": Finalised,
    "lambda": watching_the_original,
}


@pytest.mark.parametrize("kind", UNCOPYABLE)
@pytest.mark.lowest
def test_an_instance_that_cannot_be_copied_is_used_itself_and_left_open(kind, capsys):
    env = UNCOPYABLE[kind]()
    env.unwrapped.wage = 3.0
    module = fit(PPOModule(env, total_timesteps=600, eval_freq=300, n_epochs=1))
    assert values_of("train/episode_return") == values_of("eval/episode_return") == {12}
    assert (module.n_envs, score_of(module), env.unwrapped.closed) == (1, 12, False)
    assert BEST.exists()
    assert "take turns on one instance, because" in capsys.readouterr().out


def test_a_mujoco_task_keeps_its_gravity():
    env = gymnasium.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = -2.5
    seen = []

    def look(module):
        for envs in (module.envs, module.eval_envs):
            seen.extend(model.opt.gravity[2] for model in envs.get_attr("model"))

    quiet_fit(PPOModule(env, total_timesteps=1, n_epochs=1), callbacks=[after_blocks(look)])
    assert seen == [-2.5, -2.5]


def test_one_instance_gives_each_update_as_much_experience():
    many, one = (PPOModule(env).options for env in (Salaried(), Rebuilt()))
    assert (one.n_envs, one.n_steps) == (1, many.n_envs * many.n_steps)
    many, one = (REINFORCEModule(env).options for env in (Salaried(), Rebuilt()))
    assert (one.n_envs, one.episodes_per_update) == (1, many.n_envs)


@pytest.mark.parametrize("algorithm", DISCRETE)
def test_lending_the_instance_to_evaluation_changes_nothing_and_resumes_exactly(algorithm):
    def build(env, **options):
        more = dict(n_steps=15) if algorithm == "ppo" else {}
        return small(algorithm, env, n_envs=1, total_timesteps=300, **more | options)

    unbroken = fit(build(gymnasium.make("LunarLander-v3"), eval_freq=100), default_root_dir="whole")
    unevaluated = quiet_fit(build("LunarLander-v3", eval_freq=0))
    assert_same(unbroken.state_dict(), unevaluated.state_dict())
    fit(build(gymnasium.make("LunarLander-v3"), eval_freq=100), callbacks=[StopAt(150)])
    fit(build(gymnasium.make("LunarLander-v3"), eval_freq=100), LAST)
    assert_same_run(RUN, "whole" / RUN)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(n_envs=2), "n_envs cannot be 2, because a copy of Rebuilt is built anew"),
        (dict(n_envs=1, n_workers=1), "n_workers must be 0"),
        (dict(n_envs=1, video_freq=10), "video_freq|gives no pictures"),
    ],
)
def test_what_needs_a_second_instance_is_refused(options, message):
    with pytest.raises((EnvError, OptionError), match=message):
        fit(small("ppo", Rebuilt(), **options))
    assert not RUN.exists()


def test_seeds_keep_to_the_instance():
    env = Rebuilt()
    env.wage = 2.0
    config = {"model": dict(env=env, n_steps=8, total_timesteps=8)}
    assert train_seeds(config, 2, episodes=1).score.iqm == 8
    with pytest.raises(OptionError, match="jobs must be 1"):
        train_seeds(config, 2, jobs=2)


@pytest.mark.parametrize("n_workers", [0, 1])
def test_copies_are_all_of_one_moment(n_workers):
    env = Closable()
    module = small("ppo", env, n_workers=n_workers)
    env.wage = 2.0
    fit(module, callbacks=[after_blocks(lambda _: setattr(env, "wage", 5.0))])
    assert values_of("train/episode_return") == values_of("eval/episode_return") == {8}
    assert not env.closed


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("make", [Closable, Rebuilt])
@pytest.mark.lowest
def test_a_vector_environment_is_scored_with_its_changes(kind, make):
    with contextlib.closing(kind([make] * 2)) as env:
        env.set_attr("wage", 3.0)
        fit(small("dqn", env))
        assert values_of("train/episode_return") == values_of("eval/episode_return") == {12}
        assert env.get_attr("closed") == (False, False)


@pytest.mark.parametrize(("options", "score"), [({}, 4), ({"eval_env_kwargs": {"wage": 2}}, 8)])
def test_a_simulator_with_one_connection_is_learned_and_left_free(options, score):
    module = fit(learner("ppo", Client, n_envs=1, eval_freq=300, **options))
    assert module.progress.last_evaluation == score_of(module) == score
    assert mean_return(load_policy(BEST), Lamp()) == 4
    assert not Path("connected").exists()


@pytest.mark.parametrize("n_workers", [0, 2])
def test_a_second_connection_is_refused_by_name_and_all_are_closed(n_workers):
    assert PPOModule(Client, n_workers=n_workers).n_envs == 1
    with pytest.raises(EnvError, match=r"n_envs cannot be 2.*no second instance.*FileExistsError"):
        fit(small("ppo", Client, n_workers=n_workers))
    assert not Path("connected").exists()


def test_arguments_that_cannot_reach_a_worker_are_named():
    with pytest.raises((EnvError, OptionError), match="n_workers"):
        fit(small("ppo", Salaried, env_kwargs={"lock": threading.Lock()}, n_workers=1))
    assert not RUN.exists()


@pytest.mark.parametrize("fails_at", [None, 100])
def test_all_that_was_opened_is_closed(fails_at):
    opened = []

    class Tracked(Closable):
        steps = 0

        def __init__(self):
            super().__init__()
            opened.append(self)

        def step(self, action):
            self.steps += 1
            if self.steps == fails_at:
                raise KeyError
            return super().step(action)

    with pytest.raises(KeyError) if fails_at else contextlib.nullcontext():
        quiet_fit(small("ppo", Tracked, eval_freq=100))
    assert len(opened) > 4
    assert all(env.closed for env in opened)


@pytest.mark.parametrize("env", [SharedWorld, SharedWorld()], ids=["class", "instance"])
def test_instances_that_share_a_world_take_turns(env):
    assert PPOModule(env).n_envs == 1
    assert quiet_fit(learner("ppo", env, n_envs=1, eval_freq=300)).progress.last_evaluation == 4
    with pytest.raises(EnvError, match=r"share one world.*n_workers"):
        fit(small("ppo", env))


def test_workers_give_each_a_world_of_its_own():
    shared, own = (quiet_fit(small("ppo", env, n_workers=2)) for env in (SharedWorld, Lamp))
    assert_same(shared.state_dict(), own.state_dict())
    assert shared.progress == own.progress


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (lambda *_: None, lambda _: np.random.rand()),
        (lambda _, seed: torch.manual_seed(seed), lambda _: torch.rand(()).item()),
        (lambda env, seed: env.action_space.seed(seed), lambda env: env.action_space.sample()),
    ],
)
def test_a_shared_generator_is_no_shared_world(seed, draw):
    class Drafty(Lamp):
        def reset(self, **arguments):
            seed(self, arguments["seed"])
            return super().reset(**arguments)

        def observe(self):
            return np.float32([draw(self)])

    assert PPOModule(Drafty).n_envs == PPOModule(Lamp).n_envs > 1


class Playlist(Salaried):
    """Whatever the seed, its episodes pay 0, 1, 2, ... a step."""

    def __init__(self):
        super().__init__(wage=-1.0)

    def reset(self, *, seed=None, options=None):
        self.wage += 1
        return super().reset(seed=0)


def test_a_series_of_episodes_is_scored_whole_and_shared_out_in_training():
    module = small("ppo", Playlist, n_envs=4, total_timesteps=1, n_eval_episodes=10)
    scores, learn = [], module.learn

    def noting(block):
        scores.extend(episode.score / 4 for episode in module.stream.episodes)
        learn(block)

    module.learn = noting
    assert score_of(quiet_fit(module)) == 4 * 4.5
    assert sorted(scores) == list(range(16))


class Rewinding(Salaried):
    """A seed takes it back to its first record."""

    def reset(self, *, seed=None, options=None):
        self.wage = 0.0 if seed is not None else self.wage + 1
        return super().reset(seed=seed)

    def state_dict(self):
        return {"wage": self.wage}

    def load_state_dict(self, state):
        self.wage = state["wage"]


@pytest.mark.lowest
def test_a_series_that_a_seed_rewinds_goes_on_and_resumes_exactly():
    def build():
        return small("ppo", Rewinding, n_steps=9, n_eval_episodes=10, total_timesteps=400)

    assert score_of(fit(build(), default_root_dir="whole")) == 4 * 4.5
    assert max(values_of("train/episode_return", "whole" / RUN)) > 4 * 40
    fit(build(), callbacks=[StopAt(150)])
    fit(build(), LAST)
    assert_same_run(RUN, "whole" / RUN)


def test_a_split_that_is_loaded_into_a_global_never_reaches_training():
    loaded = {}

    class Split(Salaried):
        wage = property(lambda _: loaded["wage"], lambda _, wage: loaded.update(wage=wage))

    fit(small("ppo", Split, eval_env_kwargs={"wage": 5}))
    assert (values_of("train/episode_return"), values_of("eval/episode_return")) == ({4}, {20})


@pytest.mark.lowest
def test_a_copy_keeps_the_views_of_an_array():
    class Viewed(Lamp):
        def __init__(self):
            self.table = np.zeros((3, 2), np.float32, order="F")
            self.cell = self.table[1, 1:]

        def observe(self):
            self.cell[:] = self.lit
            return self.table[1, 1:].copy()

    copied, built = (quiet_fit(small("ppo", env)) for env in (Viewed(), Viewed))
    assert_same(copied.state_dict(), built.state_dict())
    with pytest.raises((EnvError, OptionError), match="no longer share their memory"):
        quiet_fit(small("ppo", Viewed(), n_workers=1))
