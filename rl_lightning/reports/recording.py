"""`record`: episodes of a saved policy, in a file or a window."""

import contextlib
from collections.abc import Mapping
from typing import Any

from rl_lightning import seeding
from rl_lightning.errors import OptionError, require_count
from rl_lightning.experience.collector import Episode
from rl_lightning.reports.output import PathLike, checked_path
from rl_lightning.reports.playback import Playback
from rl_lightning.reports.video import VIDEOS, WindowClosed, video_file, window


def record(
    ckpt_path: PathLike,
    output: PathLike | None = None,
    *,
    live: bool = False,
    episodes: int = 1,
    seed: int = 0,
    deterministic: bool | None = None,
    max_steps: int | None = None,
    fps: float | None = None,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> list[Episode]:
    """Plays episodes, and returns the `score` and `length` of those that ended.

    Args:
        ckpt_path: Any checkpoint of a run.
        output: A .gif or .mp4 file.
        live: Show them in a window, with or without a file. Closing it ends the recording.
        episodes: How many, one after another.
        seed: One seed gives one recording.
        deterministic: Act greedily. By default, as the run's evaluations did.
        max_steps: Where an episode is cut. By default, where an evaluation would cut it.
        fps: Frames a second. By default the environment's `render_fps`, or else 30.
        env: An environment in place of the run's.
        env_kwargs: Arguments that add to the run's, or replace some.
        trust: Allows importing the user's own code that the checkpoint names.
    """
    if output is None and not live:
        raise OptionError("Give an output, such as episode.gif, or ask for a live window.")
    path = None if output is None else checked_path(output, VIDEOS, [ckpt_path])
    require_count("episodes", episodes, most=10_000)
    require_count("seed", seed, least=0)
    if max_steps is not None:
        require_count("max_steps", max_steps)
    if fps is not None and not 0.1 <= fps <= 1000:
        raise OptionError(f"fps must be from 0.1 to 1000, not {fps}.")

    with contextlib.ExitStack() as stack:
        stack.enter_context(seeding.globals_restored())
        playback = Playback.of_checkpoint(ckpt_path, trust, env, env_kwargs, render=True)
        stack.callback(playback.close)
        rate = fps or playback.frames_per_second
        screens = [stack.enter_context(video_file(path, rate))] if path else []
        if live:
            screens.append(stack.enter_context(window(rate, str(ckpt_path))))

        def look(_: object) -> None:
            picture = playback.picture()
            for show in screens:
                show(picture)

        source = seeding.stream(seed, seeding.Purpose.PLAYBACK, 0)
        with contextlib.suppress(WindowClosed):
            playback.play(episodes, source, look, greedy=deterministic, max_steps=max_steps)
        return playback.finished
