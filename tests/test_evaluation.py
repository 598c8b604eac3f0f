"""Evaluation, the curves, and how a run sits in a stock Trainer."""

import csv
import functools
import itertools
import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from helpers import (
    ALGORITHMS,
    BEST,
    DISCRETE,
    LAST,
    RUN,
    assert_same,
    curves,
    fit,
    quiet_fit,
    saved,
    small,
    trainer,
)
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from toy_envs import Counter, GlobalNoise

from rl_lightning import PPOModule, load_policy
from rl_lightning.training import host
from rl_lightning.training.pacing import default_eval_freq


def steps_of(tag):
    return [step for step, _ in curves()[tag]]


def scripted(scores):
    """An environment whose evaluations score as listed."""
    rewards = iter(scores)

    class Scripted(Counter):
        def step(self, action):
            return self.observe(), next(rewards), True, False, {}

    return dict(env=Counter, eval_env=Scripted, n_eval_episodes=1, eval_freq=100, n_envs=1)


@pytest.mark.parametrize(
    ("steps", "longest", "interval"),
    [(10**6, 5000, 50_000), (200_000, 10_000, 20_000), (50_000, 10**5, 10_000), (100, 500, 5000)],
)
def test_long_episodes_make_evaluations_rarer(steps, longest, interval):
    assert default_eval_freq(steps, longest) == interval


def test_short_episodes_are_not_favoured():
    lengths = itertools.cycle([1, 10])
    module = small("ppo", lambda: Counter(next(lengths)), n_eval_episodes=4, n_eval_envs=2)
    (results,) = trainer(logger=False).test(module, verbose=False)
    assert results["test/episode_length"] == results["test/episode_return"] == 5.5
    assert results["test/episode_return_std"] == pytest.approx(np.std([1, 1, 10, 10], ddof=1))


@pytest.mark.parametrize("env", ["CartPole-v1", GlobalNoise])
@pytest.mark.parametrize("algorithm", DISCRETE)
def test_evaluation_and_logging_leave_no_trace(algorithm, env):
    options = dict(normalize_observations=True, normalize_rewards=True, eval_deterministic=False)
    off, *others = (
        quiet_fit(small(algorithm, env, eval_freq=eval_freq, log_freq=log_freq, **options))
        for eval_freq, log_freq in ((0, 1000), (70, 50), (250, 1))
    )
    assert off.progress.last_evaluation is None
    for other in others:
        assert other.progress.last_evaluation > 0
        assert_same(off.state_dict(), other.state_dict())


def test_an_endless_evaluation_stops_at_its_limit_and_says_so(capsys):
    module = small("ppo", lambda: Counter(-1), total_timesteps=10, n_eval_episodes=1)
    assert quiet_fit(module).progress.last_evaluation == 10_000
    assert "had not ended after 10,000 steps" in capsys.readouterr().out


def test_best_holds_the_best_and_last_holds_the_end():
    snapshots = {}

    class Snapshot(Callback):
        def on_validation_end(self, _, module):
            snapshots[module.num_timesteps] = {k: v.clone() for k, v in module.state_dict().items()}

    module = small("dqn", total_timesteps=300, train_freq=4, **scripted([5, 1, 2]))
    fit(module, callbacks=[Snapshot()])
    assert list(snapshots) == [100, 200, 300]
    assert_same(saved(BEST)["state_dict"], snapshots[100])
    assert_same(saved(LAST)["state_dict"], snapshots[300])
    assert type(module).load_from_checkpoint(BEST, env=Counter, eval_env=None).num_timesteps == 100
    assert curves()["eval/episode_return"] == [(100, 5), (200, 1), (300, 2)]
    assert module.trainer.checkpoint_callback.best_model_path == str(BEST.absolute())


def test_evaluations_share_their_episodes_and_a_test_has_others():
    class Lottery(Counter):
        def step(self, action):
            return self.observe(), self.np_random.random(), True, False, {}

    def scores(seed):
        module = fit(small("dqn", Lottery, seed=seed), default_root_dir=str(seed))
        (tested,) = trainer(logger=False).test(module, verbose=False)
        evaluated = [score for _, score in curves(str(seed) / RUN)["eval/episode_return"]]
        assert evaluated == [evaluated[0]] * 3
        return round(evaluated[0], 5), round(tested["test/episode_return"], 5)

    assert len({*scores(0), *scores(1)}) == 4


def test_there_is_an_evaluation_at_the_end():
    fit(small("ppo", total_timesteps=150, eval_freq=100))
    assert steps_of("eval/episode_return") == [128, 160]


def test_the_reward_threshold_stops_the_run(capsys):
    module = fit(small("dqn", train_freq=4, reward_threshold=3, **scripted([2, 3])))
    assert module.num_timesteps == saved()["rl_lightning"]["progress"]["timesteps"] == 200
    assert "Reached the reward threshold of 3 after 200 steps" in capsys.readouterr().out


def test_test_takes_the_best_and_last_checkpoints_by_name():
    module, runner = small("dqn", total_timesteps=300, eval_freq=100), trainer()
    runner.fit(module)
    for name, path in (("best", BEST), ("last", LAST)):
        runner.test(module, ckpt_path=name, verbose=False)
        assert_same(module.state_dict(), saved(path)["state_dict"])
    assert steps_of("test/episode_return") == [300, 300]


