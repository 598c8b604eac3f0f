"""SAC's terms against arithmetic done on paper, and what it learns."""

import functools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import LAST, constant, fit, mean_return, quiet_fit, small
from test_spaces import OBSERVATIONS
from torch import distributions
from toy_envs import Console, Counter, Lamp, Lever, OneStep

from rl_lightning import DQNModule, SACBatch, SACModule, load_policy
from rl_lightning.errors import OptionError

TEXTBOOK = dict(
    batch_norm=False, layer_norm=False, normalize_observations=False, normalize_rewards=False,
    n_steps=1, policy_delay=1, max_grad_norm=None,
)  # fmt: skip
# With a mean of 0 and a deviation of 1, noise of ln 2 gives tanh(ln 2) = 0.6, of slope 0.64.
NOISE = math.log(2)
LOG_PROB = -0.5 * NOISE**2 - 0.5 * math.log(2 * math.pi) - math.log(0.64)


def on_paper(**options):
    """The critics say 1 and 3, and their targets 10 and 6."""
    module = small("sac", **TEXTBOOK | options)
    constant(module.policy.actor, 0.0, 0.0)
    for network, value in zip([*module.policy.critics, *module.target], [1, 3, 10, 6], strict=True):
        constant(network, float(value))
    seen = {"observation": torch.eye(3)[:2]}
    rewards, discounts = torch.tensor([1.0, 2.0]), torch.tensor([0.5, 0.0])
    noise = torch.full((2, 1), NOISE)
    return module, SACBatch(seen, torch.zeros(2, 1), rewards, seen, discounts, noise, {})


@pytest.mark.parametrize(
    ("options", "value", "temperature"),
    [
        ({}, 6, 1),
        ({"pessimism": 0.5, "ent_coef": 0.2}, 7, 0.2),
        ({"batch_norm": True, "pessimism": 0, "forecast_arch": None}, 8, 1),
    ],
)
def test_the_critics_loss(options, value, temperature):
    module, batch = on_paper(**options)
    first, second = 1 + 0.5 * (value - temperature * LOG_PROB), 2
    errors = np.array([1 - first, 1 - second, 3 - first, 3 - second])
    loss = module.critic_loss(batch)
    assert loss.value.item() == pytest.approx((errors**2).mean())
    assert loss.diagnostics["q_value"] == 2
    loss.value.backward()
    slopes = [critic[-1].bias.grad.item() for critic in module.policy.critics]
    assert slopes == pytest.approx([errors[:2].mean(), errors[2:].mean()])
    assert module.thermostat.grad is module.policy.actor[-1].bias.grad is None


@pytest.mark.parametrize(("options", "goal"), [({}, -1), ({"target_entropy": 0.5}, 0.5)])
def test_the_actors_loss_and_the_temperatures(options, goal):
    module, batch = on_paper(**options)
    loss = module.actor_loss(batch)
    assert loss.value.item() == pytest.approx(LOG_PROB - 1)
    assert loss.diagnostics["entropy"].item() == pytest.approx(-LOG_PROB)
    loss.value.backward()
    assert module.thermostat.grad.item() == pytest.approx(-LOG_PROB - goal)
    # With the noise held, only the slope of tanh depends on the mean: by 2 tanh.
    assert module.policy.actor[-1].bias.grad[0].item() == pytest.approx(2 * 0.6)


def test_a_fixed_temperature_is_in_the_environments_own_rewards():
    module, batch = on_paper(ent_coef=0.2, normalize_rewards=True)
    module.policy.reward_scale.unit.fill_(4)
    loss = module.actor_loss(batch)
    assert loss.value.item() == pytest.approx(0.05 * LOG_PROB - 1)
    assert loss.diagnostics["ent_coef"].item() == pytest.approx(0.2)


