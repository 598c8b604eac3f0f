"""Modules are subclassed, frozen and copied as any LightningModule is."""

import copy
import itertools
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    BEST,
    LAST,
    RUN,
    StopAt,
    assert_same,
    cli,
    curves,
    fit,
    quiet_fit,
    saved,
    small,
    trainer,
)
from lightning import Callback
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor, WeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch import nn
from toy_envs import Counter

from rl_lightning import DQNModule, PPOModule, Schedule, export, load_policy
from rl_lightning.errors import CheckpointError, OptionError
from rl_lightning.policies.actor_critic import ActorCritic


class FixesOptions(PPOModule):
    def __init__(self, width, rate=1e-3, **options):
        super().__init__(net_arch=[width], n_steps=8, learning_rate=Schedule(2 * rate), **options)
        self.save_hyperparameters()


class OverridesHooks(DQNModule):
    def configure_callbacks(self):
        return [LearningRateMonitor("step")]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = "mine"

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


class Normed(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8))


def test_a_subclass_is_rebuilt_from_its_own_arguments():
    fit(FixesOptions(7, env=Counter, total_timesteps=256, eval_freq=64), max_epochs=1)
    cli("fit", "--ckpt_path", LAST, "--trust")
    cli("test", "--ckpt_path", BEST, "--trust")
    cli("fit", "--config", RUN / "config.yaml")
    module = FixesOptions.load_from_checkpoint(LAST, trust=True)
    assert (module.num_timesteps, module.options.net_arch) == (256, [7])
    assert module.options.learning_rate == Schedule(2e-3)


def test_hooks_need_no_call_to_super():
    fit(small("dqn", cls=OverridesHooks), callbacks=[StopAt(200)])
    module = fit(small("dqn", cls=OverridesHooks), LAST)
    assert module.note == "mine"
    assert "lr-Adam" in curves()
    assert_same(module.state_dict(), quiet_fit(small("dqn")).state_dict())


def test_nor_do_a_mixins():
    class Notes:
        def on_save_checkpoint(self, checkpoint):
            checkpoint["note"] = "a mixin's"

    noted = type("Noted", (Notes, DQNModule), {})
    fit(small("dqn", cls=noted), callbacks=[StopAt(200)])
    assert saved()["note"] == "a mixin's"
    resumed = fit(small("dqn", cls=noted), LAST)
    assert_same(resumed.state_dict(), quiet_fit(small("dqn")).state_dict())


class Capped(ActorCritic):
    def forward(self, inputs, noise):
        choice = super().forward(inputs, noise)
        return choice._replace(env_actions=choice.env_actions.clamp(max=-1.5))


class CappedPPO(PPOModule):
    def build_policy(self, spec):
        return Capped(spec)


def test_a_subclass_of_a_policy_is_loaded_and_exported_as_itself():
    fit(small("ppo", "Pendulum-v1", cls=CappedPPO, total_timesteps=1))
    with pytest.raises(CheckpointError, match="test_subclasses:Capped"):
        load_policy(BEST)
    for policy in (load_policy(BEST, trust=True), load_policy(BEST, policy_class=Capped)):
        assert policy.act([1, 0, 0]) == policy.act_batch([[1, 0, 0]])[0] == -1.5
    cli("export", "--ckpt_path", BEST, "--output=policy.pt2", "--trust")
    assert torch.export.load("policy.pt2").module()(torch.ones(1, 3))[0] == -1.5

    own_act = type("OwnAct", (ActorCritic,), {"act": lambda *_: 0})
    with pytest.raises(OptionError, match=r"would leave out OwnAct\.act"):
        export(BEST, "policy.pt2", policy_class=own_act)


def test_a_rate_that_a_callback_sets_holds_under_a_schedule_and_after_a_resume():
    rates = []

    def lower(trainer, module, *_):
        (group,) = trainer.optimizers[0].param_groups
        rates.append(group["lr"])
        if module.num_timesteps == 64:
            group["lr"] = 1e-5

    def run(*stop, **arguments):
        module = small("ppo", learning_rate="lin_0.006", total_timesteps=192)
        fit(module, callbacks=[LambdaCallback(on_train_batch_end=lower), *stop], **arguments)

    run(StopAt(128))
    run(ckpt_path=LAST)
    assert rates == pytest.approx([0.006, 0.005, 1e-5, 1e-5, 1e-5, 1e-5])


