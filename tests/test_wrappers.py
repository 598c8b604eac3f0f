"""All that a policy needs is inside it: the statistics of normalising wrappers, and masks."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import BEST, DISCRETE, assert_same, cli, fit, learner, mean_return, quiet_fit, small
from toy_envs import Lamp, Masked, MaskedByMethod, Salaried

from rl_lightning import load_policy
from rl_lightning.errors import EnvError

pytestmark = [pytest.mark.lowest, pytest.mark.filterwarnings("ignore:.*precision lowered")]


class Bright(Lamp):
    observation_space = spaces.Box(0, 1000, (1,))
    wage = 50.0

    def observe(self):
        return np.float32([500 + 0.1 * self.lit])


def normalized():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Bright()))


def clipped():
    env = normalized()
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -5, 5), env.observation_space)
    env = wrappers.DtypeObservation(env, np.float16)
    return wrappers.RecordEpisodeStatistics(wrappers.ClipReward(env, -5, 5))


def normalized_vector():
    env = wrappers.vector.NormalizeObservation(SyncVectorEnv([Bright] * 2))
    return wrappers.vector.NormalizeReward(env)


PLACES = {
    "option": lambda: (Bright, [wrappers.NormalizeObservation, wrappers.NormalizeReward]),
    "function": lambda: (normalized, []),
    "instance": lambda: (normalized(), []),
    "under clips": lambda: (clipped, []),
    "members": lambda: (SyncVectorEnv([normalized] * 2), []),
    "vector": lambda: (normalized_vector(), []),
    "vector function": lambda: (normalized_vector, []),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_saved_policy_works_on_the_raw_environment(place):
    env, chain = PLACES[place]()
    off = dict(normalize_observations=False, normalize_rewards=False)
    module = fit(learner("ppo", env, wrappers=chain, **off))
    assert module.progress.last_evaluation == mean_return(load_policy(BEST), Bright()) == 200


def test_a_wrapper_of_the_users_own_instance_is_left_as_it_was():
    env = clipped()
    before = repr(env)
    quiet_fit(small("ppo", env, total_timesteps=1))
    assert repr(env) == before


def test_a_config_with_them_is_tested_without_trust(capsys):
    chain = "[gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward]"
    cli("fit", f"--model.wrappers={chain}", "--model.total_timesteps=1")
    cli("test", "--ckpt_path", BEST, "--model.max_eval_episode_steps=3")
    assert "mean 3.00," in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*fork")
def test_what_cannot_be_moved_into_the_policy_is_refused():
    with pytest.raises(EnvError, match="TransformReward transforms what NormalizeReward gives"):
        small("ppo", lambda: wrappers.TransformReward(normalized(), np.exp2))
    with (
        contextlib.closing(AsyncVectorEnv([normalized])) as env,
        pytest.raises(EnvError, match=r"AsyncVectorEnv.*normalize_observations"),
    ):
        small("ppo", env)


@pytest.mark.parametrize("place", [0, 1], ids=["observation", "reward"])
def test_any_wrapper_is_judged_by_what_it_does_to_the_values(place):
    class Own(gymnasium.Wrapper):
        def __init__(self, limit):
            super().__init__(normalized())
            self.limit = limit

        def step(self, action):
            result = list(self.env.step(action))
            result[place] = np.clip(result[place], -self.limit, self.limit)
            return tuple(result)

    assert small("ppo", lambda: Own(np.inf)).options.normalize_rewards
    with pytest.raises(EnvError, match="Own transforms what Normalize"):
        small("ppo", lambda: Own(10))


def test_a_normaliser_inside_another_environment_is_refused():
    with pytest.raises(EnvError, match="Salaried holds a Normalize"):
        small("ppo", lambda: Salaried(inner=normalized()))


@pytest.mark.parametrize("env", [Masked, MaskedByMethod])
def test_a_mask_for_other_actions_is_refused(env):
    with pytest.raises(EnvError, match="TransformAction changes the actions, but not their mask"):
        small("ppo", lambda: wrappers.TransformAction(env(), lambda action: 5 - action, None))
    assert small("ppo", lambda: wrappers.TransformAction(env(), int, None)).policy.spec.masked


class MaskInArray(Masked):
    def info(self):
        self.action_masks = self.mask
        return {}


class MaskInObservation(Masked):
    observation_space = spaces.Dict(
        count=Masked.observation_space, action_mask=spaces.Box(0, 1, (4,), np.int8)
    )

    def observe(self):
        count, _ = super().observe()
        return {"count": count, "action_mask": self.mask}, {}


@pytest.mark.parametrize("algorithm", DISCRETE)
def test_a_mask_in_an_array_is_one_from_a_method(algorithm):
    array, method = (quiet_fit(small(algorithm, env)) for env in (MaskInArray, MaskedByMethod))
    assert_same(array.state_dict(), method.state_dict())


@pytest.mark.parametrize("frame_stack", [1, 2])
@pytest.mark.parametrize("algorithm", DISCRETE)
def test_a_mask_in_the_observation_applies_everywhere(algorithm, frame_stack):
    fit(small(algorithm, MaskInObservation, frame_stack=frame_stack))  # It asserts at each step.
    policy = load_policy(BEST)
    for allowed in range(4):
        observation = {"count": [0], "action_mask": np.arange(4) == allowed}
        assert {policy.act(observation, False) for _ in range(10)} == {allowed + 1}


def test_a_mask_of_another_size_in_the_observation_is_refused():
    class Short(MaskInObservation):
        action_space = spaces.Discrete(5)

    with pytest.raises(EnvError, match=r"action_mask is Box.*need 5 entries"):
        small("ppo", Short)


@pytest.mark.parametrize("algorithm", DISCRETE)
def test_a_masked_policy_refuses_to_act_without_its_mask(algorithm):
    policy = small(algorithm, MaskedByMethod).policy
    with pytest.raises(EnvError, match="Pass action_mask"):
        policy.act([0])
    with pytest.raises(EnvError, match="Pass action_mask"):
        policy.act_batch([[0]])
    assert policy.act([0], action_mask=[0, 0, 1, 0]) == 3