def test_the_forecast_learns_from_outcomes_alone_and_passes_on_the_actors_gradient():
    module, batch = on_paper(forecast_arch=[8])
    policy = module.policy
    # The changes are (-1, 0), (1, -1) and (0, 1), and the rewards (1, 2).
    batch = batch._replace(next_observations={"observation": torch.eye(3)[1:]})
    constant(policy.forecaster, 0.0, 0.0, 0.0, 1.0)
    for critic in policy.critics:
        torch.nn.init.ones_(critic[-1].weight)
    loss, rewards = module.critic_loss(batch), np.array([1, 2]) / math.sqrt(2.5)
    misses = loss.diagnostics["forecast_loss"]
    assert misses.item() == pytest.approx((3 + ((1 - rewards) ** 2).mean()) / 4, 1e-4)
    loss.value.backward()
    means = [-math.sqrt(0.5), 0, math.sqrt(0.5), rewards.mean()]
    slopes = (np.array([0, 0, 0, 1]) - means) / 2
    assert policy.forecaster[-1].bias.grad.tolist() == pytest.approx(slopes, abs=1e-4)

    torch.nn.init.ones_(policy.forecaster[-1].weight)
    actions = torch.zeros(2, 1, requires_grad=True)
    policy.brief(torch.eye(3)[:2], actions)[:, 4:].sum().backward()
    assert actions.grad.all()


@pytest.mark.parametrize(
    ("env", "options", "steps"),
    [
        ("Pendulum-v1", {}, 1_400),
        ("Pendulum-v1", {"total_timesteps": 2_000}, 300),
        ("MountainCarContinuous-v0", {"total_timesteps": 50_000}, 3_500),
        ("MountainCarContinuous-v0", {"total_timesteps": 10**7}, 6_993),
        ("MountainCarContinuous-v0", {"demonstrations": lambda _: [0]}, 300),
    ],
)
def test_random_play_lasts_seven_episodes_or_a_small_share_of_the_run(env, options, steps):
    assert SACModule(env, **options).options.learning_starts == steps


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [(2, {}, (3, 0.5, -1)), (3, {}, (2, 0.8, -3)), (2, {"batch_norm": False}, (2, 1, -2))],
)
def test_few_components_get_bolder_defaults(size, options, expected):
    module = SACModule(
        type("Arm", (Counter,), {"action_space": spaces.Box(-1, 1, (size,))}), **options
    )
    own = module.options
    assert (own.n_steps, own.pessimism, module.target_entropy) == expected


def test_log_probabilities_are_those_of_a_squashed_gaussian_and_stay_finite():
    policy, noise = small("sac", "LunarLanderContinuous-v3").policy, torch.randn(50, 2)
    constant(policy.actor, 0.5, -1.0, math.log(0.4), math.log(0.3))
    actions, log_probs = policy.sample(torch.zeros(50, 8), noise)
    deviations = torch.tensor([-5 + 7 / 2, -5 + 7 * 3 / 7]).exp()
    gaussian = distributions.Normal(torch.tensor([0.5, -1.0]), deviations)
    squashed = distributions.TransformedDistribution(gaussian, distributions.TanhTransform())
    torch.testing.assert_close(log_probs, squashed.log_prob(actions).sum(1), atol=1e-3, rtol=0)
    constant(policy.actor, 100.0, -100.0, 100.0, -100.0)
    assert policy.sample(torch.zeros(50, 8), noise)[1].isfinite().all()


