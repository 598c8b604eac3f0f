"""What the collector and the replay hold."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import (
    ALGORITHMS,
    LAST,
    RUN,
    StopAt,
    assert_same,
    assert_same_run,
    curves,
    fit,
    quiet_fit,
    small,
)
from toy_envs import Counter, Masked, MaskedByMethod

from rl_lightning.envs.factory import native_vector_factory
from rl_lightning.errors import EnvError


def everything_in(replay):
    return replay.read(np.arange(len(replay)), gamma=1)


def vector(kind, mode, make):
    return kind([make] * 3, autoreset_mode=mode, copy=False)


VECTOR_MODES = {
    "ours": lambda make: (make, {"n_envs": 3}),
    "workers": lambda make: (make, {"n_envs": 3, "n_workers": 2}),
    "instance": lambda make: (make(), {"n_envs": 3}),
    **{
        mode.value: lambda make, mode=mode: (vector(SyncVectorEnv, mode, make), {})
        for mode in AutoresetMode
    },
    "async": lambda make: (vector(AsyncVectorEnv, AutoresetMode.NEXT_STEP, make), {}),
    "vector function": lambda make: (lambda: vector(SyncVectorEnv, "SameStep", make), {}),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("mode", VECTOR_MODES)
@pytest.mark.parametrize(("ending", "reuse_array"), [("terminated", False), ("truncated", True)])
def test_every_transition_counts_up_by_one(mode, ending, reuse_array):
    env, options = VECTOR_MODES[mode](functools.partial(Counter, 3, ending, reuse_array))
    module = fit(small("dqn", env, buffer_size=50, train_freq=2, total_timesteps=200, **options))
    held = everything_in(module.replay)
    before, after = (
        each["observation"][:, 0] for each in (held.observations, held.next_observations)
    )
    assert len(before) == 50
    assert before.unique().tolist() == [0, 1, 2]
    assert (after == before + 1).all()
    assert ((held.discounts == 0) == ((after == 3) & (ending == "terminated"))).all()
    for tag in ("train/episode_length", "train/episode_return", "eval/episode_length"):
        assert {value for _, value in curves()[tag]} == {3}
    if isinstance(env, AsyncVectorEnv):
        env.close()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_vector_environment_that_would_lose_last_observations_is_refused():
    env = vector(AsyncVectorEnv, "SameStep", functools.partial(Counter, reuse_array=True))
    with contextlib.closing(env), pytest.raises(EnvError, match="reuses its observation array"):
        small("dqn", env)


@pytest.mark.parametrize("mode", ["ours", *(mode.value for mode in AutoresetMode)])
@pytest.mark.parametrize("algorithm", ["ppo", "reinforce"])
def test_rollouts_hold_real_steps_in_order(algorithm, mode):
    lengths = iter([2, 3, 5] * 9)
    env, options = VECTOR_MODES[mode](lambda: Counter(next(lengths)))
    module, blocks = small(algorithm, env, total_timesteps=150, eval_freq=0, **options), []
    learn = module.learn
    module.learn = lambda block: (blocks.append(block), learn(block))
    quiet_fit(module)
    assert sum(len(block.actions) for block in blocks) == module.num_timesteps
    for block in blocks:
        before, last = block.observations["observation"], block.last_observations["observation"]
        assert (last == before[block.ends] + 1).all()
        assert (before[1:] == before[:-1] + 1)[~block.ends[:-1]].all()
        if algorithm == "reinforce":
            assert sorted(last[:, 0].tolist()) == [2, 3, 5]
            assert len(before) == 10


def test_a_native_vector_environment_trains_and_is_left_open():
    env = gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    module = quiet_fit(small("dqn", env, buffer_size=1000))
    held = everything_in(module.replay)
    assert (held.rewards == 1).all()  # The step that only resets pays 0.
    assert module.progress.last_evaluation > 0
    assert not env.closed


def test_whole_episodes_of_many_cartpoles_are_vectorised_and_resume_exactly(monkeypatch):
    def build():
        return small("reinforce", n_envs=16, episodes_per_update=16, total_timesteps=1500)

    monkeypatch.delattr("rl_lightning.envs.batch.LocalEnvs.step")
    monkeypatch.setattr("rl_lightning.envs.source._NATIVE_FROM", 2)
    fit(build(), default_root_dir="unbroken")
    fit(build(), callbacks=[StopAt(500)])
    fit(build(), LAST)
    assert_same_run(RUN, "unbroken" / RUN)
    assert curves()["train/episode_return"] == curves()["train/episode_length"]


def test_gymnasiums_two_cartpoles_move_alike():
    single, native = gymnasium.make("CartPole-v1"), native_vector_factory("CartPole-v1", {})(1)
    single.reset(seed=0), native.reset(seed=0)
    for _ in range(500):
        action = int(single.unwrapped.state @ [0.1, 0.3, 3, 1] > 0)
        own, other = single.step(action)[:4], native.step(np.array([action]))[:4]
        assert np.hstack(own) == pytest.approx(np.hstack([each[0] for each in other]), abs=1e-5)
    assert own[3]


def test_replayed_stacks_are_those_that_the_policy_saw():
    module = quiet_fit(small("dqn", lambda: Counter(4), frame_stack=3))
    held = everything_in(module.replay)
    stacks = (
        each["observation"][..., 0].tolist() for each in (held.observations, held.next_observations)
    )
    assert {(*before, *after) for before, after in zip(*stacks, strict=True)} == {
        (0, 0, 0, 0, 0, 1),
        (0, 0, 1, 0, 1, 2),
        (0, 1, 2, 1, 2, 3),
        (1, 2, 3, 2, 3, 4),
    }


@pytest.mark.parametrize("make", [Masked, MaskedByMethod])
@pytest.mark.parametrize("mode", ["ours", "workers", *(mode.value for mode in AutoresetMode)])
@pytest.mark.lowest
def test_masks_are_found_in_any_mode(make, mode):
    env, options = VECTOR_MODES[mode](make)  # It asserts that it gets no forbidden action.
    held = everything_in(quiet_fit(small("dqn", env, total_timesteps=100, **options)).replay)
    masks = held.observations["action_mask"]
    assert (masks.sum(1) == 2).all()
    assert masks.gather(1, held.actions[:, None]).all()


def test_only_a_runs_evaluations_repeat_a_seed():
    envs = []

    class Varied(Counter):
        def observe(self):
            return self.np_random.random(1, np.float32)

    def make():
        envs.append(Varied())
        return envs[-1]

    for seed in (0, 1):
        module = small("ppo", make, seed=seed, n_envs=4, n_eval_episodes=4)
        _ = module.env_source.habits
        del envs[8 * seed :]  # They were only inspected.
        quiet_fit(module)
    assert len(envs) == 16
    training, evaluating = envs[:4] + envs[8:12], envs[4:8] + envs[12:]
    assert all(env.seeds == env.seeds[:1] * 3 for env in evaluating)
    seeds = [seed for env in training for seed in env.seeds] + [env.seeds[0] for env in evaluating]
    assert len(set(seeds)) == len(seeds) > 400


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_one_seed_gives_one_result(algorithm):
    first, again, other = (
        quiet_fit(small(algorithm, seed=seed)).state_dict() for seed in (1, 1, 2)
    )
    assert_same(first, again)
    with pytest.raises(AssertionError):
        assert_same(first, other)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_workers_change_no_result(algorithm):
    options = dict(n_envs=3, total_timesteps=300, n_eval_episodes=3)
    alone, shared = (quiet_fit(small(algorithm, n_workers=count, **options)) for count in (0, 2))
    assert_same(alone.state_dict(), shared.state_dict())
    assert alone.progress == shared.progress
