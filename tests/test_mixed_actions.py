"""`Dict` and `Tuple` actions, with choices and amounts side by side."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from helpers import (
    BEST,
    LAST,
    RUN,
    StopAt,
    assert_same_run,
    fit,
    learner,
    mean_return,
    quiet_fit,
    small,
)
from torch.distributions import Bernoulli, Categorical, Normal
from toy_envs import Console

from rl_lightning import export, load_policy
from rl_lightning.errors import OptionError

pytestmark = pytest.mark.lowest


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce"])
def test_all_parts_are_learned_and_exported(algorithm):
    fit(learner(algorithm, Console, total_timesteps=3000, eval_freq=3000, learning_rate=0.01))
    policy = load_policy(BEST)
    assert mean_return(policy, Console()) > 4 * 2.8

    lamps, masks = np.float32([[0], [1]]), np.array([[1, 1, 1, 1, 1, 1, 0]] * 2, bool)
    actions, _ = policy.act_batch(lamps, action_mask=masks)
    assert actions["tool"].tolist() == [5, 6]
    signature = export(BEST, "policy.onnx")
    assert list(signature["outputs"]) == ["action.dials.0", "action.dials.1", "action.tool"]
    feeds = {"observation": lamps, "action_mask": masks}
    outputs = onnxruntime.InferenceSession("policy.onnx").run(None, feeds)
    for output, expected in zip(outputs, [*actions["dials"], actions["tool"]], strict=True):
        assert output == pytest.approx(expected, abs=1e-5)


def test_the_parts_are_independent_draws():
    head = small("ppo", Console).policy.head
    outputs, noise = torch.randn(5, head.size), head.draw_noise(np.random.default_rng(0), (5,))
    actions = head.choose(outputs, torch.tensor(noise).float(), None)
    parts = [
        (Normal(outputs[:, :1], 1), actions[:, :1]),
        (Bernoulli(logits=outputs[:, 1:3]), actions[:, 1:3]),
        (Categorical(logits=outputs[:, None, 3:]), actions[:, 3:]),
    ]
    joint = head.distribution(outputs, None)
    log_probs = sum(part.log_prob(own).sum(1) for part, own in parts)
    torch.testing.assert_close(joint.log_prob(actions), log_probs)
    torch.testing.assert_close(joint.entropy(), sum(part.entropy().sum(1) for part, _ in parts))


@pytest.mark.parametrize("options", [dict(n_workers=1), dict(recurrent=True, memory_size=4)])
def test_a_run_resumes_exactly(options):
    def build():
        return small("ppo", Console, n_steps=9, total_timesteps=200, **options)

    fit(build(), default_root_dir="whole")
    fit(build(), callbacks=[StopAt(50)])
    fit(build(), LAST)
    assert_same_run(RUN, "whole" / RUN)


def test_a_vector_environment_takes_them():
    assert quiet_fit(small("ppo", SyncVectorEnv([Console] * 2))).progress.last_evaluation > 0


def test_dqn_points_to_ppo():
    with pytest.raises(OptionError, match=r"DQN needs a Discrete.*PPOModule"):
        small("dqn", Console)