@pytest.mark.parametrize(("gradient_steps", "updates"), [(1, 2), (4, 8), (-1, 12)])
def test_targets_follow_every_update_and_the_actor_every_third(gradient_steps, updates):
    options = dict(tau=0.25, policy_delay=3, total_timesteps=54, learning_starts=42)
    module, names = small("sac", gradient_steps=gradient_steps, **options), []
    weights = [module.policy.critics[1][-1].bias, module.target[1][-1].bias]
    with torch.no_grad():
        expected = weights[0].fill_(5).clone()  # Given after the target was made.

    def check(update):
        names.append(update.objective)
        if update.objective == "critic":
            assert weights[1].item() == pytest.approx(expected.lerp_(weights[0].detach(), 0.25))

    module.on_update_end = check
    quiet_fit(module)
    assert names == (["critic", "critic", "critic", "actor"] * 4)[: updates + updates // 3]


@pytest.mark.parametrize(("wage", "temperature"), [(0, 0.01), (1, 0.02), (1000, 0.02)])
def test_the_first_temperature_is_the_spread_of_the_scaled_rewards(wage, temperature):
    class Paid(Lamp):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, wage * (1 + 0.04 * self.lit), *rest

    options = dict(gamma=0, n_steps=1, batch_size=40, total_timesteps=42, policy_delay=9)
    module = quiet_fit(small("sac", Paid, wrappers=[Lever], **options))
    assert module.temperature().item() == pytest.approx(temperature, 0.1)


def test_only_weights_before_a_normalising_layer_keep_their_length():
    plain, normalised = (quiet_fit(small("sac", **each)).policy for each in (TEXTBOOK, {}))
    for network in (normalised.actor, *normalised.critics):
        torch.testing.assert_close(network[0].weight.norm(dim=1), torch.ones(16))
        assert network[-1].weight.norm(dim=1).max() < 0.9
    assert plain.actor[0].weight.norm(dim=1).std() > 0.05


class Dial(Counter):
    """It shows 0, 1 and 0 again."""

    action_space = spaces.Box(-1, 1, (1,))

    def observe(self):
        return np.float32([self.count % 2])


@pytest.mark.parametrize(("ending", "value"), [("terminated", 1.5), ("truncated", 2.0)])
@pytest.mark.parametrize("n_steps", [1, 2])
def test_values_are_returns_and_a_time_limit_ends_none(ending, value, n_steps):
    options = dict(gamma=0.5, ent_coef=0, tau=0.2, gradient_steps=3, learning_rate={"start": 0.01})
    module = small(
        "sac", Dial, env_kwargs={"ending": ending, "length": 2}, n_steps=n_steps, **options
    )
    policy = quiet_fit(module).policy
    assert policy.value([0]) == pytest.approx(value, abs=0.1)


@pytest.mark.parametrize("name", ["scalar", "small grid", "channels last", "many", "nested"])
def test_each_kind_of_observation_is_learned(name):
    space, observations = OBSERVATIONS[name]
    answers = [[[1001], [1003]], [[1003], [1001]]]
    env = functools.partial(OneStep, space, spaces.Box(1000, 1004, (2, 1)), observations, answers)
    options = dict(train_freq=1, total_timesteps=400, eval_freq=0, policy_delay=1, ent_coef=0.002)
    fit(small("sac", env, net_arch=[128, 128], **options))
    assert mean_return(load_policy(LAST), env()) > 0.87  # Blind: 0.75.


@pytest.mark.parametrize(("batch_norm", "seen"), [(True, 2.5), (False, 0.5)])
def test_among_many_features_batch_norm_gets_a_louder_action(batch_norm, seen):
    policy = small("sac", Dial, frame_stack=100, batch_norm=batch_norm).policy
    assert policy.brief(torch.zeros(1, 100), torch.tensor([[0.5]]))[0, 100] == seen


def test_nested_amounts_are_learned():
    class Dials(Lamp):
        action_space = spaces.Dict(a=spaces.Box(0, 1, ()), b=spaces.Tuple([spaces.Box(5, 6, (2,))]))

        def step(self, action):
            reward = -abs(action["a"] - self.lit) - abs(action["b"][0] - 6 + self.lit).mean()
            return super().step(0)[0], reward, self.count == 4, False, {}

    module = small("sac", Dials, gradient_steps=3, gamma=0.5, learning_rate=0.01)
    assert mean_return(quiet_fit(module).policy, Dials()) > -1.5  # Blind: -4.


def test_the_defaults_swing_the_pendulum_up(monkeypatch):
    monkeypatch.setenv("CXX", "none")  # A trace is quick, and needs no build.
    module = quiet_fit(SACModule(total_timesteps=2500, eval_freq=0))
    assert mean_return(module.policy, "Pendulum-v1") > -250


@pytest.mark.parametrize("value", ["auto_0.1", -1, True, math.nan])
def test_a_temperature_is_a_number_or_auto(value):
    assert SACModule(ent_coef="1e-2", target_entropy="-2").options.ent_coef == 0.01
    with pytest.raises(OptionError, match=r"ent_coef cannot be .*auto, or a number from 0 up"):
        SACModule(ent_coef=value)


class Unbounded(Counter):
    action_space = spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf]))


@pytest.mark.parametrize(
    ("kind", "env", "message"),
    [
        (SACModule, "CartPole-v1", "continuous actions.*Use DQNModule"),
        (SACModule, Console, "continuous actions.*PPOModule"),
        (SACModule, Unbounded, "into their bounds"),
        (DQNModule, "Pendulum-v1", "Use SACModule"),
    ],
)
def test_other_actions_are_pointed_to_their_algorithm(kind, env, message):
    with pytest.raises(OptionError, match=message):
        kind(env)
