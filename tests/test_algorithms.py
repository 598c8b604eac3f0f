"""Each algorithm's own rules, through its module."""

import copy
import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    assert_same,
    blank_transitions,
    constant,
    curves,
    dqn_batch,
    fit,
    quiet_fit,
    small,
)
from lightning import Callback
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from toy_envs import Counter, Masked, OneStep, Recall

from rl_lightning import DQNModule, PPOModule, REINFORCEModule, move_towards
from rl_lightning.experience.actor import Actor


def spy_on(module, method):
    """Returns the list to which each call's argument and result are added."""
    calls, original = [], getattr(module, method)

    def wrapper(argument):
        calls.append((argument, original(argument)))
        return calls[-1][1]

    setattr(module, method, wrapper)
    return calls


class WithBatchNorm(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8))


def test_dqn_loss_and_gradients():
    module = DQNModule(loss="mse")
    for policy in (module.policy, module.target):
        constant(policy.q_network, 0.0, 0.0)
    batch = dqn_batch(module, rewards=[1, -1, 0.5])
    loss = module.loss(batch).value
    loss.backward()
    assert loss.item() == 0.75
    assert all(weight.grad is not None for weight in module.policy.parameters())
    assert all(weight.grad is None for weight in module.target.parameters())


@pytest.mark.parametrize(("ending", "target"), [("truncated", 5.5), ("terminated", 1), ("both", 1)])
class TestOnlyTruncationBootstraps:
    """Reward 1, γ 0.9, and a last observation worth 5."""

    def module(self, algorithm, ending, **options):
        env = functools.partial(Counter, 1, ending)
        return small(algorithm, env, gamma=0.9, learning_rate=0, normalize_rewards=False, **options)

    def test_dqn(self, ending, target):
        module = self.module("dqn", ending, loss="mse", total_timesteps=60)
        calls = spy_on(module, "loss")
        constant(module.policy.q_network, 5.0, 5.0)
        quiet_fit(module)
        assert calls[-1][1].value.item() == pytest.approx((5 - target) ** 2)

    @pytest.mark.parametrize("algorithm", ["ppo", "reinforce"])
    def test_with_a_critic(self, algorithm, ending, target):
        module = self.module(algorithm, ending, total_timesteps=10)
        calls = spy_on(module, "to_batch")
        constant(module.policy.critic, 5.0)
        quiet_fit(module)
        assert calls[-1][1].returns.unique().tolist() == pytest.approx([target])


def test_dqn_targets_ignore_forbidden_actions():
    module = DQNModule(Masked, double=False, gamma=1)
    constant(module.policy.q_network, 0.0, 0.0, 0.0, 0.0)
    constant(module.target.q_network, 1.0, 2.0, 3.0, 4.0)
    batch = dqn_batch(module, rewards=[0.0])
    batch.next_observations["action_mask"][0, 2:] = False
    assert module.loss(batch).value.item() == 2**2


@pytest.mark.parametrize("n_envs", [1, 4, 10])
def test_epsilon_counts_the_steps_of_all_environments(n_envs):
    options = dict(exploration_fraction=0.5, exploration_final_eps=0.1, train_freq=1, log_freq=100)
    fit(small("dqn", n_envs=n_envs, total_timesteps=2000, learning_starts=1990, **options))
    epsilon = dict(curves()["train/epsilon"])
    assert (epsilon[500], epsilon[1000], epsilon[2000]) == pytest.approx((0.55, 0.1, 0.1))


def test_dqn_acts_on_its_epsilon_after_a_random_warm_up():
    options = dict(exploration_initial_eps=0.2, exploration_final_eps=0.2, learning_rate=0)
    module = small("dqn", Counter, n_envs=1, learning_starts=1500, total_timesteps=3000,
                   buffer_size=3000, train_freq=100, **options)  # fmt: skip
    constant(module.policy.q_network, 1.0, 0.0)
    actions = quiet_fit(module).replay.filled()[0]
    assert (actions[:1500].mean(), actions[1500:].mean()) == pytest.approx((0.5, 0.1), abs=0.04)