def test_a_normalised_policy_acts_the_same_in_a_new_process_without_lightning():
    module = fit(small("ppo", "Pendulum-v1", normalize_observations=True))
    assert module.policy.encoder.normalizers["observation"].shift.abs().max() > 0.1
    observations = np.random.randn(5, 3).tolist()
    script = (
        "import sys; from rl_lightning import load_policy\n"
        f"policy = load_policy({str(LAST)!r})\n"
        f"print([policy.act(row).tolist() for row in {observations}])\n"
        "assert 'lightning' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script])
    assert json.loads(printed) == [module.policy.act(row).tolist() for row in observations]
    assert isinstance(load_policy(BEST), torch.nn.Module)


TAGS = {
    "dqn": ["q_value", "epsilon"],
    "ppo": ["entropy", "approx_kl", "clip_fraction", "explained_variance", "value_loss"],
    "reinforce": ["entropy", "explained_variance", "value_loss", "policy_loss"],
    "sac": ["q_value", "actor_loss", "entropy", "ent_coef"],
}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_stock_trainer_logs_every_curve_and_warns_of_nothing(algorithm, capsys):
    module = small(algorithm, env_kwargs={"max_episode_steps": 30})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Trainer(accelerator="cpu").fit(module)
    assert not [warning for warning in caught if "GPU available" not in str(warning.message)]
    shared = ["episode_return", "episode_length", "loss", "learning_rate", "episodes"]
    tags = [f"train/{name}" for name in shared + TAGS[algorithm]]
    for tag in [*tags, "eval/episode_return", "time/steps_per_second"]:
        steps = steps_of(tag)
        assert len(steps) == len(set(steps)) >= 3, tag
        assert 500 < steps[-1] <= module.num_timesteps
    printed = capsys.readouterr()
    assert f"{module.progress.episodes} episodes, return" in printed.err
    assert "best eval" in printed.err
    assert f"test --ckpt_path {BEST}" in printed.out
    assert (RUN / "config.yaml").exists()


def test_the_budget_rules_past_a_thousand_epochs():
    options = dict(n_envs=1, train_freq=1, learning_starts=1099, eval_freq=1)
    module = small("dqn", Counter, total_timesteps=1100, **options)
    assert quiet_fit(module, limit_val_batches=0).num_timesteps == module.current_epoch == 1100


def test_returns_are_the_environments_own_and_appear_only_when_an_episode_ends():
    env = functools.partial(Counter, 40)
    options = dict(n_envs=1, log_freq=1, info_keys=["success"], normalize_rewards=True)
    fit(small("ppo", env, total_timesteps=128, **options))
    assert curves()["train/episode_return"] == [(48, 40), (80, 40), (128, 40)]
    assert curves()["train/success"] == [(48, 1), (80, 1), (128, 1)]
    assert curves()["eval/success"] == [(128, 1)]


def test_stock_callbacks_and_loggers_work():
    callbacks = [
        EarlyStopping("eval/episode_return", mode="max", patience=1),
        ModelCheckpoint("own", "{step}", monitor="eval/episode_return", mode="max"),
        LearningRateMonitor("step"),
    ]
    module = small("dqn", train_freq=4, **scripted([1, 3, 2]))
    fit(module, callbacks=callbacks, logger=CSVLogger("."))
    assert module.num_timesteps == 300
    assert saved("own/step=40.ckpt")["global_step"] == (200 - 40) / 4
    rows = list(csv.DictReader((RUN / "metrics.csv").read_text().splitlines()))
    assert [row["step"] for row in rows if row["eval/episode_return"]] == ["100", "200", "300"]
    assert {row["lr-Adam"] for row in rows} == {"", "0.001"}
    assert BEST.exists()


def test_fast_dev_run_tries_everything_and_writes_nothing(tmp_path):
    module = fit(PPOModule(n_steps=8, n_eval_episodes=1), fast_dev_run=True)
    assert module.progress.last_evaluation > 0
    assert not list(tmp_path.iterdir())


def test_a_run_leaves_torchs_threads_as_it_found_them():
    with host.threads(2):
        quiet_fit(small("ppo", total_timesteps=10))
        assert torch.get_num_threads() == 2


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_small_network_gives_one_result_on_any_number_of_threads(algorithm):
    def weights(threads):
        with host.threads(threads):
            module = small(algorithm, net_arch=[64, 64], total_timesteps=200, eval_freq=0)
            return quiet_fit(module).policy.state_dict()

    assert_same(weights(1), weights(2))


def test_a_cut_episode_of_a_vector_environment_does_not_run_on_into_the_next():
    class PaysItsCount(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(self.count), *rest

    def make():
        return SyncVectorEnv([lambda: PaysItsCount(-1)] * 2)

    module = small("ppo", make, n_eval_episodes=3, max_eval_episode_steps=3)
    assert trainer(logger=False).test(module, verbose=False)[0]["test/episode_return"] == 1 + 2 + 3
