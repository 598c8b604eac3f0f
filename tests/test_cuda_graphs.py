"""On CUDA, graphs give the results of Lightning's own backward and step."""

import pytest
import torch
from helpers import LAST, RUN, StopAt, assert_same_run, curves, fit, quiet_fit, small
from lightning import Callback
from test_compile import CASES, Branches, SeesEveryStep, build
from test_devices import task
from test_traces import Shrink

from rl_lightning import PPOModule

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]
CUDA = dict(accelerator="cuda", devices=1)


@pytest.mark.parametrize("case", CASES)
def test_all_paths_agree(case, capsys):
    listener = SeesEveryStep()
    stock = fit(build(case), callbacks=[listener], default_root_dir="stock", **CUDA)
    graphed = fit(build(case, compile=True), **CUDA)
    expected = "captured acting." if case == "reinforce" else "captured acting and updates"
    assert expected in capsys.readouterr().out
    torch.testing.assert_close(graphed.state_dict(), stock.state_dict(), atol=1e-4, rtol=1e-4)
    assert graphed.num_updates == listener.steps
    losses = (dict(curves(folder)["train/loss"]) for folder in (RUN, "stock" / RUN))
    assert next(losses) == pytest.approx(next(losses), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_run_resumes_bit_for_bit(case):
    fit(build(case, compile=True), default_root_dir="unbroken", **CUDA)
    fit(build(case, compile=True), callbacks=[StopAt(250)], **CUDA)
    fit(build(case, compile=True), LAST, **CUDA)
    assert_same_run(RUN, "unbroken" / RUN)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_cnn_resumes_bit_for_bit(algorithm, capsys):
    def module():
        return small(algorithm, task("channels last")[0], compile=True)

    fit(module(), default_root_dir="unbroken", **CUDA)
    fit(module(), callbacks=[StopAt(250)], **CUDA)
    fit(module(), LAST, **CUDA)
    assert capsys.readouterr().out.count("captured acting and updates") == 3
    assert_same_run(RUN, "unbroken" / RUN)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_does_not_wait_between_updates():
    class Strict(PPOModule):
        def update(self, batch):
            torch.cuda.set_sync_debug_mode("error" if self.num_updates else "default")
            try:
                return super().update(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    assert quiet_fit(small("ppo", cls=Strict, compile=True), **CUDA).num_updates > 10
    with pytest.raises(RuntimeError, match="synchronizing"):  # A veto must reach the host.
        quiet_fit(small("ppo", cls=Strict, compile=True, target_kl=9), **CUDA)


def test_a_number_that_changes_is_not_frozen_into_the_loss(capsys):
    class Anneal(Callback):
        def on_train_batch_start(self, _, module, *__):
            module.penalty = 0.5 if module.num_timesteps < 100 else 500.0

    eager, graphed = (
        quiet_fit(build("ppo", compile=c), callbacks=[Anneal()], **CUDA) for c in (False, True)
    )
    assert "eagerly" not in capsys.readouterr().out
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)


class CopiesFromTheHost(PPOModule):
    def loss(self, batch):
        return super().loss(batch).value * torch.tensor(2.0, device=self.device)


@pytest.mark.parametrize("cls", [Branches, CopiesFromTheHost])
def test_a_loss_that_cannot_be_recorded_runs_eagerly(cls, capsys):
    eager, tried = (quiet_fit(build("ppo", cls=cls, compile=c), **CUDA) for c in (False, True))
    assert "Updating eagerly" in capsys.readouterr().out
    torch.testing.assert_close(tried.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("more", [[], [SeesEveryStep()]], ids=["flat", "stock"])
def test_weights_may_be_given_new_memory(more):
    eager, graphed = (
        quiet_fit(small("ppo", compile=c), callbacks=[Shrink(), *more], **CUDA)
        for c in (False, True)
    )
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)
