"""Wild, huge, tiny and oddly packed values are read for what they mean."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import (
    BEST,
    LAST,
    RUN,
    StopAt,
    assert_same,
    assert_same_run,
    fit,
    learner,
    mean_return,
    quiet_fit,
    small,
)
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Lamp

from rl_lightning import export, load_policy
from rl_lightning.errors import EnvError
from rl_lightning.experience.statistics import UsualRewards
from rl_lightning.policies.normalizers import ObservationNormalizer

pytestmark = pytest.mark.lowest


def gauge(low, step, dtype=np.float32, declared=None):
    class Gauge(Lamp):
        observation_space = spaces.Box(-(2**62), 2**62, (1,), declared or dtype)

        def observe(self):
            return np.array([low + step * self.lit], dtype)

    return Gauge


GAUGES = {
    "tiny": gauge(0, 1e-9),
    "huge": gauge(1e20, 1e20),
    "time stamp": gauge(1.8e9, 0.5, np.float64),
    "declared as 32 bits": gauge(1.8e9, 0.5, np.float64, np.float32),
    "nanoseconds": gauge(18 * 10**17, 1, np.int64),
}


@pytest.mark.parametrize("name", GAUGES)
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_observations_of_any_size_are_learned(algorithm, name):
    fit(learner(algorithm, GAUGES[name]))
    assert mean_return(load_policy(BEST), GAUGES[name]()) == 4


@pytest.mark.parametrize("wage", [1e-9, 1e20])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_rewards_of_any_size_are_learned(algorithm, wage):
    module = quiet_fit(learner(algorithm, type("Paid", (Lamp,), {"wage": wage})))
    assert mean_return(module.policy, Lamp()) == 4


@pytest.mark.parametrize("name", ["time stamp", "nanoseconds"])
def test_an_offset_survives_a_resume_and_an_export(name):
    env = GAUGES[name]
    fit(learner("dqn", env), default_root_dir="whole")
    fit(learner("dqn", env), callbacks=[StopAt(300)])
    fit(learner("dqn", env), LAST)
    assert_same_run(RUN, "whole" / RUN)
    export(BEST, "policy.pt2")
    rows = torch.tensor(np.array([type("Lit", (env,), {"lit": lit})().observe() for lit in (0, 1)]))
    assert torch.export.load("policy.pt2").module()(rows)[0].tolist() == [0, 1]


@pytest.mark.parametrize("at", [1, 60])
@pytest.mark.parametrize("place", [0, 1], ids=["observation", "reward"])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_one_wild_step_does_not_end_learning(algorithm, place, at):
    class Glitch(gymnasium.Wrapper):
        steps = 0

        def step(self, action):
            result, self.steps = list(super().step(action)), self.steps + 1
            if self.steps == at:
                result[place] = result[place] * 0 + 1e9
            return tuple(result)

    module = quiet_fit(
        learner(algorithm, Lamp, wrappers=[Glitch], eval_freq=0, total_timesteps=1500)
    )
    assert mean_return(module.policy, Lamp()) == 4
    assert module.policy.value([1]) == pytest.approx(1.6, abs=0.7)


def normalizer_after(samples):
    normalizer = ObservationNormalizer((1,))
    for rows in np.float32(samples).reshape(-1, 50, 1):
        normalizer.observe(normalizer.summarize(rows))
    normalizer.refresh()
    return normalizer.shift.item(), 1 / normalizer.scale.item()


@given(st.integers(0, 1999), st.floats(3, 30), st.sampled_from([-1, 1]))
def test_an_outlier_anywhere_barely_moves_the_statistics(place, power, sign):
    samples = np.random.default_rng(0).normal(5, 2, 2000)
    samples[place] = sign * 10**power
    assert normalizer_after(samples) == pytest.approx((5, 2), abs=0.4)


def test_the_statistics_follow_a_lasting_change():
    source = np.random.default_rng(0)
    small_ones, large_ones = source.normal(0, 1, 500), source.normal(0, 1e4, 5000)
    assert normalizer_after([*small_ones, *large_ones])[1] == pytest.approx(1e4, rel=0.2)
    assert normalizer_after([*large_ones[:100], *[*small_ones] * 8])[1] == pytest.approx(1, rel=0.2)


def test_a_large_reward_counts_once_it_keeps_coming():
    usual, prizes = UsualRewards(), []
    for _ in range(4):
        assert all(usual.bound(np.array([-1.0])) == [-1] for _ in range(50))
        prizes += usual.bound(np.array([1e4])).tolist()
    assert prizes == [10, 10, 1e4, 1e4]


def packing(pack, info):
    class Packed(Lamp):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], info

        def step(self, action):
            observation, *values, _ = super().step(action)
            return observation, *map(pack, values), info

    return Packed


@pytest.mark.parametrize(
    "pack", [lambda x: (x,), lambda x: [x], lambda x: np.array([[x]]), torch.tensor, float]
)
def test_rewards_and_flags_in_containers_change_nothing(pack):
    packed, plain = (quiet_fit(small("dqn", env)) for env in (packing(pack, None), Lamp))
    assert_same(packed.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.ones(1, requires_grad=True), "an observation"),
        (1, torch.ones(2), "a reward that is not one number"),
        (2, (False, False), "a value for terminated that is not one True or False"),
        (3, "False", "a value for truncated"),
        (3, None, "a value for truncated"),
        (2, 0.5, "a value for terminated"),
        (4, [1], "an info that is not a dictionary"),
    ],
)
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_what_has_no_one_meaning_is_refused(place, value, message):
    class Odd(Lamp):
        def step(self, action):
            result = list(super().step(action))
            result[place] = value
            return tuple(result)

    with pytest.raises(EnvError, match=f"At its step 1, training environment 0 gave {message}"):
        fit(small("ppo", Odd))


def test_a_vector_environments_flags_may_be_columns():
    class Columns(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            observations, *values, _ = super().step(actions)
            return observations, *(each[:, None].tolist() for each in values), None

    envs = Columns(SyncVectorEnv([Lamp] * 2)), SyncVectorEnv([Lamp] * 2)
    assert_same(*(quiet_fit(small("dqn", env, eval_freq=0)).state_dict() for env in envs))
