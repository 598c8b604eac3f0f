"""`record`, and clips in TensorBoard."""

import io
import tracemalloc
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pygame
import pytest
from helpers import BEST, LAST, RUN, StopAt, assert_same, cli, fit, quiet_fit, small
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from toy_envs import Counter, Painted

from rl_lightning import record
from rl_lightning.envs.factory import env_creator
from rl_lightning.errors import CheckpointError, EnvError, OptionError


def brief_run(env=Painted, algorithm="ppo", **options):
    return fit(small(algorithm, env, **{"total_timesteps": 1, **options}))


def gif(file):
    """Its frames, and its length in milliseconds."""
    with Image.open(file) as image:
        frames = [
            (np.array(frame.convert("RGB")), frame.info["duration"])
            for frame in ImageSequence.Iterator(image)
        ]
    return np.array([frame for frame, _ in frames]), sum(delay for _, delay in frames)


@pytest.mark.lowest
def test_a_gif_has_every_state_at_the_environments_rate():
    brief_run()
    episodes = record(BEST, "a.gif", episodes=2, trust=True)
    assert [(episode.score, episode.length) for episode in episodes] == [(4, 4), (4, 4)]
    frames, milliseconds = gif("a.gif")
    assert frames[:, 0, -1, 0].tolist() == pytest.approx([0, 40, 80, 120, 160] * 2, abs=1)
    assert frames[0, 0, 0].tolist() == pytest.approx([255, 0, 0], abs=1)
    assert milliseconds == 1000
    assert sorted(path.name for path in Path().iterdir()) == ["a.gif", "lightning_logs"]


def test_a_name_is_no_pattern():
    brief_run()
    record(BEST, "%d/%s.gif", trust=True)
    assert len(gif("%d/%s.gif")[0]) == 5


def test_a_fast_environment_keeps_its_pace_in_a_gif():
    brief_run()
    record(BEST, "a.gif", fps=125, env_kwargs={"length": 249}, trust=True)
    frames, milliseconds = gif("a.gif")
    assert (len(frames), milliseconds) == (100, 2000)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # The reader leaves its pipes open.
def test_an_mp4_of_odd_size_with_flags_for_the_environment(capsys):
    brief_run()
    flags = ["--model.env_kwargs.length", "9", "--max_steps=6", "--trust"]
    cli("record", "--ckpt_path", BEST, "--output", "./-a b:c.MP4", *flags)
    assert "return 6.0 in 6 steps, then cut" in capsys.readouterr().out
    about, *frames = imageio_ffmpeg.read_frames(str(Path("-a b:c.MP4").absolute()))
    assert (about["fps"], about["size"], len(frames)) == (10, (34, 22), 7)


def test_a_long_recording_holds_no_frames():
    class Large(Painted):
        def render(self):
            return np.full((300, 400, 3), self.count % 256, np.uint8)

    brief_run()
    tracemalloc.start()
    record(BEST, "a.gif", env=Large, env_kwargs={"length": 200})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * 300 * 400 * 3


def test_cartpole_needs_no_display_and_one_seed_gives_one_recording():
    brief_run("CartPole-v1")
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        record(LAST, f"{name}.gif", seed=seed, deterministic=False, max_steps=5)
    assert gif("a.gif")[0].shape[1:] == (400, 600, 3)
    assert Path("a.gif").read_bytes() == Path("b.gif").read_bytes() != Path("c.gif").read_bytes()


def test_atari_is_recorded_whole_and_in_colour_as_the_policy_plays_it():
    game = env_creator("ALE/Pong-v5", {"render_mode": "rgb_array"})()
    game.reset(seed=3)
    for action in np.random.default_rng(0).integers(6, size=150):
        seen = game.step(action)[0]
    grey = Image.fromarray(game.render()).convert("L").resize((84, 84), Image.Resampling.BOX)
    assert np.abs(np.array(grey, float) - seen)[15:76].mean() < 0.5

    brief_run("ALE/Pong-v5", "dqn", n_envs=1, eval_freq=0)
    record(LAST, "a.gif", max_steps=14)
    frames, milliseconds = gif("a.gif")
    assert (frames.shape, milliseconds) == ((15, 210, 160, 3), pytest.approx(1000, abs=10))
    assert np.ptp(frames[-1, 100, 5].astype(int)) > 50


@pytest.mark.lowest
def test_a_live_window_shows_the_frames_until_it_is_closed(monkeypatch):
    shown = []

    def flip():
        shown.append(pygame.display.get_surface().get_at((32, 0))[0])
        if len(shown) == 7:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setattr(pygame.display, "flip", flip)
    brief_run()
    assert len(record(BEST, "a.gif", live=True, episodes=9, fps=50, trust=True)) == 1
    assert shown == [0, 40, 80, 120, 160, 0, 40]
    assert len(gif("a.gif")[0]) == 8


def test_what_cannot_be_recorded_says_why_and_spares_the_old_file():
    class Breaks(Painted):
        def render(self):
            return super().render() if self.count < 2 else None

    brief_run(lambda: Painted())
    Path("a.gif").write_text("old")
    for arguments, error, message in [
        (dict(), CheckpointError, "Name the environment again"),
        (dict(env=Counter), EnvError, "gives no pictures"),
        (dict(env=Breaks), EnvError, "It returned object"),
        (dict(env="CartPole-v1"), EnvError, "The policy is for Box"),
        (dict(env=lambda: gymnasium.make_vec("CartPole-v1")), EnvError, "vector environment"),
        (dict(env=Painted, episodes=0), OptionError, "episodes must be"),
    ]:
        with pytest.raises(error, match=message):
            record(BEST, "a.gif", **arguments)
    assert Path("a.gif").read_text() == "old"
    assert not list(Path().glob(".partial*"))


def test_clips_reach_tensorboard_once_each_and_leave_the_run_as_it_was():
    fit(small("ppo", Painted, video_freq=250), callbacks=[StopAt(300)])
    with_clips = fit(small("ppo", Painted, video_freq=250), LAST)
    assert_same(with_clips.state_dict(), quiet_fit(small("ppo", Painted)).state_dict())
    clips = sorted(
        (event.step, len(gif(io.BytesIO(value.image.encoded_image_string))[0]))
        for path in RUN.glob("events.*")
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
        if value.tag == "eval/video"
    )
    assert clips == [(256, 5), (512, 5)]


def test_clips_that_cannot_be_made_fail_before_the_run():
    with pytest.raises(EnvError, match="gives no pictures"):
        fit(small("ppo", Counter, video_freq=100))
    with pytest.raises(OptionError, match="needs a TensorBoardLogger"):
        quiet_fit(small("ppo", Painted, video_freq=100))
    assert not RUN.exists()