def test_a_choice_by_noise_alone_is_the_networks_own():
    policy = small("dqn", "Taxi-v4").policy
    inputs, source = policy.layout.blank_inputs(50), np.random.default_rng(0)
    inputs["action_mask"][:, 1:] = source.random((50, 5)) < 0.5
    noise = policy.draw_noise(source, (50,), np.array(1.0))
    assert policy.choose_blindly(inputs, noise).actions.tolist() == list(
        Actor(policy, 50)(inputs, noise)[0]
    )
    assert policy.choose_blindly(inputs, source.random(noise.shape)) is None
    noise[7] = 0
    assert policy.choose_blindly(inputs, noise) is None


@pytest.mark.parametrize("batch_size", [4, 1000])  # Read together, and one by one.
def test_each_batch_of_a_round_holds_its_own_rows(batch_size):
    seen = []

    class Watched(DQNModule):
        def update(self, batch):
            assert_same(batch[:5], self.replay.read(self.replay.drawn, self.options.gamma, 3))
            seen.append(tuple(self.replay.drawn))
            return super().update(batch)

    options = dict(total_timesteps=1020, learning_starts=1000, buffer_size=2000, n_steps=3)
    quiet_fit(small("dqn", cls=Watched, batch_size=batch_size, gradient_steps=5, **options))
    assert len(set(seen)) == len(seen) == 20


@pytest.mark.parametrize(("gradient_steps", "per_round"), [(1, 1), (3, 3), (-1, 8), (0, 0)])
def test_dqn_update_count(gradient_steps, per_round):
    options = dict(n_envs=2, train_freq=4, learning_starts=96, total_timesteps=203)
    module = quiet_fit(small("dqn", gradient_steps=gradient_steps, **options))
    assert module.num_timesteps == 208
    assert module.num_updates == module.trainer.global_step == 14 * per_round


def test_dqn_acts_on_the_newest_weights():
    updates_seen = []

    class Watcher(Counter):
        def step(self, action):
            updates_seen.append(module.num_updates)
            return super().step(action)

    options = dict(n_envs=1, train_freq=4, learning_starts=0, batch_size=2, log_freq=1000)
    module = small("dqn", Watcher, eval_freq=0, total_timesteps=100, **options)
    quiet_fit(module)
    assert updates_seen == [step // 4 for step in range(100)]


def test_a_hard_sync_copies_the_whole_state_on_schedule(monkeypatch):
    module = small("dqn", encoder=WithBatchNorm, total_timesteps=240, target_update_interval=100)
    synced_at = []

    def check(*arguments):
        move_towards(*arguments)
        synced_at.append(module.num_timesteps)
        assert_same(module.target.state_dict(), module.policy.state_dict())
        assert not any(layer.training for layer in module.target.modules())

    monkeypatch.setattr("rl_lightning.algorithms.target_sync.move_towards", check)
    quiet_fit(module.train())
    assert synced_at == [0, 102, 204]
    assert module.target.encoder.custom[1].num_batches_tracked > 0
    assert module.policy.encoder.custom[1].num_batches_tracked == module.num_updates


def test_a_soft_sync_counts_every_interval_that_passed():
    module = DQNModule(tau=0.5, target_update_interval=10)
    constant(module.policy.q_network, 8.0, 8.0)
    constant(module.target.q_network, 0.0, 0.0)
    moved, (sync,) = [], module.own_callbacks()
    for module.progress.timesteps in (9, 10, 19, 31):
        sync.on_steps_collected(None, module)
        moved.append(module.target.q_network.layers[-1].bias[0].item())
    assert moved == [0, 4, 4, 7]


NARROW = spaces.Box(-0.1, 0.1, (2,))
SHIFTED = [np.float32([100, -3]), np.float32([300, 5])]


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {}),
        (lambda: OneStep(spaces.Box(-999, 999, (2,)), NARROW, SHIFTED, [0.05, -0.05]), {}),
        ("CartPole-v1", {"recurrent": True}),
        (Masked, {}),
        (Recall, {"recurrent": True, "n_steps": 15, "sequence_length": 4}),
        ("Pendulum-v1", {"recurrent": True, "frame_stack": 2}),
    ],
)
def test_the_first_minibatch_of_every_rollout_has_ratio_one(env, options):
    module = small("ppo", env, learning_rate=0.01, total_timesteps=200, **options)
    gaps, firsts, loss = [], [], module.loss

    def measure(batch):
        distribution, _ = module.policy.evaluate(batch.observations, batch.continues)
        gaps.append((distribution.log_prob(batch.actions) - batch.log_probs).abs().max().item())
        return loss(batch)

    module.loss = measure
    mark = LambdaCallback(on_train_batch_start=lambda *_: firsts.append(len(gaps)))
    quiet_fit(module, callbacks=[mark])
    assert len(firsts) == 7
    assert max(gaps[index] for index in firsts) < 1e-5 < 1e-2 < max(gaps)


