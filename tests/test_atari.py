"""Atari on the real emulator, and lost lives."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import LAST, StopAt, assert_same, curves, essence, fit, quiet_fit, small
from toy_envs import Counter, ThreeLives

from rl_lightning import DQNModule
from rl_lightning.envs.batch import Turns
from rl_lightning.envs.factory import env_creator
from rl_lightning.envs.source import EnvSource
from rl_lightning.errors import EnvError, OptionError

pytest.importorskip("ale_py")


@pytest.mark.parametrize("n_workers", [0, 2])
@pytest.mark.parametrize("switched_on", [True, False])
def test_replay_sees_lives_and_clipped_rewards_and_the_log_sees_the_game(switched_on, n_workers):
    options = dict(clip_rewards=switched_on, terminal_on_life_loss=switched_on, n_workers=n_workers)
    module = fit(
        small("dqn", ThreeLives, train_freq=6, total_timesteps=12, learning_starts=0, **options)
    )
    game = module.replay.read(np.arange(1, 12, 2), gamma=1)  # The second environment.
    assert game.observations["observation"].flatten().tolist() == [0, 1, 2, 3, 4, 5]
    assert game.rewards.tolist() == [0, 1 if switched_on else 5] * 3
    assert game.discounts.tolist() == ([1, 0] * 3 if switched_on else [1] * 5 + [0])
    assert curves()["train/episode_return"] == curves()["eval/episode_return"] == [(12, 15)]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environments_lost_lives_are_terminal(mode):
    env = SyncVectorEnv([ThreeLives], autoreset_mode=mode)
    options = dict(train_freq=6, total_timesteps=12, learning_starts=0, terminal_on_life_loss=True)
    games = quiet_fit(small("dqn", env, **options)).replay.read(np.arange(12), gamma=1)
    assert games.discounts.tolist() == [1, 0] * 6


@pytest.mark.parametrize("settings", [{}, {"mode": 0}])
def test_a_policy_that_never_fires_still_plays_breakout_to_its_end(settings):
    game = env_creator("ALE/Breakout-v5", settings)()
    game.reset(seed=0)
    steps = (game.step(0) for _ in range(1000))
    assert any(terminated and info["lives"] == 0 for _, _, terminated, _, info in steps)


def test_mode_and_difficulty_apply_to_the_same_picture():
    def paddle_width(**settings):
        frame, _ = env_creator("ALE/Breakout-v5", {"noop_max": 0, **settings})().reset(seed=0)
        return frame, np.count_nonzero(frame[76, 5:-5])

    (usual, _), (same, wide), (_, narrow) = (
        paddle_width(**settings) for settings in ({}, {"mode": 0}, {"difficulty": 1})
    )
    assert np.abs(usual.astype(int) - same).mean() < 1
    assert 0 < narrow < wide
    quiet_fit(
        small("ppo", "ALE/Breakout-v5", env_kwargs={"mode": 4}, total_timesteps=1, eval_freq=0)
    )
    with pytest.raises(OptionError, match=r"mode must be one of \[0, 4, "):
        DQNModule("ALE/Breakout-v5", env_kwargs={"mode": 1})


def test_advantages_stop_at_a_lost_life():
    options = dict(clip_rewards=True, terminal_on_life_loss=True, normalize_rewards=False)
    module = small(
        "ppo",
        ThreeLives,
        n_envs=1,
        n_steps=6,
        gamma=0.5,
        gae_lambda=1,
        total_timesteps=6,
        **options,
    )
    returns = []
    module.learn = lambda rollout: returns.extend(module.to_batch(rollout).returns.tolist())
    quiet_fit(module)
    assert returns == pytest.approx([0.5, 1] * 3)


@pytest.mark.parametrize(("env", "stickiness"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
@pytest.mark.lowest
def test_an_id_alone_gives_the_standard_set_up(env, stickiness):
    module = DQNModule(env)
    assert module.policy.layout.blank_inputs(1)["observation"].shape == (1, 4, 84, 84)
    assert (module.options.clip_rewards, module.options.terminal_on_life_loss) == (True, True)
    assert sum(weight.numel() for weight in module.policy.parameters()) == 1_687_206  # Nature's.
    assert module.env_source._atari["repeat_action_probability"] == stickiness
    game = env_creator(env, {})()
    frames = [game.reset(seed=1)[1]["episode_frame_number"]]
    frames += [game.step(0)[4]["episode_frame_number"] for _ in range(3)]
    assert np.diff(frames).tolist() == [4, 4, 4]
    assert len({game.reset(seed=seed)[1]["episode_frame_number"] for seed in range(4)}) > 1
    assert "autoreset_mode" not in gymnasium.vector.VectorEnv.metadata


def test_threaded_games_play_as_single_ones_do():
    outcomes = []
    for wrappers in ([], [gymnasium.Wrapper]):
        task = EnvSource("ALE/Breakout-v5", {}, wrappers)
        with contextlib.closing(task.open_for_training(task.layout, 2, Turns())) as envs:
            source, seen = np.random.default_rng(0), [envs.reset([0, 1], [5, 6])]
            for step in range(260):
                seen.append(outcome := envs.step(source.integers(4, size=2), [0, 1]))
                if outcome.endings:
                    seen.append(envs.reset(list(outcome.endings), [step] * len(outcome.endings)))
        outcomes.append(seen)
    assert_same(*outcomes)
    assert sum(len(getattr(each, "lives_lost", ())) for each in seen) >= 10
    assert sum(len(getattr(each, "endings", ())) for each in seen) >= 2


@pytest.mark.parametrize(("algorithm", "steps_per_seed"), [("dqn", 1000), ("ppo", 100)])
def test_an_atari_run_resumes_bit_for_bit(algorithm, steps_per_seed, capsys, monkeypatch):
    monkeypatch.setattr("rl_lightning.envs.atari.STEPS_PER_SEED", steps_per_seed)

    def build():
        options = dict(net_arch=None, eval_freq=0, total_timesteps=640, batch_size=8)
        more = dict(train_freq=16) if algorithm == "dqn" else dict(n_epochs=1, batch_size=32)
        return small(algorithm, "ALE/Breakout-v5", **{**options, **more})

    fit(build(), default_root_dir="unbroken")
    assert fit(build(), callbacks=[StopAt(540)]).progress.episodes > 0
    fit(build(), LAST)
    assert "could not replay" not in capsys.readouterr().out
    assert_same(essence(LAST), essence("unbroken" / LAST))


class Wanders(Counter):
    """Its random stream runs on from one episode to the next, and decides their lengths."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.integers(1, 6)
        return result


