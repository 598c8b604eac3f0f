"""`act_batch` is `act` for many episodes at once."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from helpers import SWITCHES, assert_same, small
from test_export import MIXED, toy
from toy_envs import Recall

from rl_lightning.errors import EnvError

ROWS = 6
BOTH = spaces.Dict(gear=spaces.Discrete(3, start=-1), push=spaces.Box(2, 4, (2,)))
CASES = {
    "plain": ("ppo", "Pendulum-v1", {}),
    "masks": ("dqn", Recall, SWITCHES),
    "memory and frames": ("ppo", Recall, dict(recurrent=True, memory_size=8, frame_stack=2)),
    "frames": ("dqn", "CartPole-v1", dict(frame_stack=3)),
    "nested": ("reinforce", toy(MIXED, BOTH), {}),
}


def restless(case):
    algorithm, env, options = CASES[case]
    policy = small(algorithm, env, **options).policy
    for weight in policy.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=2 / weight[0].numel() ** 0.5)
    return policy


@pytest.mark.parametrize("case", CASES)
def test_each_row_plays_as_a_policy_of_its_own_would(case):
    policy = restless(case)
    space, action_space = policy.spec.observation_space, policy.spec.action_space
    space.seed(0)
    singles, before = (
        [copy.deepcopy(policy) for _ in range(ROWS)],
        copy.deepcopy(policy.state_dict()),
    )
    memory, seen = None, set()
    for step in range(8):
        observations = [space.sample() for _ in range(ROWS)]
        masks = np.arange(3) != np.random.randint(3, size=(ROWS, 1)) if policy.spec.masked else None
        singles[step % ROWS].reset()
        if memory is not None:
            memory[step % ROWS] = 0
        rows = concatenate(space, observations, create_empty_array(space, ROWS))
        given = rows if step % 2 else observations
        actions, memory = policy.act_batch(given, memory, masks)
        assert actions in batch_space(action_space, ROWS)
        for row, action in enumerate(iterate(batch_space(action_space, ROWS), actions)):
            own = singles[row].act(observations[row], True, None if masks is None else masks[row])
            flat = spaces.flatten(action_space, action)
            assert flat == pytest.approx(spaces.flatten(action_space, own), abs=1e-4)
            seen.add(flat.tobytes())
    assert (memory is not None) == ("frames" in case)
    assert len(seen) > 1
    assert_same(policy.state_dict(), before)


def test_a_batch_leaves_the_episode_of_act_alone():
    policy, observation = restless("frames"), np.ones(4)
    policy.act(-observation)
    before = policy.q_values(observation)
    policy.act_batch(torch.rand(5, 4))
    assert_same(policy.q_values(observation), before)


def test_rows_are_sampled_independently_from_the_policy():
    policy = small("ppo", Recall).policy
    observation, mask = {"cue": 1, "clock": [0]}, [1, 0, 1]
    actions, _ = policy.act_batch([observation] * 4000, None, [mask] * 4000, deterministic=False)
    expected = policy.probabilities(observation, mask)
    assert np.bincount(actions) / 4000 == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.zeros(4)], r"shape \(4,\), but act_batch takes a row"),
        ([np.full((2, 4), np.nan)], "not finite"),
        ([np.zeros((2, 4)), np.zeros((3, 9))], r"memory has the shape \(3, 9\), not \(2, 9\)"),
        ([np.zeros((2, 4)), None, np.ones((3, 2))], "2 entries for each of 2 rows"),
        ([np.zeros((2, 4)), None, [[1, 1], [0, 0]]], "forbids every action"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(EnvError, match=message):
        restless("frames").act_batch(*arguments)
