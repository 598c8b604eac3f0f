"""Every kind of space is learned, saved, loaded and acted in."""

import functools
import tempfile

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import BEST, DISCRETE, assert_same, fit, mean_return, quiet_fit, small
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from toy_envs import Masked, OneStep, Recall

from rl_lightning import load_policy
from rl_lightning.envs.spaces import space_from_data, space_to_data

QUICK = {
    "dqn": dict(total_timesteps=500, train_freq=1, learning_rate=3e-3, buffer_size=500),
    "ppo": dict(total_timesteps=700, n_envs=4, n_epochs=3, batch_size=32, learning_rate=3e-3),
    "reinforce": dict(total_timesteps=900, n_envs=16, episodes_per_update=16, learning_rate=5e-3),
}


def picture(shape, dtype=np.uint8, bright=255):
    """Two images that differ in where a patch is."""
    first, second = np.zeros((2, *shape), dtype)
    first[: shape[0] // 2], second[shape[0] // 2 :] = bright, bright
    return spaces.Box(0, 255, shape, dtype), [first, second]


OBSERVATIONS = {
    "vector": (spaces.Box(-2, 2, (2,), np.float64), [np.array([1.0, 0]), np.array([-1.0, 0])]),
    "scalar": (spaces.Box(-1, 1, ()), [np.float32(-1), np.float32(1)]),
    "matrix": (
        spaces.Box(-9, 9, (2, 2), np.int16),
        [np.int16([[1, 0], [0, 1]]), np.int16([[0, 1], [1, 0]])],
    ),
    "bytes": (spaces.Box(0, 255, (2,), np.uint8), [np.uint8([3, 0]), np.uint8([0, 3])]),
    "channels last": picture((36, 40, 3)),
    "channels first": picture((2, 36, 36)),
    "small grid": picture((7, 7, 3), bright=2),
    "float grid": picture((2, 4, 4), np.float32, bright=1),
    "discrete": (spaces.Discrete(2, start=10), [10, 11]),
    "many": (spaces.Discrete(5000, start=-7), [-7, 4992]),
    "multi-discrete": (
        spaces.MultiDiscrete([2, 3], start=[10, -1]),
        [np.array([10, 1]), np.array([10, -1])],
    ),
    "multi-binary": (
        spaces.MultiBinary([2, 2]),
        [np.int8([[0, 1], [0, 0]]), np.int8([[0, 0], [1, 0]])],
    ),
    "nested": (
        spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Tuple([spaces.Dict(c=spaces.Discrete(2))])),
        [{"a": np.float32([0.5]), "b": ({"c": cue},)} for cue in (0, 1)],
    ),
}
ACTIONS = {
    "box": (spaces.Box(1000, 1004, (2, 1)), [[[1001], [1003]], [[1003], [1001]]]),
    "unbounded box": (spaces.Box(-np.inf, np.inf, (1,)), [[-1], [1]]),
    "multi-discrete": (spaces.MultiDiscrete([2, 3], start=[10, -1]), [[11, -1], [10, 1]]),
    "multi-binary": (spaces.MultiBinary(3), [[1, 0, 1], [0, 1, 1]]),
}


def learned(algorithm, env, **options):
    module = small(
        algorithm, env, **{"eval_freq": 0, "net_arch": [32], **QUICK[algorithm], **options}
    )
    return quiet_fit(module).policy


@pytest.mark.parametrize("name", OBSERVATIONS)
@pytest.mark.parametrize("algorithm", DISCRETE)
def test_each_observation_space_is_learned(algorithm, name):
    space, observations = OBSERVATIONS[name]
    env = functools.partial(OneStep, space, spaces.Discrete(2, start=10), observations, [11, 10])
    policy = learned(
        algorithm,
        env,
        **({"learning_rate": 3e-4, "total_timesteps": 300} if "channels" in name else {}),
    )
    assert [policy.act(observation) for observation in observations] == [11, 10]


@pytest.mark.parametrize("name", ACTIONS)
@pytest.mark.parametrize("algorithm", ["ppo", "reinforce"])
def test_each_action_space_is_learned(algorithm, name):
    space, answers = ACTIONS[name]
    env = functools.partial(OneStep, spaces.Discrete(2), space, [0, 1], answers)
    assert mean_return(learned(algorithm, env, total_timesteps=3000), env()) > 0.87  # Blind: 0.75.


