"""Whatever a user's code does, a traced run ends as an eager one would."""

import numpy as np
import pytest
import torch
from helpers import assert_same, curves, fit, quiet_fit, small
from lightning import Callback
from test_compile import SeesEveryStep
from torch import nn


@pytest.fixture(autouse=True)
def without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")


class Encoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.gain = 0.0
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, observation):
        return observation * self.gain


class ThroughNumPy(Encoder):
    def forward(self, observation):
        return torch.from_numpy(np.clip(observation.numpy(), -5, 5))


class ThroughAList(Encoder):
    def forward(self, observation):
        return torch.tensor(observation.tolist())


class NumPyNoise(Encoder):
    def forward(self, observation):
        return observation + np.random.normal()


class Selects(Encoder):
    def forward(self, observation):
        return observation / (1 + len(observation[observation > 0]))


class Reassigns(Encoder):
    def forward(self, observation):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * observation.mean(0)
        return observation - self.mean


class OpenTheGate(Callback):
    def on_train_batch_end(self, _, module, *__):
        module.policy.encoder.custom.gain = float(module.num_timesteps > 100)


@pytest.mark.parametrize(
    ("encoder", "reason"),
    [
        (Encoder, "with traced acting and updates"),
        (ThroughNumPy, "out of torch"),
        (ThroughAList, "out of torch"),
        (NumPyNoise, "random numbers"),
        (Selects, "indexing by a mask"),
        (Reassigns, "assigns to `mean`"),
    ],
)
def test_nothing_is_frozen_into_acting_updates_or_evaluation(encoder, reason, capsys):
    eager, traced = (
        fit(
            small("ppo", encoder=encoder, compile=setting, total_timesteps=300, eval_freq=100),
            callbacks=[OpenTheGate()] * (encoder is Encoder),
        )
        for setting in (False, True)
    )
    assert reason in capsys.readouterr().out
    torch.testing.assert_close(traced.state_dict(), eager.state_dict())
    scores = (curves(module.run_folder)["eval/episode_return"] for module in (eager, traced))
    assert_same(*scores)


class Shrink(Callback):
    def on_train_batch_end(self, _, module, *__):
        for weight in module.policy.parameters():
            weight.data = weight.data * 0.9


class ForgetMoments(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.optimizers[0].state.clear()


@pytest.mark.parametrize("callback", [Shrink, ForgetMoments])
@pytest.mark.parametrize("setting", [False, True])
@pytest.mark.lowest
def test_a_callback_may_replace_weights_or_adams_state(callback, setting):
    stock = quiet_fit(small("ppo", total_timesteps=200), callbacks=[callback(), SeesEveryStep()])
    quick = quiet_fit(small("ppo", total_timesteps=200, compile=setting), callbacks=[callback()])
    torch.testing.assert_close(quick.state_dict(), stock.state_dict())
