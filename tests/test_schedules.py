"""Scheduled options reach each update."""

import numpy as np
import pytest
import torch
from helpers import DISCRETE, curves, fit, quiet_fit, small


def test_schedules_reach_the_optimiser_and_the_loss():
    module = small(
        "ppo",
        total_timesteps=128,
        log_freq=32,
        learning_rate="lin_0.004",
        clip_range=lambda left: 0.4 * left,
        ent_coef={"start": 0, "end": 0.08},
    )
    seen, loss = [], module.loss

    def note(batch):
        rate = module.trainer.optimizers[0].param_groups[0]["lr"]
        seen.append(
            (rate, module.coefficients.clip_range.item(), module.coefficients.ent_coef.item())
        )
        return loss(batch)

    module.loss = note
    fit(module)
    expected = [(0.004, 0.4, 0), (0.003, 0.3, 0.02), (0.002, 0.2, 0.04), (0.001, 0.1, 0.06)]
    assert np.allclose(seen[::4], expected)
    logged = [value for _, value in curves()["train/clip_range"]]
    assert logged == pytest.approx([0.4, 0.3, 0.2, 0.1])


@pytest.mark.parametrize("algorithm", DISCRETE)
def test_a_run_of_one_block_learns_from_it(algorithm):
    more = dict(train_freq=64, learning_starts=0) if algorithm == "dqn" else {}
    module = small(algorithm, total_timesteps=1, learning_rate="lin_0.01", **more)
    before = torch.cat([weight.detach().flatten() for weight in module.policy.parameters()])
    after = torch.cat([weight.flatten() for weight in quiet_fit(module).policy.parameters()])
    assert (after - before).abs().max() > 0.009