@pytest.mark.parametrize("method", ["lr_find", "scale_batch_size"])
def test_the_tuner_is_refused(method):
    with pytest.raises(OptionError, match=f"{method}.*Use tune"):
        getattr(Tuner(trainer()), method)(small("ppo"))


def test_a_loss_may_be_a_plain_tensor_and_changes_what_is_learned():
    class Penalised(PPOModule):
        def loss(self, batch):
            loss = super().loss(batch)
            return loss.value + 100 * loss.diagnostics["approx_kl"]

    plain, penalised = (
        quiet_fit(small("ppo", cls=cls, learning_rate=0.01)) for cls in (None, Penalised)
    )
    point = np.float32([0, 0, 0.1, 0.5])
    drift = [abs(each.policy.probabilities(point)[0] - 0.5) for each in (plain, penalised)]
    assert drift[1] < drift[0] / 2


def test_weights_can_be_frozen_and_thawed_during_a_run():
    snapshots = []

    def toggle(_, module, *__):
        snapshots.append(copy.deepcopy(module.policy.encoder.state_dict()))
        module.policy.encoder.requires_grad_(len(snapshots) in (2, 4))

    module = small("ppo", encoder=Normed, total_timesteps=160, normalize_observations=False)
    module.policy.encoder.requires_grad_(False)
    quiet_fit(module, callbacks=[LambdaCallback(on_train_batch_start=toggle)])
    for name in ("custom.0.weight", "custom.1.running_mean"):
        moved = [not torch.equal(a[name], b[name]) for a, b in itertools.pairwise(snapshots)]
        assert moved == [False, True, False, True]


def test_batch_norm_survives_a_minibatch_of_one_row():
    module = small("ppo", encoder=Normed, n_envs=1, n_steps=65, batch_size=64, total_timesteps=65)
    assert quiet_fit(module).policy.encoder.custom[1].num_batches_tracked == 2


def test_a_module_can_be_copied_before_during_and_after_a_run():
    module = pickle.loads(pickle.dumps(small("dqn")))
    half = copy.deepcopy(quiet_fit(module, callbacks=[StopAt(200)]))
    assert_same(quiet_fit(half).state_dict(), quiet_fit(small("dqn")).state_dict())
    averaged = quiet_fit(small("ppo"), callbacks=[WeightAveraging()])
    assert not torch.equal(
        averaged.policy.actor[0].weight, quiet_fit(small("ppo")).policy.actor[0].weight
    )


def test_a_callbacks_state_never_makes_a_checkpoint_unreadable():
    def keeps(value):
        return type("Keeps", (Callback,), {"state_dict": lambda _: {"kept": value}})()

    fit(small("ppo"), callbacks=[keeps(np.mean([1.0, 2.0]))])
    assert saved()["callbacks"]["Keeps"] == {"kept": 1.5}
    assert load_policy(LAST)
    with pytest.raises(CheckpointError, match=r"would hold Python objects \(pathlib"):
        fit(small("ppo"), callbacks=[keeps(Path())])


def test_a_scheduler_that_nothing_would_step_is_refused():
    class Scheduled(PPOModule):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    with pytest.raises(OptionError, match="Give learning_rate a schedule"):
        fit(small("ppo", cls=Scheduled))


def test_a_misspelt_info_key_is_reported(capsys):
    quiet_fit(small("ppo", Counter, info_keys=["success", "sucess"], total_timesteps=10))
    assert "never in info: sucess." in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
def test_a_users_own_lightning_cli(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")  # A build would take most of the time.
    LightningCLI(
        FixesOptions,
        args=["fit", "--model.width=4", "--trainer.max_steps=1", "--trainer.accelerator=cpu"],
    )
    assert saved()["hyper_parameters"]["net_arch"] == [4]


def test_spawned_ranks_share_one_folder():
    flags = ["--trainer.strategy=ddp_spawn", "--trainer.devices=2", "--model.total_timesteps=1"]
    subprocess.run([sys.executable, "-m", "rl_lightning", "fit", *flags], check=True)
    assert list(RUN.parent.iterdir()) == [RUN]
    assert len(saved()["rl_lightning"]["resume"]["ranks"]) == 2
