import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rl_lightning.errors import EnvError
from rl_lightning.policies.actions import action_head
from rl_lightning.policies.actor_critic import ActorCritic
from rl_lightning.policies.normalizers import (
    Moments,
    ObservationNormalizer,
    ReturnSummary,
    RewardScale,
)
from rl_lightning.policies.policy import PolicySpec
from rl_lightning.policies.q_policy import QPolicy

VECTOR = spaces.Box(-1, 1, (3,))
POINT = np.zeros(3, np.float32)


def spec(observations=VECTOR, actions=None, **more):
    actions = actions or spaces.Discrete(3)
    return PolicySpec(observation_space=observations, action_space=actions, **more)


def sample(head, outputs, mask=None):
    noise = head.draw_noise(np.random.default_rng(0), (len(outputs),))
    return head.choose(outputs, torch.tensor(noise).float(), mask)


class Spy(nn.Module):
    def __init__(self, space, seen):
        super().__init__()
        self.seen = seen

    def forward(self, observation):
        self.seen[:] = [observation]
        return observation.flatten(1)


def test_gaussian_shapes_and_log_probabilities():
    policy = ActorCritic(spec(actions=spaces.Box(-1, 1, (2,)), log_std_init=-0.5))
    inputs = {"observation": torch.randn(3, 3)}
    noise = torch.randn(3, 2)
    distribution, _ = policy.evaluate(inputs)
    log_probs = distribution.log_prob(policy(inputs, noise).actions)
    assert distribution.mean.shape == (3, 2)
    assert dict(policy.named_parameters())["head.log_std"].shape == (2,)
    when_sampled = (torch.distributions.Normal(0, 1).log_prob(noise) + 0.5).sum(1)
    torch.testing.assert_close(log_probs, when_sampled, atol=1e-5, rtol=0)
    reference = torch.distributions.Normal(distribution.mean, np.exp(-0.5))
    torch.testing.assert_close(distribution.entropy(), reference.entropy().sum(1).float())


def test_samples_follow_the_probabilities_and_the_mask():
    head = action_head(spaces.Discrete(4), 0)
    outputs = torch.tensor([0.1, 0.2, 0.5, 0.2]).log().expand(20_000, 4)
    mask = torch.tensor([True, True, False, True]).expand(20_000, 4)
    shares = sample(head, outputs, mask).bincount(minlength=4) / 20_000
    assert shares.tolist() == pytest.approx([0.2, 0.4, 0, 0.4], abs=0.01)
    assert shares[2] == 0
    expected = -(0.2 * np.log(0.2) + 0.8 * np.log(0.4))
    assert head.distribution(outputs, mask).entropy()[0].item() == pytest.approx(expected)


def test_multi_discrete_is_independent_categoricals():
    head = action_head(spaces.MultiDiscrete([2, 3], start=[5, -1]), 0)
    outputs = torch.randn(500, 5)
    actions = sample(head, outputs)
    parts = [torch.distributions.Categorical(logits=part) for part in outputs.split([2, 3], 1)]
    distribution = head.distribution(outputs, None)
    expected = parts[0].log_prob(actions[:, 0]) + parts[1].log_prob(actions[:, 1])
    torch.testing.assert_close(distribution.log_prob(actions), expected)
    torch.testing.assert_close(distribution.entropy(), parts[0].entropy() + parts[1].entropy())
    assert [column.unique().tolist() for column in head.to_env(actions).T] == [[5, 6], [-1, 0, 1]]


def test_multi_binary_is_bernoulli():
    head = action_head(spaces.MultiBinary(3), 0)
    outputs = torch.tensor([-1.0, 0.0, 2.0]).expand(20_000, 3)
    actions, reference = sample(head, outputs), torch.distributions.Bernoulli(logits=outputs)
    torch.testing.assert_close(actions.float().mean(0), reference.probs[0], atol=0.015, rtol=0)
    expected = reference.log_prob(actions.float()).sum(1)
    torch.testing.assert_close(head.distribution(outputs, None).log_prob(actions), expected)


def test_epsilon_greedy_explores_uniformly_among_allowed_actions():
    policy = QPolicy(spec(actions=spaces.Discrete(4), epsilon=0.3))
    greedy = policy.act(POINT, action_mask=[1, 1, 1, 0])
    noise = torch.tensor(policy.draw_noise(np.random.default_rng(0), (20_000,))).float()
    inputs = {"observation": torch.zeros(20_000, 3), "action_mask": torch.arange(4)[None] < 3}
    shares = policy(inputs, noise).actions.bincount(minlength=4) / 20_000
    expected = [0.8 if action == greedy else 0.1 for action in range(3)] + [0]
    assert shares.tolist() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    "box",
    [
        spaces.Box(-0.1, 0.1, (2,), np.float64),
        spaces.Box(1000, 2000, (2, 2)),
        spaces.Box(np.float32([0, -np.inf, -np.inf]), np.float32([np.inf, 3, np.inf])),
        spaces.Box(-3, 3, (2,), np.int32),
        spaces.Box(0, 1, ()),
    ],
)
def test_actions_stay_in_any_box(box):
    policy = ActorCritic(spec(actions=box, log_std_init=1.0))
    actions = [policy.act(POINT, deterministic=False) for _ in range(100)]
    assert all(box.contains(action) for action in actions)
    assert (np.std(actions, axis=0) > 0).all()


