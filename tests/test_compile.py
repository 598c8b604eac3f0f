"""The compiled path gives the eager path's results, or steps aside and says why.

A build takes many seconds, so the tests keep to a few networks, and one worker runs them all.
"""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    LAST,
    RUN,
    SWITCHES,
    StopAt,
    assert_same,
    assert_same_run,
    curves,
    fit,
    learning_curves,
    quiet_fit,
    small,
)
from lightning import Callback
from torch import nn
from toy_envs import Console, Recall

from rl_lightning import PPOModule
from rl_lightning.compiling import builds, inductor, one_hots, rewrites, running
from rl_lightning.compiling.programs import Program, Uncompilable

pytestmark = [
    pytest.mark.skipif(not shutil.which("g++") and not shutil.which("clang++"), reason="no C++"),
    pytest.mark.xdist_group("builds"),
]

FALLING = {"start": 2e-3, "end": 0}


class PenalisedPPO(PPOModule):
    """A user's own loss."""

    def __init__(self, env, *, penalty=0.5, **options):
        super().__init__(env, **options)
        self.penalty = penalty

    def loss(self, batch):
        loss = super().loss(batch)
        penalty = torch.tensor(self.penalty) * loss.diagnostics["approx_kl"]
        return loss._replace(value=loss.value + penalty)


CASES = {
    "dqn": (
        "dqn",
        "Taxi-v4",
        # A round's second batch is a view at an odd offset.
        dict(layer_norm=True, normalize_rewards=True, tau=0.5, gradient_steps=2, batch_size=13,
             **SWITCHES, n_quantiles=4),
    ),
    "ppo": (
        "ppo",
        "Pendulum-v1",
        # 34 rows leave a last minibatch of 2, which runs eagerly.
        dict(cls=PenalisedPPO, n_steps=17, target_kl=5e-4, clip_range_vf=0.2, ent_coef=FALLING,
             optimizer="torch.optim.AdamW"),
    ),
    "reinforce": ("reinforce", Console, dict(ent_coef=0.01)),
    "sac": ("sac", "Pendulum-v1", dict(demonstrations=lambda _: [1], cloning_steps=3)),
    "recurrent": ("ppo", Recall, dict(recurrent=True, sequence_length=4, memory_size=8)),
}  # fmt: skip


def build(case, **changes):
    algorithm, env, options = CASES[case]
    return small(algorithm, env, **{"learning_rate": FALLING, **options, **changes})


class SeesEveryStep(Callback):
    """Sends updates through Lightning's own backward and the optimiser's own step."""

    steps = 0

    def on_before_optimizer_step(self, trainer, _, optimizer):
        self.steps += optimizer is trainer.optimizers[0]