def test_stored_log_probabilities_are_those_of_the_policy_that_acted():
    actors = {}

    class Snapshot(gymnasium.Wrapper):
        def step(self, action):
            actors[module.num_timesteps] = copy.deepcopy(module.policy)
            return super().step(action)

    options = dict(learning_rate=0.01, total_timesteps=160, eval_freq=0, wrappers=[Snapshot])
    module = small("ppo", "Pendulum-v1", **options)
    calls = spy_on(module, "to_batch")
    quiet_fit(module)
    for actor, (_, batch) in list(zip(actors.values(), calls, strict=True))[1:]:
        assert torch.equal(actor.score(batch.observations, batch.actions)[0], batch.log_probs)


def test_ppo_advantages_use_each_environments_own_last_value():
    options = dict(n_steps=2, gamma=0.5, gae_lambda=1, normalize_rewards=False, net_arch=[])
    module = small("ppo", lambda: Counter(3), normalize_observations=False, learning_rate=0,
                   total_timesteps=8, **options)  # fmt: skip
    with torch.no_grad():
        module.policy.critic[0].weight.fill_(10)  # A count of c is worth 10c.
    calls = spy_on(module, "to_batch")
    quiet_fit(module)
    assert [batch.returns.tolist() for _, batch in calls] == [[6.5, 11] * 2, [1, 6] * 2]


def test_a_last_minibatch_of_one_row_keeps_the_weights_finite():
    module = small("ppo", n_envs=1, n_steps=65, batch_size=64, total_timesteps=130)
    calls = spy_on(module, "loss")
    quiet_fit(module)
    assert [len(batch.actions) for batch, _ in calls] == [64, 1] * 4
    assert all(weight.isfinite().all() for weight in module.parameters())


@pytest.mark.parametrize(("batch_size", "sizes"), [(8, [8] * 4), (None, [32]), (999, [32])])
def test_every_epoch_sees_every_row_once(batch_size, sizes):
    module = small("ppo", batch_size=batch_size, total_timesteps=32)
    rollouts, calls = spy_on(module, "to_batch"), spy_on(module, "loss")
    quiet_fit(module)
    assert [len(batch.actions) for batch, _ in calls] == sizes * 2
    epochs = torch.cat([batch.advantages for batch, _ in calls]).chunk(2)
    for epoch in epochs:
        assert sorted(epoch.tolist()) == sorted(rollouts[0][1].advantages.tolist())
    assert torch.equal(*epochs) == (len(sizes) == 1)


def test_target_kl_stops_before_the_update_that_exceeds_it():
    module = small("ppo", target_kl=1e-5, learning_rate=0.05, total_timesteps=96, n_epochs=10)
    calls = spy_on(module, "loss")
    quiet_fit(module)
    assert [bool(loss.veto) for _, loss in calls] == [False, True] * 3
    assert module.num_updates == module.trainer.global_step == 3
    assert {state["step"].item() for state in module.trainer.optimizers[0].state.values()} == {3}