@pytest.mark.parametrize("algorithm", DISCRETE)
def test_masked_actions_are_never_sent_and_the_best_allowed_is_learned(algorithm):
    # The observation hides the mask, so under greedy play all actions but one would be worth 1.
    own = dict(exploration_final_eps=1.0) if algorithm == "dqn" else {}
    policy = learned(algorithm, Masked, gamma=0.1, total_timesteps=2500, eval_freq=1000, **own)
    assert mean_return(policy, Masked()) == 5
    sampled = {policy.act([0], deterministic=False, action_mask=[1, 0, 1, 0]) for _ in range(200)}
    assert sampled <= {1, 3}


@pytest.mark.parametrize("mask", [[0, 1, 1, 0, 0], (np.int8([0, 1]), np.int8([1, 0, 0]))])
def test_multi_discrete_masks(mask):
    class Narrow(OneStep):
        def action_masks(self):
            return mask

    env = functools.partial(
        Narrow, spaces.Discrete(2), spaces.MultiDiscrete([2, 3]), [0, 1], [[1, 0]] * 2
    )
    module = quiet_fit(small("ppo", env, total_timesteps=100))
    assert set(module.progress.recent_scores) == {1}
    assert module.policy.probabilities(0, action_mask=mask).tolist() == [0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("options", "remembers"),
    [({"recurrent": True, "sequence_length": 8}, True), ({"frame_stack": 4}, True), ({}, False)],
)
def test_memory_recalls_what_a_plain_policy_cannot(options, remembers):
    module = small(
        "ppo",
        Recall,
        n_envs=8,
        n_steps=18,
        batch_size=48,
        learning_rate=5e-3,
        total_timesteps=5000,
        eval_freq=5000,
        n_eval_episodes=40,
        n_eval_envs=3,
        **options,
    )
    fit(module)
    scores = (module.progress.last_evaluation, mean_return(load_policy(BEST), Recall(), 40))
    assert all(score == 1 if remembers else score < 0.75 for score in scores)


shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
counts = st.lists(st.integers(1, 4), min_size=1, max_size=3)
discrete = st.builds(
    lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 4), st.integers(-3, 3)
)
array_spaces = st.one_of(
    st.builds(
        lambda shape, dtype, high: spaces.Box(0, high, shape, dtype),
        shapes,
        st.sampled_from([np.float32, np.float64, np.uint8, np.int32]),
        st.integers(1, 255),
    ),
    discrete,
    st.builds(
        lambda nvec, start: spaces.MultiDiscrete(nvec, start=[start] * len(nvec)),
        counts,
        st.integers(-3, 3),
    ),
    st.builds(spaces.MultiBinary, counts),
)
nested_spaces = st.recursive(
    array_spaces,
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=2).map(spaces.Tuple),
        st.dictionaries(st.sampled_from(["a", "b", "a.b", "0"]), parts, min_size=1, max_size=3).map(
            spaces.Dict
        ),
    ),
    max_leaves=4,
)


class Noise(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.3, False, {}


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(DISCRETE), nested_spaces, st.data(), st.integers(1, 2), st.booleans())
def test_any_space_trains_saves_loads_and_acts(monkeypatch, algorithm, space, data, frames, flag):
    monkeypatch.chdir(tempfile.mkdtemp(dir="."))
    env = functools.partial(
        Noise, space, data.draw(discrete if algorithm == "dqn" else array_spaces)
    )
    options = dict(total_timesteps=50, frame_stack=frames, normalize_observations=flag)
    if algorithm == "ppo":
        options["recurrent"] = data.draw(st.booleans())
    module = fit(small(algorithm, env, **options), logger=False)
    loaded = load_policy(BEST)
    assert space_to_data(space_from_data(space_to_data(space))) == space_to_data(space)
    for _ in range(3):
        observation = space.sample()
        action = loaded.act(observation)
        assert env().action_space.contains(action)
        assert_same(action, module.policy.act(observation))
