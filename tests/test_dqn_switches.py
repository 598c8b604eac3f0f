"""Each of DQN's switches against its paper, and all their mixes."""

import functools
import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BEST, SWITCHES, constant, curves, dqn_batch, fit, quiet_fit, small
from test_spaces import OBSERVATIONS
from torch import nn
from toy_envs import Counter, Masked, OneStep

from rl_lightning import DQNModule, load_policy
from rl_lightning.policies.q_network import NoisyLinear

POINT = np.zeros(4, np.float32)


@pytest.mark.parametrize(("double", "target"), [(False, 1 + 0.5 * 8), (True, 1 + 0.5 * 2)])
def test_double_values_the_online_networks_choice_with_the_target_network(double, target):
    module = DQNModule(double=double, loss="mse")
    constant(module.policy.q_network, 0.0, 1.0)
    constant(module.target.q_network, 8.0, 2.0)
    assert module.loss(dqn_batch(module, [1.0], discount=0.5)).value == target**2


def test_double_never_chooses_a_forbidden_action():
    module = DQNModule(Masked, double=True, loss="mse")
    constant(module.policy.q_network, 0.0, 1.0, 2.0, 3.0)
    constant(module.target.q_network, 9.0, 5.0, 7.0, 7.0)
    batch = dqn_batch(module, [0.0])
    batch.next_observations["action_mask"][0, 2:] = False
    assert module.loss(batch).value == 5**2


def test_dueling_adds_centred_advantages_to_the_value():
    network = (module := DQNModule(dueling=True, net_arch=[8, 6])).policy.q_network
    constant(network, 1.0, 5.0)
    constant(network.value_stream, 10.0)
    assert module.policy.q_values(POINT).tolist() == [8, 12]
    assert [tuple(layer.weight.shape) for layer in network.value_stream[::3]] == [(6, 8), (1, 6)]


def test_importance_weights_scale_the_loss_and_errors_do_not_have_them():
    module = DQNModule(prioritized=True, loss="mse")
    for policy in (module.policy, module.target):
        constant(policy.q_network, 0.0, 0.0)
    loss = module.loss(dqn_batch(module, [2.0, -3.0], weights=torch.tensor([1, 0.5])))
    assert (loss.value.item(), loss.errors.tolist()) == ((4 + 4.5) / 2, [2, 3])


def test_priorities_come_from_the_updates_and_beta_rises_to_one():
    options = dict(learning_rate=0, gamma=0.5, priority_alpha=1, gradient_steps=4)
    module = small("dqn", Counter, prioritized=True, **options)
    constant(module.policy.q_network, 4.0, 4.0)  # Errors are 1, or 3 at an episode's last step.
    replay = fit(module).replay
    is_last = replay.read(np.arange(150), 0.5).discounts.numpy() == 0
    expected = np.where(is_last, 3, 1)
    assert np.isclose(replay.priorities.leaves[:150], expected).mean() > 0.95  # A few are new.
    assert [dict(curves()["train/priority_beta"])[step] for step in (300, 600)] == pytest.approx(
        [0.7, 1]
    )


def test_a_noisy_layer_equals_one_with_factorised_noise_on_its_weights():
    layer = NoisyLinear(nn.Linear(4, 3), noise_start=2)
    assert layer.weight_sigma.unique() == layer.bias_sigma.unique() == 0.5 / 4**0.5
    nn.init.normal_(layer.weight_sigma)
    features, factors = torch.randn(5, 4), torch.randn(1, 9)
    weight = layer.mean.weight + layer.weight_sigma * torch.outer(factors[0, 6:], factors[0, 2:6])
    bias = layer.mean.bias + layer.bias_sigma * factors[0, 6:]
    torch.testing.assert_close(layer(features, factors), features @ weight.T + bias)