@pytest.mark.parametrize("case", CASES)
def test_all_paths_agree(case, capsys):
    listener = SeesEveryStep()
    stock = fit(build(case), callbacks=[listener], default_root_dir="stock")
    eager = fit(build(case), default_root_dir="eager")
    compiled = fit(build(case, compile=True), default_root_dir="compiled")
    assert "compiled acting and updates" in capsys.readouterr().out

    moved = (build(case).policy.state_dict(), stock.policy.state_dict())
    assert any(not torch.allclose(moved[0][name], moved[1][name], atol=1e-3) for name in moved[0])
    expected = curves("stock" / RUN)
    for module, root in ((eager, "eager"), (compiled, "compiled")):
        torch.testing.assert_close(module.state_dict(), stock.state_dict(), atol=1e-4, rtol=1e-4)
        assert module.trainer.global_step == module.num_updates == listener.steps
        logged = curves(root / RUN)
        assert logged.keys() == expected.keys()
        for tag in ("train/loss", "train/episode_return"):
            assert dict(logged[tag]) == pytest.approx(dict(expected[tag]), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_compiled_run_resumes_bit_for_bit(case, capsys):
    fit(build(case, compile=True), default_root_dir="unbroken")
    fit(build(case, compile=True), callbacks=[StopAt(250)])
    fit(build(case, compile=True), LAST)
    assert capsys.readouterr().out.count("compiled acting and updates") == 3
    assert_same_run(RUN, "unbroken" / RUN)


@pytest.mark.lowest
def test_a_build_follows_state_that_moves_and_reports_a_bad_index():
    def function(total, table, places):
        total.add_(table.gather(0, places).sum() * torch.tensor([1.0, 10.0]))
        return [table.sort().values * 2]  # Inductor leaves sorting to torch.

    total, table = torch.zeros(2), torch.tensor([3.0, 1.0, 2.0])
    (runner,) = builds.compile_programs([Program(function, [total, table], [torch.tensor([0, 0])])])
    (first,) = runner.function([total, table, torch.tensor([0, 1])])
    (second,) = runner.function([total, table.mul_(-1), torch.tensor([2, 2])])
    assert (first.tolist(), second.tolist(), total.tolist()) == ([2, 4, 6], [-6, -4, -2], [0, 0])
    table.data = torch.ones(3)
    runner.function([total, table, torch.tensor([0, 1])])
    assert total.tolist() == [2, 20]
    with pytest.raises(RuntimeError, match="out of bounds"):
        runner.function([total, table, torch.tensor([0, 3])])


def test_a_build_for_any_number_of_rows_is_right_far_from_its_example():
    def mean(rows):
        return [(rows * rows).sum(0) / rows.shape[0], rows.exp().sum()]

    example = [torch.ones(251, 3)]
    frozen = Program(lambda rows: [rows.sum() / len(rows)], [], example, any_rows=True)
    runner, refusal = builds.compile_programs([frozen._replace(function=mean), frozen])
    assert "depends on the number of rows" in str(refusal)
    for count in (2, 7, 17, 10_001):
        rows = torch.randn(count, 3)
        torch.testing.assert_close(list(runner.function([rows])), mean(rows), rtol=1e-4, atol=0)


def test_one_build_serves_every_seed_rate_and_coefficient(capsys):
    quiet_fit(build("ppo", compile=True))
    capsys.readouterr()
    changes = dict(seed=7, learning_rate=0, clip_range=0.1, vf_coef=1, gamma=0.5, max_grad_norm=3)
    module = build("ppo", compile=True, target_kl=9, ent_coef=0.2, **changes)
    before = [weight.clone() for weight in module.parameters()]
    quiet_fit(module)
    printed = capsys.readouterr().out
    assert "compiled acting and updates" in printed
    assert "Compiling" not in printed
    assert_same([weight.detach() for weight in module.parameters()], [w.detach() for w in before])


def test_another_constant_in_the_loss_is_another_build(monkeypatch):
    keys = []

    def only_note_keys(programs):
        keys.append(inductor.inspect(programs[0])[0])
        return [Uncompilable()] * len(programs)

    monkeypatch.setattr(builds, "compile_programs", only_note_keys)
    for changes in ({}, {"seed": 3}, {"penalty": 0.25}, {"activation": "relu"}):
        quiet_fit(build("ppo", compile=True, total_timesteps=1, **changes))
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


def test_a_build_with_a_flipped_bit_is_made_again_with_the_same_result(monkeypatch, capsys):
    loaded, cache_path = [], builds._cache_path
    monkeypatch.setattr(
        builds, "_cache_path", lambda key: loaded.append(cache_path(key)) or loaded[-1]
    )
    first = quiet_fit(build("reinforce", compile=True))
    shutil.copytree(os.environ["RL_LIGHTNING_CACHE"], "cache")
    monkeypatch.setenv("RL_LIGHTNING_CACHE", "cache")
    package = loaded[-1].name
    data = bytearray(Path("cache", package).read_bytes())
    data[len(data) // 2] ^= 1
    Path("cache", package).write_bytes(data)
    capsys.readouterr()
    second = quiet_fit(build("reinforce", compile=True))
    assert "Compiling" in capsys.readouterr().out
    assert_same(first.state_dict(), second.state_dict())


def test_a_run_goes_on_without_a_build_that_will_not_load(monkeypatch, capsys):
    def refuse(*_):
        raise OSError("failed to map segment")

    monkeypatch.setattr(running, "load", refuse)
    monkeypatch.setattr(builds._Build, "__init__", refuse)
    module = quiet_fit(build("reinforce", compile=True))
    assert "failed to map segment" in capsys.readouterr().out
    assert_same(module.state_dict(), quiet_fit(build("reinforce")).state_dict())


def test_a_private_name_that_torch_has_lost_costs_only_speed():
    script = (
        "from helpers import *; del torch._C.has_mkl\n"
        "assert_same(*(quiet_fit(small('dqn', compile=c)).state_dict() for c in (True, False)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "Updating eagerly, because it cannot be traced (AttributeError" in printed


def test_the_key_of_a_build_covers_the_source_of_every_rewrite(monkeypatch):
    program, read = Program(torch.neg, [], [torch.ones(1)]), Path.read_bytes
    files = {inspect.getfile(each) for each in (one_hots, *rewrites.FOR_BUILDS.values())}
    files.add(str(Path(builds.__file__).with_name("lowering.py")))
    keys = {inductor.inspect(program)[0]}
    for file in files:
        monkeypatch.setattr(Path, "read_bytes", lambda p, f=file: read(p) + b"#" * (str(p) == f))
        keys.add(inductor.inspect(program)[0])
    assert len(keys) == len(files) + 1


def test_a_number_that_changes_is_not_frozen_into_the_loss(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "none")  # A trace would freeze it just as a build would.

    class Anneal(Callback):
        def on_train_batch_start(self, _, module, *__):
            module.penalty = 0.5 if module.num_timesteps < 100 else 500.0

    def weights(callbacks, **options):
        module = quiet_fit(build("ppo", total_timesteps=200, **options), callbacks=callbacks)
        return nn.utils.parameters_to_vector(module.parameters()).detach()

    eager, frozen, compiled = weights([Anneal()]), weights([]), weights([Anneal()], compile=True)
    assert "eagerly" not in capsys.readouterr().out
    assert torch.dist(compiled, eager) < torch.dist(frozen, eager) / 100


class Branches(PenalisedPPO):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss if loss.value > 0 else loss._replace(value=2 * loss.value)


class Logs(PenalisedPPO):
    def loss(self, batch):
        loss = super().loss(batch)
        self.log("own", loss.value)
        return loss


class LeavesTorch(PenalisedPPO):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss._replace(value=loss.value * float(abs(batch.returns.numpy()).max()))


@pytest.mark.parametrize(
    ("changes", "arguments", "reason"),
    [
        ({"cls": Branches}, {}, "reads a tensor's value"),
        ({"cls": Logs}, {}, "keeps or logs a tensor"),
        ({"cls": LeavesTorch}, {}, "out of torch"),
        ({"encoder": lambda space: nn.Dropout(0.1)}, {}, "draws random numbers"),
        ({"optimizer": torch.optim.SGD}, {}, "only plain Adam"),
        ({}, {"precision": "bf16-mixed"}, "only precision 32"),
        ({}, {"callbacks": [SeesEveryStep()]}, "SeesEveryStep.on_before_optimizer_step"),
    ],
)
def test_what_cannot_compile_runs_eagerly_and_says_so(changes, arguments, reason, capsys):
    module = quiet_fit(build("ppo", compile=True, total_timesteps=60, **changes), **arguments)
    line = next(line for line in capsys.readouterr().out.splitlines() if "eagerly" in line)
    assert line.startswith("Updating eagerly, because")
    assert reason in line
    assert module.num_updates > 0


@pytest.mark.parametrize("case", CASES)
def test_without_a_compiler_a_trace_gives_the_eager_bits_even_with_a_warm_cache(
    case, monkeypatch, capsys
):
    monkeypatch.setenv("CXX", "no-such-compiler")
    traced = fit(build(case, compile=True), default_root_dir="traced")
    printed = capsys.readouterr().out
    assert "There is no C++ compiler" in printed
    assert f"with traced acting{'.' if case == 'reinforce' else ' and updates'}" in printed
    assert_same(traced.state_dict(), fit(build(case)).state_dict())
    assert learning_curves("traced" / RUN) == learning_curves()


def test_a_trace_of_a_large_network_agrees_with_eager(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    # At ReLU's kink, rounding would decide whether a gradient flows.
    large = dict(net_arch=[1024, 1024], activation="tanh", batch_size=32, total_timesteps=70)
    assert rewrites.LARGE_PRODUCT <= 32 * 1024 * 1024
    with torch.profiler.profile() as profile:
        traced = fit(small("dqn", compile=True, **large))
    eager = fit(small("dqn", **large))
    operations = {event.name for event in profile.events()}
    assert ("mkldnn::_linear_pointwise" in operations) == inductor._HAS_BOTH_LIBRARIES
    assert traced.num_updates > 3
    for first, second in zip(traced.parameters(), eager.parameters(), strict=True):
        assert (first - second).abs().mean() < 1e-6  # Adam moves each by about 1e-3 an update.


@pytest.mark.parametrize(("steps", "method"), [(600, None), (5_000, "traced"), (10**6, "compiled")])
def test_auto_decides_from_the_planned_work(steps, method, capsys):
    quiet_fit(build("dqn", compile="auto", total_timesteps=steps), max_steps=1)
    assert re.findall(r"Training with (\w+)", capsys.readouterr().out) == [method] * bool(method)
