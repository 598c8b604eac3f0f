"""Precisions and devices. `make test-gpu` runs the tests that need a GPU."""

import functools
import types

import pytest
import torch
from helpers import ALGORITHMS, BEST, DISCRETE, LAST, StopAt, assert_same, fit, quiet_fit, small
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from test_spaces import OBSERVATIONS, QUICK
from toy_envs import OneStep, Recall, spaces

from rl_lightning import load_policy
from rl_lightning.experience.batches import to_device

HAS_GPU = CUDAAccelerator.is_available() or MPSAccelerator.is_available()
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
GPU = dict(accelerator="gpu", devices=1)


def on_gpu(test):
    return ON_GPU[0](ON_GPU[1](test))


def scaled_half():
    """What `16-mixed` does on a GPU, on the CPU."""
    return dict(plugins=[MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**10))])


SETUPS = [
    pytest.param(lambda: dict(precision="bf16-mixed"), id="cpu-bf16"),
    pytest.param(scaled_half, id="cpu-16"),
    *(
        pytest.param(
            lambda p=precision: dict(precision=p, **GPU), id=f"gpu-{precision}", marks=ON_GPU
        )
        for precision in ("32", "bf16-mixed", "16-mixed")
    ),
]


def test_clipping_needs_no_foreach_kernels_which_mps_lacks(monkeypatch):
    monkeypatch.setattr("torch.nn.utils.clip_grad._has_foreach_support", lambda *_: False)
    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda _: False)
    through_lightning = LambdaCallback(on_before_optimizer_step=lambda *_: None)
    assert quiet_fit(small("ppo", total_timesteps=1), callbacks=[through_lightning]).num_updates


@pytest.mark.parametrize(("device", "waits"), [("mps", True), ("cuda", False)])
def test_only_on_cuda_may_a_copy_outlast_its_call(device, waits):
    column = types.SimpleNamespace(to=lambda _, non_blocking: not non_blocking)
    assert to_device((column,), torch.device(device)) == (waits,)


def task(name):
    space, observations = OBSERVATIONS[name]
    return lambda: OneStep(space, spaces.Discrete(2), observations, [1, 0]), observations


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("algorithm", DISCRETE)
def test_each_precision_learns(algorithm, setup):
    env, observations = task("nested")
    fit(small(algorithm, env, **QUICK[algorithm], normalize_observations=True), **setup())
    assert [load_policy(LAST).act(observation) for observation in observations] == [1, 0]


@pytest.mark.parametrize("setup", SETUPS)
def test_gradients_are_clipped_at_their_true_scale(setup):
    module = small("ppo", max_grad_norm=1e-2, total_timesteps=1, n_epochs=1, batch_size=None)
    arguments = setup()
    if arguments.get("precision") == "16-mixed":  # The default scale overflows, and skips the step.
        arguments = dict(
            plugins=[MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler("cuda", 2.0**10))],
            **GPU,
        )
    quiet_fit(module, **arguments)
    means = [state["exp_avg"] for state in module.trainer.optimizers[0].state.values()]
    assert torch.nn.utils.get_total_norm(means).item() == pytest.approx(1e-3, 1e-2)


@pytest.mark.parametrize("setup", SETUPS)
def test_the_first_ratio_is_one_in_any_precision(setup):
    module = small("ppo", "Pendulum-v1", n_epochs=1, batch_size=None, total_timesteps=100)
    quiet_fit(module, **setup())
    assert module.trainer.callback_metrics["train/approx_kl"].abs() < 1e-7


@pytest.mark.parametrize("setup", SETUPS)
def test_sac_learns_in_each_precision(setup):
    space, observations = OBSERVATIONS["nested"]
    env = functools.partial(OneStep, space, spaces.Box(-1, 1, (1,)), observations, [[0.8], [-0.8]])
    options = dict(demonstrations=lambda _: [0.0], cloning_steps=10, imitation_half_life=1)
    fit(small("sac", env, learning_rate=0.01, gradient_steps=3, **options), **setup())
    actions = [load_policy(LAST).act(observation)[0] for observation in observations]
    assert actions == pytest.approx([0.8, -0.8], abs=0.3)


def test_loss_scaling_resumes_exactly():
    fit(small("ppo"), callbacks=[StopAt(200)], **scaled_half())
    resumed, unbroken = (
        fit(small("ppo"), LAST, **scaled_half()),
        quiet_fit(small("ppo"), **scaled_half()),
    )
    assert_same(resumed.state_dict(), unbroken.state_dict())


@on_gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_checkpoint_moves_between_devices(algorithm):
    fit(small(algorithm), callbacks=[StopAt(200)], **GPU)
    fit(small(algorithm), LAST, callbacks=[StopAt(400)])
    module = fit(small(algorithm), LAST, **GPU)
    assert module.num_timesteps >= 600
    assert module.run_folder.name == "version_0"
    assert load_policy(BEST).device.type == "cpu"


@on_gpu
@pytest.mark.parametrize("algorithm", DISCRETE)
def test_images_reach_the_gpu_as_bytes(algorithm):
    env, observations = task("channels last")
    module, seen = small(algorithm, env, **{**QUICK[algorithm], "learning_rate": 3e-4}), set()

    def note(_, arguments):
        seen.add((arguments[0].dtype, arguments[0].device.type != "cpu"))

    module.policy.encoder.preparations[0].register_forward_pre_hook(note)
    quiet_fit(module, **GPU)
    assert (torch.uint8, True) in seen
    assert {dtype for dtype, _ in seen} == {torch.uint8}
    assert [module.policy.act(observation) for observation in observations] == [1, 0]


@on_gpu
def test_memory_and_masks_match_the_cpu():
    options = dict(recurrent=True, total_timesteps=64)
    on_cpu, on_device = (quiet_fit(small("ppo", Recall, **options), **where) for where in ({}, GPU))
    torch.testing.assert_close(on_device.state_dict(), on_cpu.state_dict(), atol=1e-3, rtol=1e-3)
