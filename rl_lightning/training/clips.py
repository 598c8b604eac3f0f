"""Clips of the policy at play, in TensorBoard, while it trains."""

import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.compat.proto.summary_pb2 import Summary

from rl_lightning import seeding
from rl_lightning.errors import OptionError, require_extra
from rl_lightning.reports.playback import Playback
from rl_lightning.reports.video import video_file

if TYPE_CHECKING:
    from rl_lightning.algorithms.base import RLModule

TAG = "eval/video"
MAX_SECONDS = 20


class ClipWriter:
    """Draws one picture at once, so that an environment which cannot fails before the run."""

    def __init__(self, module: "RLModule") -> None:
        require_extra("record", "video_freq", "imageio_ffmpeg")
        self._module = module
        loggers = module.trainer.loggers
        self._loggers = [logger for logger in loggers if isinstance(logger, TensorBoardLogger)]
        if not self._loggers:
            raise OptionError("video_freq needs a TensorBoardLogger, and this Trainer has none.")
        with seeding.globals_restored():
            self._playback = Playback(module.policy, dict(module.options), render=True)
            self._playback.env.reset(seed=0)
            self._height, self._width, _ = self._playback.picture().shape

    def write(self) -> None:
        playback, step = self._playback, self._module.num_timesteps
        source = seeding.stream(self._module.run_state.seed, seeding.Purpose.PLAYBACK, 0, step)
        rate = playback.frames_per_second
        with tempfile.TemporaryDirectory() as folder, seeding.globals_restored():
            path = Path(folder, "clip.gif")
            with video_file(path, rate) as show:
                steps = math.ceil(MAX_SECONDS * rate)
                playback.play(1, source, lambda _: show(playback.picture()), max_steps=steps)
            image = Summary.Image(
                height=self._height, width=self._width, encoded_image_string=path.read_bytes()
            )
        # The writer's own `add_video` holds every frame in memory, and needs moviepy.
        summary = Summary(value=[Summary.Value(tag=TAG, image=image)])
        for logger in self._loggers:
            logger.experiment.file_writer.add_summary(summary, step)

    def close(self) -> None:
        self._playback.close()
