"""Relabelled samples against what the environment itself would have said."""

import gymnasium
import numpy as np
import pytest
from bit_flip import BitFlip
from gymnasium import spaces, wrappers
from helpers import BEST, assert_same, cli, fit, mean_return, quiet_fit, small, small_flags
from hypothesis import given, settings
from hypothesis import strategies as st
from test_resume import check_resume

from rl_lightning import load_policy
from rl_lightning.errors import EnvError


class Walk(gymnasium.Env):
    """Each observation names its episode and step, so a sample can be traced to `history`.

    A step costs a toll that only `info` tells, and a crash costs 10 outside `compute_reward`.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, history=None, offset=0.0, continuous=False):
        goal = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = spaces.Dict(
            observation=spaces.Box(0, 2**24, (2,)), achieved_goal=goal, desired_goal=goal
        )
        self.history, self.offset = {} if history is None else history(), offset
        if continuous:
            self.action_space = spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.place, self.goal = seed % 2**24, 0, self.np_random.integers(2, 4)
        self.steps = self.history[self.name] = []
        return self.observe(), {}

    def step(self, action):
        self.place += 1 if action > 0.5 else -1
        crashed, info = self.np_random.random() < 0.1, {"toll": self.np_random.integers(3)}
        self.steps.append(dict(info, place=self.place, crashed=crashed, goal=self.goal))
        seen = self.observe()
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], info)
        terminated = crashed or self.place == self.goal
        return seen, reward - 10 * crashed, terminated, len(self.steps) == 7, info

    def observe(self):
        return {
            "observation": np.float32([self.name, len(self.steps)]),
            "achieved_goal": np.array([self.offset + self.place]),
            "desired_goal": np.array([self.offset + self.goal]),
        }

    def compute_reward(self, achieved, desired, info):
        return 5.0 * self.compute_terminated(achieved, desired, info) - sum(dict(info).values())

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.5)  # Of a batch, a wrong answer.


@settings(max_examples=25)
@given(
    st.integers(1, 3),
    st.integers(1, 40),
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(1, 4),
    st.sampled_from([0.0, 1e9]),
    st.booleans(),
)
def test_samples_are_what_the_environment_would_have_given(
    n_envs, capacity, n_steps, frames, train_freq, offset, clips
):
    history = {}
    module = small(
        "dqn", Walk, env_kwargs=dict(history=lambda: history, offset=offset), hindsight=True,
        n_envs=n_envs, buffer_size=capacity, batch_size=1, frame_stack=frames, eval_freq=0,
        train_freq=train_freq, total_timesteps=60, learning_starts=59, clip_rewards=clips,
        normalize_observations=True,
    )  # fmt: skip
    layout, samples = module.policy.layout, []
    rows = lambda: np.arange(len(module.replay)).repeat(5)  # noqa: E731
    module.on_train_end = lambda: samples.append(module.replay.read(rows(), 0.5, n_steps))
    quiet_fit(module)
    (sample,), (_, desired, own) = samples, layout.leaves

    def raw(leaf, inputs, row):
        return layout.restore(leaf, inputs[leaf.name][row].numpy()).reshape(frames, -1)

    relabelled = 0
    for row in range(len(sample.rewards)):
        name, first = map(int, raw(own, sample.observations, row)[-1])
        both = sample.observations, sample.next_observations
        (goal,) = np.unique([raw(desired, inputs, row) - offset for inputs in both])
        steps = history[name][first:]
        assert goal in [steps[0]["goal"], *(step["place"] for step in steps)]
        relabelled += goal != steps[0]["goal"]
        total = 0.0
        for count, step in enumerate(steps[:n_steps], 1):
            reward = 5 * (step["place"] == goal) - step["toll"] - 10 * step["crashed"]
            total += 0.5 ** (count - 1) * (np.clip(reward, -1, 1) if clips else reward)
            if ended := step["crashed"] or step["place"] == goal:
                break
        assert sample.rewards[row] == total
        assert sample.discounts[row] == (0 if ended else 0.5**count)
        assert raw(own, sample.next_observations, row)[-1].tolist() == [name, first + count]
    assert relabelled or capacity < 5


class Onwards(Walk):
    """Walks 7 steps away from its goal, whatever the action."""

    def step(self, action):
        self.place -= 1
        self.steps.append(None)
        return self.observe(), 0.0, False, len(self.steps) == 7, {"toll": 0}


@pytest.mark.parametrize(("n_sampled_goal", "share"), [(1, 0.5), (4, 0.8), (10**6, 1.0)])
def test_each_later_step_is_as_likely_and_memory_is_the_same(n_sampled_goal, share):
    options = dict(n_envs=1, train_freq=1, total_timesteps=10, eval_freq=0)
    module, found = (
        small("dqn", Onwards, hindsight=True, n_sampled_goal=n_sampled_goal, **options),
        [],
    )
    module.on_train_end = lambda: found.extend(
        module.replay.read(np.full(4000, row), 1.0).observations["observation.desired_goal"]
        for row in (3, 8)
    )
    quiet_fit(module)
    for goals, later in zip(found, ([-4, -5, -6, -7], [-2, -3]), strict=True):
        shares = [(goals == place).float().mean() for place in later]
        assert shares == pytest.approx([share / len(later)] * len(later), abs=0.03)
    assert len(module.replay) == 10


def test_the_normalisers_suit_goals_and_rewards_that_no_step_had():
    module = small(
        "dqn", Onwards, hindsight=True, normalize_observations=True, normalize_rewards=True
    )
    policy = quiet_fit(module).policy
    normalizer = policy.encoder.normalizers["observation.desired_goal"]
    assert abs((-7 - normalizer.shift) * normalizer.scale) < 2
    assert policy.reward_scale.unit == pytest.approx(5 / 2**0.5, 0.01)


def test_a_goal_that_moves_on_success_adds_nothing_to_the_reward():
    class Relay(Walk):
        def step(self, action):
            self.place += 1
            self.steps.append(None)
            reward = 5.0 * (self.place == self.goal)
            self.goal += 2 * (self.place == self.goal)
            return self.observe(), reward, False, len(self.steps) == 7, {"toll": 0}

    module, rewards = small("dqn", Relay, hindsight=True, total_timesteps=30, eval_freq=0), set()
    module.on_train_end = lambda: rewards.update(
        module.replay.read(np.arange(30).repeat(20), 1.0).rewards.tolist()
    )
    quiet_fit(module)
    assert rewards == {0, 5}


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [("dqn", dict(prioritized=True, n_steps=3)), ("sac", dict(env_kwargs={"continuous": True}))],
)
def test_resume_is_exact(algorithm, options, capsys):
    check_resume(
        lambda seed=0: small(algorithm, Walk, seed=seed, hindsight=True, **options), [70, 290]
    )
    assert "Judge" not in capsys.readouterr().out


def test_workers_change_no_result():
    options = dict(env_kwargs={"bits": 4}, hindsight=True, n_envs=3, total_timesteps=200)
    local, apart = (quiet_fit(small("dqn", BitFlip, n_workers=n, **options)) for n in (0, 2))
    assert_same(local.state_dict(), apart.state_dict())


def test_dqn_flips_bits_only_with_hindsight():
    scores = []
    for hindsight in (True, False):
        module = small(
            "dqn", BitFlip, env_kwargs={"bits": 10}, hindsight=hindsight, total_timesteps=5000,
            net_arch=[128], buffer_size=5000, batch_size=128, train_freq=1, gamma=0.9,
            learning_rate=3e-3, exploration_fraction=0.2, eval_freq=0, layer_norm=True,
        )  # fmt: skip
        scores.append(mean_return(quiet_fit(module).policy, BitFlip(10), 50))
    assert scores[0] > -5.5  # The best is -4.
    assert scores[1] < -8


def test_the_saved_policy_needs_no_hindsight():
    cli("fit", *small_flags("dqn", env="bit_flip:BitFlip", hindsight=True))
    cli("test", "--ckpt_path", BEST, "--trust")
    assert load_policy(BEST).act(BitFlip().reset(seed=0)[0]) in range(15)


class Silent(gymnasium.Env):
    observation_space, action_space = BitFlip().observation_space, spaces.Discrete(2)


class Peeking(BitFlip):
    def compute_terminated(self, achieved, desired, info):
        return (self.row == self.goal).all()


class Boundless(BitFlip):
    def compute_reward(self, achieved, desired, info):
        return np.inf if (achieved == desired).all() else 0.0


class Taxed(gymnasium.Wrapper):
    def __init__(self, env, share=1.0):
        super().__init__(env)
        self.share = share

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, self.share * reward - 0.1 * action, *rest


def unseen_goals():
    return wrappers.TransformObservation(
        BitFlip(), lambda seen: {key: 1 - row for key, row in seen.items()}, None
    )


def test_a_wrapper_may_add_to_the_rewards_or_normalise_them():
    module = small("dqn", BitFlip, wrappers=[Taxed, wrappers.NormalizeReward], hindsight=True)
    rows, found = np.arange(100), []
    module.on_train_end = lambda: found.append(module.replay.read(rows, 1.0))
    quiet_fit(module)
    assert set((found[0].rewards + 0.1 * found[0].actions).round(decimals=4).tolist()) == {0, -1}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            "CartPole-v1",
            "CartPole-v1 has, with its wrappers, no Dict observation with the keys achieved_goal",
        ),
        (Silent, "Silent has no method compute_reward"),
        (lambda: wrappers.ClipReward(BitFlip(), -1, 0), "BitFlip is wrapped in ClipReward"),
        (lambda: Taxed(BitFlip(), 0.01), "BitFlip is wrapped in Taxed"),
        (Peeking, "paid the same for every goal"),
        (Boundless, "finite compute_reward at the goal itself"),
        (unseen_goals, "wrapped in TransformObservation"),
        (gymnasium.vector.SyncVectorEnv([BitFlip]), "is a vector environment"),
    ],
)
def test_what_is_no_goal_environment_is_refused_by_name(env, message):
    with pytest.raises(EnvError, match=message):
        fit(small("dqn", env, hindsight=True))
