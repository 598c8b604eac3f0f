"""The arithmetic, against values worked on paper."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_lightning import Schedule
from rl_lightning.objectives.losses import (
    clip_values,
    clipped_surrogate,
    policy_gradient_loss,
    quantile_losses,
    td_losses,
)
from rl_lightning.objectives.returns import (
    discounted_returns,
    explained_variance,
    generalized_advantages,
    standardize,
    td_targets,
)
from rl_lightning.policies.actions import Categorical
from rl_lightning.training.evaluation import Score

tensor = torch.tensor


def one_episode(rewards, gamma):
    ends = torch.arange(len(rewards)) == len(rewards) - 1
    return discounted_returns(tensor(rewards), ends, gamma)


@pytest.mark.parametrize(
    ("rewards", "gamma", "expected"),
    [
        ([0.0, 0.0, 1.0], 0.9, [0.81, 0.9, 1]),
        ([1.0, 1.0, 1.0], 0.9, [2.71, 1.9, 1]),
        ([-0.1] * 4 + [10.0], 0.99, [9.2119, 9.406, 9.602, 9.8, 10]),
    ],
)
def test_returns(rewards, gamma, expected):
    assert one_episode(rewards, gamma).tolist() == pytest.approx(expected, abs=1e-4)


def test_standardised_returns_use_the_population_deviation():
    standardised = standardize(one_episode([1.0, 1.0, 1.0], 0.9))
    assert standardised.tolist() == pytest.approx([1.203, 0.043, -1.246], abs=1e-3)


def test_a_single_return_is_left_as_it_is():
    assert standardize(tensor([3.0])).tolist() == [3.0]


@given(
    st.lists(st.tuples(st.floats(-10, 10), st.booleans()), min_size=1, max_size=70), st.floats(0, 1)
)
def test_returns_match_a_plain_loop(steps, gamma):
    expected, following = [], 0.0
    for reward, ends in reversed(steps):
        following = reward + (0 if ends else gamma * following)
        expected.insert(0, following)
    rewards, ends = zip(*steps, strict=True)
    returns = discounted_returns(tensor(rewards), tensor(ends), gamma)
    assert returns.tolist() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("terminated", "expected"), [(False, [1.9426, 1.5036, 0.88]), (True, [1.8493, 1.374, 0.7])]
)
@pytest.mark.parametrize("next_episode", [0.0, 1000.0])
def test_generalized_advantages(terminated, expected, next_episode):
    rewards = tensor([1, 1, 1, next_episode])
    values, next_values = tensor([0.5, 0.4, 0.3, next_episode]), tensor([0.4, 0.3, 0.2, 7])
    targets = td_targets(rewards, next_values, tensor([False, False, terminated, False]), 0.9)
    advantages = generalized_advantages(targets - values, tensor([0, 0, 1, 1]).bool(), 0.9, 0.8)
    assert advantages[:3].tolist() == pytest.approx(expected, abs=1e-4)


def test_policy_gradient_terms_and_direction():
    logits = tensor([[0.6, 0.4], [0.7, 0.3]]).log().requires_grad_()
    log_probs = Categorical(logits.log_softmax(1)).log_prob(tensor([0, 0]))
    loss = policy_gradient_loss(log_probs, tensor([2.0, -1.0]))
    assert loss.item() == pytest.approx((-2 * math.log(0.6) + math.log(0.7)) / 2)
    loss.backward()
    first, second = (logits - 0.1 * logits.grad).softmax(1)[:, 0].tolist()
    assert first > 0.6
    assert second < 0.7


def test_huber_is_quadratic_near_and_linear_far():
    assert td_losses(torch.zeros(2), tensor([0.5, 3.0]), "huber").tolist() == [0.125, 2.5]


def test_the_quantile_loss():
    """Quantile 0, at level 1/4, lies below both targets. Quantile 2, at 3/4, lies between them."""
    low, high = (0.25 * 0.5 + 0.25 * 4) / 2, (0.25 * 1.5 + 0.75 * 2) / 2
    assert quantile_losses(tensor([[0.0, 2.0]]), tensor([[0.5, 4.0]])).tolist() == [low + high]


def test_the_clipped_objective_has_no_gradient_past_the_clip():
    ratios, advantages = tensor([1.5, 1.5, 0.5, 0.5, 1.1]), tensor([1.0, -1, 1, -1, 2])
    log_probs = ratios.log().requires_grad_()
    surrogate = clipped_surrogate(log_probs, torch.zeros(5), advantages, 0.2)
    assert surrogate.loss.item() == pytest.approx(-(1.2 - 1.5 + 0.5 - 0.8 + 2.2) / 5)
    assert surrogate.clip_fraction.item() == pytest.approx(0.8)
    assert surrogate.approx_kl.item() == pytest.approx((0.1 - math.log(0.75**2 * 1.1)) / 5)
    (kl_gradient,) = torch.autograd.grad(surrogate.approx_kl, log_probs, retain_graph=True)
    torch.testing.assert_close(kl_gradient, (ratios - 1) / 5)  # A user's loss may penalise it.
    surrogate.loss.backward()
    assert log_probs.grad.tolist() == pytest.approx([0, 0.3, -0.1, 0, -0.44])


def test_value_clipping():
    clipped = clip_values(tensor([2.0, 0.0, 1.1]), torch.ones(3), tensor(0.25))
    assert clipped.tolist() == pytest.approx([1.25, 0.75, 1.1])


def test_explained_variance():
    targets = tensor([0.0, 2.0])
    assert explained_variance(targets + 5, targets) == 1
    assert explained_variance(targets / 2, targets) == 0.75
    assert explained_variance(targets, torch.ones(2)).isnan()


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Schedule(1, 0), [1, 0.75, 0.5, 0, 0]),
        (Schedule(1, 0.2, fraction=0.5), [1, 0.6, 0.2, 0.2, 0.2]),
        (Schedule(1, 0, "cosine"), [1, 0.85355, 0.5, 0, 0]),
        (Schedule(16, 1, "exponential"), [16, 8, 4, 1, 1]),
    ],
)
def test_schedules(schedule, expected):
    assert [schedule.at(done) for done in (0, 0.25, 0.5, 1, 1.1)] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (10, 2.262), (100, 1.984)])
def test_the_confidence_interval_uses_students_t(count, t):
    score = Score.of([0.0, 2.0] * (count // 2))
    assert (score.mean, score.deviation) == pytest.approx((1, math.sqrt(count / (count - 1))))
    assert score.margin == pytest.approx(t * score.deviation / math.sqrt(count), 1e-3)