@pytest.mark.parametrize("stop", range(100, 132, 4))
def test_episodes_that_share_a_seed_resume_from_any_step(stop, monkeypatch):
    def build():
        return small("ppo", Wanders, n_steps=2, n_epochs=1, total_timesteps=160, eval_freq=0)

    monkeypatch.setattr(
        "rl_lightning.envs.batch.LocalEnvs.steps_per_seed", property(lambda _: 9, lambda *_: None)
    )
    fit(build(), default_root_dir="unbroken")
    fit(build(), callbacks=[StopAt(stop)])
    fit(build(), LAST)
    assert_same(essence(LAST), essence("unbroken" / LAST))


def test_a_policy_takes_single_frames_or_whole_stacks():
    policy = DQNModule("ALE/Pong-v5").policy
    frames = np.random.randint(256, size=(4, 84, 84), dtype=np.uint8)
    from_stack = policy.q_values(frames)
    for frame in frames[:3]:
        policy.act(frame)
    assert_same(policy.q_values(frames[3]), from_stack)


def test_mistakes():
    with pytest.raises(EnvError, match="Did you mean 'ALE/Pong-v5'"):
        DQNModule("ALE/Pongg-v5")
    with pytest.raises(OptionError, match="Did you mean 'noop_max'"):
        DQNModule("ALE/Pong-v5", env_kwargs={"noop_mx": 0})
    with pytest.raises(OptionError, match="img_height must be"):
        DQNModule("ALE/Pong-v5", env_kwargs={"img_height": 0})
    assert (
        DQNModule("ALE/Pong-v5", env_kwargs={"max_episode_steps": 50}).env_source.time_limit == 50
    )
    with pytest.raises(OptionError, match="cannot set episodic_life"):
        DQNModule("ALE/Pong-v5", env_kwargs={"episodic_life": True})