def test_noise_passes_through_a_signed_square_root():
    network = DQNModule(noisy=True, net_arch=[]).policy.q_network
    noise = torch.tensor([[4.0, 4, 4, 4, 9, -9]])
    spread = network(torch.ones(1, 4), noise) - network(torch.ones(1, 4))
    assert spread.flatten().tolist() == pytest.approx([0.25 * (8 + 1) * 3, -0.25 * (8 + 1) * 3])


def test_noise_replaces_epsilon_and_only_explores():
    module = quiet_fit(small("dqn", Counter, noisy=True, learning_rate=0, buffer_size=600))
    assert module.options.exploration_final_eps == 0
    assert 0.05 < module.replay.filled()[0][100:].mean() < 0.95
    assert len({module.policy.act([0]) for _ in range(50)}) == 1
    assert len({module.policy.act([0], deterministic=False) for _ in range(200)}) == 2


def test_the_distributional_target_is_that_of_the_action_with_the_best_mean():
    module = DQNModule(distributional=True, n_quantiles=2, double=False)
    constant(module.policy.q_network, 0.0, 2.0, 0.0, 0.0)
    constant(module.target.q_network, -9.0, 9.0, -1.0, 6.0)  # The second gives targets 0.5 and 4.
    assert module.loss(dqn_batch(module, [1.0], discount=0.5)).value == 0.5625 + 0.9375
    assert module.policy.q_values(POINT).tolist() == [1, 0]


def test_quantiles_of_a_rare_reward_average_to_its_mean():
    class Raffle(Counter):
        def step(self, action):
            return self.observe(), float(self.np_random.random() < 0.2), True, False, {}

    options = dict(learning_rate={"start": 0.02}, total_timesteps=4000, buffer_size=4000)
    module = small("dqn", Raffle, distributional=True, batch_size=64, n_quantiles=20, **options)
    assert quiet_fit(module).policy.value([0]) == pytest.approx(0.2, abs=0.04)


def test_quantiles_learn_the_spread_of_the_return():
    class Gamble(Counter):
        def step(self, action):
            return self.observe(), float(self.np_random.choice([0, 10])), True, False, {}

    options = dict(
        n_quantiles=4, learning_rate={"start": 0.05}, total_timesteps=1500, batch_size=64
    )
    policy = quiet_fit(
        small("dqn", Gamble, distributional=True, buffer_size=1500, **options)
    ).policy
    learned = policy.quantiles({"observation": torch.zeros(1, 1)})[0, policy.act([0])]
    assert learned.tolist() == pytest.approx([0, 0, 10, 10], abs=1.2)


# Half of all mixes. Any five switches are still set in every way.
MIXES = [mix for size in (0, 2, 4, 6) for mix in itertools.combinations(SWITCHES, size)]


@pytest.mark.parametrize("mix", MIXES, ids="+".join)
def test_each_mix_learns_with_masks(mix):
    options = dict(
        gamma=0.1, train_freq=2, n_quantiles=4, eval_freq=600, net_arch=[], buffer_size=600
    )
    options |= dict(
        learning_rate={"start": 0.05},
        batch_size=64,
        learning_starts=200,
        normalize_observations=True,
    )
    module = small(
        "dqn", Masked, n_eval_episodes=10, **options, **{name: SWITCHES[name] for name in mix}
    )
    assert quiet_fit(module).progress.last_evaluation >= 4.2  # A random policy gets 2.5.


@pytest.mark.parametrize("name", ["channels last", "small grid", "nested"])
def test_all_switches_learn_from_images_and_dictionaries(name):
    space, observations = OBSERVATIONS[name]
    env = functools.partial(OneStep, space, spaces.Discrete(2), observations, [1, 0])
    rate = 5e-4 if name == "channels last" else 5e-3
    options = dict(
        train_freq=1, total_timesteps=400, n_quantiles=4, frame_stack=2, learning_rate=rate
    )
    fit(small("dqn", env, n_eval_episodes=10, **options, **SWITCHES))
    policy = load_policy(BEST)
    for observation, answer in zip(observations, [1, 0], strict=True):
        policy.reset()
        assert policy.act(observation) == answer