def test_the_terms_of_the_ppo_loss():
    module = PPOModule(ent_coef=0.1, vf_coef=0.25, clip_range_vf=0.5, normalize_advantage=False)
    constant(module.policy.actor, 0.0, 0.0)
    constant(module.policy.critic, 3.0)
    batch = module.to_batch(blank_transitions(module.policy, 2))._replace(
        values=torch.ones(2), returns=torch.zeros(2), advantages=torch.tensor([1.0, 3.0])
    )
    assert module.loss(batch).value.item() == pytest.approx(-2 + 0.25 * 1.5**2 - 0.1 * np.log(2))


@pytest.mark.parametrize("hook", [None, "on_after_backward"])
def test_gradients_are_clipped(hook):
    module = small("ppo", max_grad_norm=1e-3, total_timesteps=1, n_epochs=1, batch_size=None)
    listener = type("Listener", (Callback,), {hook: lambda *_: None} if hook else {})
    quiet_fit(module, callbacks=[listener()])
    means = [state["exp_avg"] for state in module.trainer.optimizers[0].state.values()]
    assert nn.utils.get_total_norm(means).item() == pytest.approx(0.1 * 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        (dict(normalize_returns=False, baseline=False), [2.71, 1.9, 1]),
        (dict(normalize_returns=True, baseline=False), [1.203, 0.043, -1.246]),
        (dict(normalize_returns=False, baseline=True, vf_coef=0), [0.71, -0.1, -1]),
    ],
)
def test_reinforce_weights_each_action_by_its_return(options, weights):
    module = REINFORCEModule(Counter, gamma=0.9, ent_coef=0.5, **options)
    constant(module.policy.actor, np.log(0.25), np.log(0.75))
    if options["baseline"]:
        constant(module.policy.critic, 2.0)
    last = torch.tensor([False, False, True])
    episode = blank_transitions(module.policy, 3)._replace(
        rewards=torch.ones(3),
        actions=torch.tensor([0, 1, 1]),
        terminated=last,
        ends=last,
        last_observations=blank_transitions(module.policy, 1).observations,
    )
    entropy = -(0.25 * np.log(0.25) + 0.75 * np.log(0.75))
    expected = -np.mean(np.log([0.25, 0.75, 0.75]) * weights) - 0.5 * entropy
    assert module.loss(module.to_batch(episode)).value.item() == pytest.approx(expected, abs=1e-3)


def test_reinforce_uses_each_episode_once_and_stops_at_total_episodes():
    module = quiet_fit(small("reinforce", Counter, episodes_per_update=5, total_episodes=18))
    assert (module.progress.episodes, module.num_updates, module.num_timesteps) == (20, 4, 60)


def test_values_are_in_the_environments_own_rewards():
    env = functools.partial(Counter, 3)
    options = dict(gamma=1, learning_rate={"start": 0.02, "end": 0}, total_timesteps=3000)
    for algorithm in ("dqn", "ppo"):
        policy = quiet_fit(small(algorithm, env, normalize_rewards=True, **options)).policy
        assert policy.reward_scale.unit > 2
        assert [policy.value([count]) for count in range(3)] == pytest.approx([3, 2, 1], abs=0.1)


def test_defaults_suit_the_run_and_yield_to_what_is_given():
    lengths = [PPOModule(total_timesteps=steps).options.n_steps for steps in (1e5, 2e5, 1e6)]
    assert lengths == [64, 128, 256]
    assert [PPOModule(total_timesteps=n).options.gae_lambda for n in (2e4, 3e4)] == [0.98, 0.87]
    chosen = PPOModule(total_timesteps=1e6, n_steps=64).hparams
    assert (chosen["n_steps"], chosen["learning_rate"]["start"]) == (64, 4e-4)
    amended = PPOModule(total_timesteps=1e6, learning_rate={"end": 1e-5}).options.learning_rate
    assert (amended.start, amended.end) == (4e-4, 1e-5)
    assert DQNModule("PongNoFrameskip-v4").options.learning_rate == 1e-4
