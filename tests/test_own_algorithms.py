"""An algorithm from outside the package gets all that ours have."""

import ast
import functools
import graphlib
from pathlib import Path

import numpy as np
import pqn
import pytest
import torch
from gymnasium import spaces
from helpers import (
    BEST,
    LAST,
    RUN,
    StopAt,
    assert_same_run,
    blank_transitions,
    cli,
    constant,
    curves,
    fit,
    mean_return,
    quiet_fit,
    run_command,
    saved,
)
from lightning import seed_everything
from td3 import TD3Module
from test_compile import SeesEveryStep
from toy_envs import Counter, Masked, OneStep

import rl_lightning
from rl_lightning import export, load_policy, train_seeds, tune
from rl_lightning.errors import CheckpointError, OptionError

TINY = dict(n_envs=2, n_steps=8, batch_size=8, net_arch=[8], total_timesteps=160, eval_freq=80)
AIM = functools.partial(
    OneStep,
    spaces.Box(0, 1, (1,)),
    spaces.Box(2, 6, (2,)),
    np.float32([[0], [1]]),
    [[3, 5], [5, 3]],
)


def td3(env="Pendulum-v1", **options):
    seed_everything(0, verbose=False)
    usual = dict(total_timesteps=120, net_arch=[16], n_eval_episodes=1, eval_freq=60, log_freq=30)
    return TD3Module(env, **usual | {"max_eval_episode_steps": 5} | options)


def test_the_example_is_short_and_uses_only_public_names():
    source = Path(pqn.__file__).read_text()
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    assert {node.attr for node in nodes if ast.unparse(node.value) == "rl"} <= {
        *rl_lightning.__all__
    }
    assert not [node.attr for node in nodes if node.attr.startswith("_")]
    assert (source.count("rl_lightning"), source.count("\n") < 100) == (2, True)


def test_the_lambda_returns_of_pqn():
    module = pqn.PQNModule(Counter, gamma=0.5, q_lambda=0.25)
    constant(module.policy.q_network, 1.0, 4.0)
    rollout = blank_transitions(module.policy, 4)._replace(
        rewards=torch.ones(4),
        terminated=torch.tensor([False, True, False, False]),
        ends=torch.tensor([False, True, False, True]),
        last_observations=blank_transitions(module.policy, 2).observations,
    )
    assert module.lambda_returns(rollout).tolist() == [1 + (3 + 0.25) / 2, 1, 1 + (3 + 0.75) / 2, 3]


def test_pqn_solves_cartpole(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    fit(pqn.PQNModule("CartPole-v1", reward_threshold=500))
    assert mean_return(load_policy(BEST), "CartPole-v1", 10) >= 475


def test_pqn_has_masks_resume_and_every_command(capsys):
    flags = [f"--model.{name}={value}" for name, value in TINY.items()]
    flags += ["--model=pqn:PQNModule", "--model.env=toy_envs:Masked", "--seed_everything=1"]
    cli("fit", *flags, "--trainer.default_root_dir=whole")
    cli("fit", *flags, "--trainer.max_steps=9")
    with pytest.raises(SystemExit, match="pqn:PQNModule"):
        cli("fit", "--ckpt_path", LAST)
    cli("fit", "--ckpt_path", LAST, "--trust")
    assert_same_run(RUN, "whole" / RUN)
    cli("test", "--ckpt_path", BEST, "--trust")
    assert "action_mask" in export(BEST, "policy.pt2")["inputs"]
    with pytest.raises(CheckpointError, match="from a PQNModule, not a DQNModule"):
        fit(rl_lightning.DQNModule(Masked), LAST)

    config = {"model": {"class_path": "pqn:PQNModule", **TINY}}
    assert len(train_seeds(config, 2, jobs=1, episodes=1).runs) == 2
    (winner,) = tune(config, trials=1, jobs=1, episodes=1, confirm_seeds=0).finalists
    assert winner.options.keys() == {"learning_rate.start", "gamma"}


def test_several_objectives_train_on_two_ranks():
    flags = ["--model=td3:TD3Module", "--model.env=Pendulum-v1", "--model.total_timesteps=100"]
    result = run_command("fit", *flags, "--trainer.strategy=ddp", "--trainer.devices=2")
    assert "100 steps, 0 episodes and 19 updates" in result.stdout, result.stderr
    steps = [each["state"][0]["step"] for each in saved()["optimizer_states"]]
    assert steps == [19, 9]


def test_td3_learns_and_its_policy_keeps_its_class_and_arguments():
    fit(td3(AIM, total_timesteps=1500, eval_freq=1500, learning_rate=2e-3, reach=0.4))
    policy = load_policy(BEST, trust=True)
    assert (policy.sigma, policy.reach) == (0.3, 0.4)
    expected = policy.act_batch([[0], [1]])[0]
    assert expected == pytest.approx(np.array([[3.2, 4.8], [4.8, 3.2]]), abs=0.2)
    export(BEST, "policy.pt2", trust=True)
    (actions,) = torch.export.load("policy.pt2").module()(torch.tensor([[0.0], [1]]))
    assert actions.numpy() == pytest.approx(expected, abs=1e-5)
    assert {"train/loss", "train/actor_loss"} <= curves().keys()
    heir = quiet_fit(td3(AIM, init_from=BEST, total_timesteps=1))
    assert torch.equal(heir.targets[0][0].bias, saved(BEST)["state_dict"]["targets.0.0.bias"])


@pytest.mark.xdist_group("builds")
def test_several_objectives_and_their_after_step_are_traced_and_resume_exactly(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "none")  # SAC's tests make such a build.
    options = dict(tau="lin_0.2", normalize_observations=False)
    stock = quiet_fit(td3(**options), callbacks=[SeesEveryStep()])
    whole = fit(td3(compile=True, **options), default_root_dir="whole")
    torch.testing.assert_close(whole.state_dict(), stock.state_dict(), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(whole.targets[0][0].weight, td3().targets[0][0].weight, atol=1e-3)
    fit(td3(compile=True, **options), callbacks=[StopAt(90)])
    fit(td3(compile=True, **options), LAST)
    assert_same_run(RUN, "whole" / RUN)
    printed = capsys.readouterr().out
    assert (printed.count("traced acting and updates"), printed.count("eagerly")) == (3, 0)


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("learn", lambda self, samples: None, "learn must loop over its block"),
        ("learn", lambda self, samples: self.update(next(samples), "critik"), "mean 'critic'"),
        ("train_dataloader", lambda self: [1], "must return a RolloutDataset"),
        ("configure_optimizers", lambda self: torch.optim.SGD(self.parameters()), "critic, actor"),
    ],
)
def test_an_authors_mistakes_are_named(name, method, message, monkeypatch):
    monkeypatch.setattr(TD3Module, name, method)
    with pytest.raises(OptionError, match=message):
        fit(td3())


def test_no_files_import_each_other_in_a_circle():
    import grimp  # Of import-linter, which the lowest versions lack.

    graph = grimp.build_graph("rl_lightning", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100
