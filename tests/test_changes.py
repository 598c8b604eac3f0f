"""Whatever a user's code changes during a run, the quick path gives eager's result."""

import numpy as np
import pytest
import torch
from helpers import LAST, RUN, StopAt, after_blocks, assert_same_run, fit, quiet_fit, small
from lightning import Callback
from lightning.pytorch.callbacks import LambdaCallback
from test_compile import SeesEveryStep
from torch import nn

from rl_lightning import DQNModule, PPOModule
from rl_lightning.compiling.quick import Quick

KNOBS = {}


@pytest.fixture(autouse=True)
def without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Tunable(PPOModule):
    def __init__(self, env, **options):
        super().__init__(env, **options)
        KNOBS.update(gain=1.0, sign=torch.abs, late=0, table=np.ones(2, np.float32))
        self.number, self.held = np.float32(1), torch.ones(())
        self.register_buffer("buffer", torch.ones(()))

    def loss(self, batch):
        loss = super().loss(batch)
        weight = self.number * self.held * self.buffer * KNOBS["gain"] * KNOBS["table"][1]
        bonus = KNOBS["sign"](loss.diagnostics["entropy"]) * weight
        return loss.value - 0.01 * bonus + KNOBS["late"] * loss.diagnostics["approx_kl"]


def group(module):
    return module.trainer.optimizers[0].param_groups[0]


def first_layer(module):
    return module.policy.actor[0]


# Each gets a number that rises from block to block. Then: whether the quick path is kept.
CHANGES = {
    "a global": (lambda _, n: KNOBS.update(gain=-50.0 * n), True),
    "a NumPy number": (lambda m, n: setattr(m, "number", np.float32(-50 * n)), True),
    "an array's entry": (lambda _, n: KNOBS["table"].fill(-50 * n), True),
    "a tensor": (lambda m, n: setattr(m, "held", torch.tensor(-50.0 * n)), True),
    "a buffer": (lambda m, n: setattr(m, "buffer", torch.tensor(-50.0 * n)), True),
    "a term that is 0 in each first batch": (lambda _, n: KNOBS.update(late=100.0 * n), True),
    "a function": (lambda _, n: KNOBS.update(sign=lambda x: -500 * x), True),
    "weight decay": (lambda m, _: group(m).update(weight_decay=1.0), True),
    "a layer": (lambda m, _: m.policy.actor.__setitem__(1, nn.ReLU()), True),
    "frozen weights": (lambda m, _: m.policy.critic.requires_grad_(False), True),
    "betas in every block": (lambda m, n: group(m).update(betas=(1 / n, 0.9)), False),
    "a backward": (lambda _, n: KNOBS.update(sign=lambda x: 500 * Reverse.apply(x)), False),
    "a layer's hook": (lambda m, _: first_layer(m).register_forward_hook(lambda *a: -a[2]), False),
    "a weight's hook": (lambda m, _: first_layer(m).weight.register_hook(torch.neg), False),
}


def weights(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def changing(change):
    return after_blocks(lambda m: m.num_timesteps > 320 and change(m, m.num_timesteps // 32 - 9))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(name, capsys):
    change, stays_quick = CHANGES[name]

    def run(*callbacks, **options):
        module = small("ppo", cls=Tunable, total_timesteps=512, learning_rate=3e-3, **options)
        return weights(quiet_fit(module, callbacks=list(callbacks)))

    unchanged, stock = run(), run(changing(change), SeesEveryStep())
    capsys.readouterr()
    assert (
        torch.dist(run(changing(change), compile=True), stock) < torch.dist(unchanged, stock) / 100
    )
    assert ("eagerly" not in capsys.readouterr().out) == stays_quick


@pytest.mark.parametrize("name", ["a global", "a function", "betas in every block"])
def test_a_run_with_changes_resumes_exactly(name):
    def run(*stop, **arguments):
        module, change = small("ppo", cls=Tunable, compile=True), changing(CHANGES[name][0])
        change.on_train_start = change.on_train_batch_end
        fit(module, callbacks=[change, *stop], **arguments)

    run(default_root_dir="whole")
    run(StopAt(352))
    run(StopAt(448), ckpt_path=LAST)
    run(ckpt_path=LAST)
    assert_same_run(RUN, "whole" / RUN)


class Scaled(DQNModule):
    def scale(self):
        return KNOBS["gain"]

    def loss(self, batch):
        loss = super().loss(batch)
        return loss.value + self.scale() * self.policy.q_network.layers[0].weight.square().sum()


class InLearn(Scaled):
    def update(self, batch):
        KNOBS["gain"] = float(self.num_updates % 3)
        return super().update(batch)


def late(change):
    """Long after the first calls, in the middle of a block."""

    class Late(Scaled):
        def update(self, batch):
            if self.num_updates == 80:
                change(self)
            return super().update(batch)

    return Late


class AfterEpisodes(Callback):
    def on_episode_end(self, trainer, module, episode):
        KNOBS["gain"] = float(module.num_timesteps > 450 and episode.length % 2)


@pytest.mark.parametrize(
    ("cls", "callbacks"),
    [
        (type("BySteps", (Scaled,), {"scale": lambda m: m.num_timesteps // 470}), []),
        (type("ByUpdates", (Scaled,), {"scale": lambda m: m.num_updates // 71}), []),
        (InLearn, []),
        (late(lambda _: KNOBS.update(gain=1.0)), []),
        (late(lambda m: group(m).update(weight_decay=1.0)), []),
        (late(lambda m: m.policy.q_network.layers.__setitem__(1, nn.Tanh())), []),
        (late(lambda m: m.policy.q_network.layers[2].requires_grad_(False)), []),
        (Scaled, [AfterEpisodes()]),
    ],
)
@pytest.mark.lowest
def test_a_change_inside_a_block_takes_effect_at_once(cls, callbacks, capsys):
    def run(setting):
        KNOBS["gain"] = 0.0
        module = small("dqn", cls=cls, compile=setting, log_freq=1000, eval_freq=0)
        return weights(quiet_fit(module, callbacks=callbacks))

    torch.testing.assert_close(run(True), run(False))
    assert "eagerly" not in capsys.readouterr().out


def test_an_assignment_to_data_is_not_dropped(capsys):
    class Clamps(Scaled):
        def scale(self):
            bias = self.target.q_network.layers[0].bias
            bias.data = bias.data + 0.1
            return 0

    eager, quick = (weights(quiet_fit(small("dqn", cls=Clamps, compile=c))) for c in (False, True))
    assert torch.equal(eager, quick)
    assert "Updating eagerly, because it assigns to a tensor's attribute" in capsys.readouterr().out


def test_weights_may_be_frozen_as_the_first_block_starts():
    freeze = LambdaCallback(
        on_train_batch_start=lambda _, m, *__: first_layer(m).requires_grad_(False)
    )
    module = quiet_fit(small("ppo", total_timesteps=64), callbacks=[freeze])
    assert torch.equal(first_layer(module).weight, first_layer(small("ppo")).weight)


@pytest.mark.parametrize(("callbacks", "checks"), [([], 1), ([Callback()], 64 + 3)])
def test_only_the_users_code_costs_checks_and_then_one_a_block(callbacks, checks, monkeypatch):
    names, check = [], Quick._check
    monkeypatch.setattr(Quick, "_check", lambda quick: names.append(quick.name) or check(quick))
    quiet_fit(small("ppo", compile=True, eval_freq=0), callbacks=callbacks)
    assert names.count("Updating") == checks  # Of 76 updates, in 19 blocks.