def test_dict_keys_in_another_order_give_the_same_action():
    parts = {"b": spaces.Box(-1, 1, (2,)), "a": spaces.Box(-1, 1, (2,))}
    box = spaces.Box(-1, 1, (1,))
    first = ActorCritic(spec(spaces.Dict(list(parts.items())), box))
    second = ActorCritic(spec(spaces.Dict(list(parts.items())[::-1]), box))
    second.load_state_dict(first.state_dict())
    a, b = np.float32([1, 0]), np.float32([0, -1])
    assert (
        first.act({"a": a, "b": b}) == second.act({"b": b, "a": a}) != first.act({"a": b, "b": a})
    )


@pytest.mark.parametrize(
    ("shape", "seen_shape", "value"),
    [
        ((84, 84, 3), (3, 84, 84), 0.2),
        ((4, 84, 84), (4, 84, 84), 0.2),
        ((5, 5, 8), (8, 5, 5), 0.2),
        ((40, 60), (1, 40, 60), 0.2),
        ((2, 9, 7, 3), (6, 9, 7), 0.2),
        ((128,), (128,), 51),
    ],
)
def test_only_images_are_scaled(shape, seen_shape, value):
    seen = []
    encoder = functools.partial(Spy, seen=seen)
    policy = QPolicy(spec(spaces.Box(0, 255, shape, np.uint8), encoder=encoder, net_arch=[]))
    policy.act(np.full(shape, 51, np.uint8))
    assert seen[0].shape == (1, *seen_shape)
    assert seen[0].unique().tolist() == pytest.approx([value])


@pytest.mark.parametrize("pixel", [0.5, 300])
def test_pixels_that_are_no_bytes_are_refused(pixel):
    policy = QPolicy(spec(spaces.Box(0, 255, (5, 5, 3), np.uint8)))
    policy.act(np.full((5, 5, 3), 200.0))
    with pytest.raises(EnvError, match="does not fit Box"):
        policy.act(np.full((5, 5, 3), pixel))


def test_channels_move_to_the_front_without_mixing_pixels():
    seen = []
    space = spaces.Box(0, 255, (6, 5, 3), np.uint8)
    image = space.sample()
    QPolicy(spec(space, encoder=functools.partial(Spy, seen=seen))).act(image)
    assert np.allclose(seen[0][0] * 255, image.transpose(2, 0, 1))


def test_act_stacks_frames_until_reset():
    seen = []
    policy = QPolicy(
        spec(spaces.Box(0, 99, (1,)), frame_stack=3, encoder=functools.partial(Spy, seen=seen))
    )
    stacks = []
    for frame in (1, 2, 3, 4, 11, 12):
        if frame == 11:
            policy.reset()
        policy.act([frame])
        stacks.append(seen[0].flatten().tolist())
    assert stacks == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4], [11, 11, 11], [11, 11, 12]]


def test_questions_without_an_answer_say_so():
    with pytest.raises(NotImplementedError, match="QPolicy learns no probabilities"):
        QPolicy(spec()).probabilities(POINT)
    with pytest.raises(NotImplementedError, match="ActorCritic learns no Q-values"):
        ActorCritic(spec()).q_values(POINT)
    with pytest.raises(NotImplementedError, match="baseline=True"):
        ActorCritic(spec(critic=False)).value(POINT)
    with pytest.raises(NotImplementedError, match="Continuous"):
        ActorCritic(spec(actions=VECTOR)).probabilities(POINT)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.0],), r"shape \(1,\).*declares \(3,\)"),
        (([0, np.nan, 0],), "not finite"),
        ((POINT, True, [0, 0, 0]), "forbids every action"),
        ((POINT, True, [0, -np.inf, 0]), "values other than 1"),
        ((POINT, True, [1, 0]), "2 entries, not 3"),
    ],
)
def test_act_refuses_bad_input(arguments, message):
    with pytest.raises(EnvError, match=message):
        QPolicy(spec()).act(*arguments)


@given(st.lists(st.lists(st.floats(-100, 100), min_size=1, max_size=5), min_size=1, max_size=5))
def test_the_normaliser_has_the_moments_of_all_that_it_saw(batches):
    normalizer = ObservationNormalizer(())
    for batch in batches:
        normalizer.observe(Moments.of(np.array(batch)))
    everything = np.concatenate(batches)
    mean, deviation = normalizer.figures[0].tolist()
    assert mean == pytest.approx(everything.mean(), abs=1e-3)
    assert deviation**2 == pytest.approx(everything.var(), rel=1e-4, abs=1e-3)


def test_rewards_are_scaled_and_never_clipped():
    scale = RewardScale()
    scale.observe(ReturnSummary.of(np.zeros(4)))
    assert scale.unit == 1
    scale.observe(ReturnSummary.of(np.array([3.0, -3, 3, 3])))
    assert scale.unit.item() == pytest.approx(4.5**0.5)
    scale.observe(ReturnSummary.of(np.array([1000.0] + [0.0] * 10_000)))
    assert scale(torch.tensor([1000.0, 500.0])).tolist() == [10, 5]
