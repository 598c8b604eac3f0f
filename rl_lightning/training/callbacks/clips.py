"""Clips of the policy at play, in TensorBoard, while it trains."""

import math
import tempfile
import time
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.compat.proto.summary_pb2 import Summary

from rl_lightning import seeding
from rl_lightning.errors import OptionError, require_extra
from rl_lightning.reports.playback import Playback
from rl_lightning.reports.video import video_file
from rl_lightning.training.session import Session, SessionCallback

TAG = "eval/video"
MAX_SECONDS = 20


class Clips(SessionCallback):
    """Draws one picture at once, so that an environment which cannot fails before the run."""

    def __init__(self, session: Session, trainer: Trainer) -> None:
        super().__init__(session)
        require_extra("record", "video_freq", "imageio_ffmpeg")
        self._loggers = [each for each in trainer.loggers if isinstance(each, TensorBoardLogger)]
        if not self._loggers:
            raise OptionError("video_freq needs a TensorBoardLogger, and this Trainer has none.")
        with seeding.globals_restored():
            self._playback = Playback(self.algorithm.policy, dict(self.options), render=True)
            session.cleanup.callback(self._playback.close)
            self._playback.env.reset(seed=0)
            self._height, self._width, _ = self._playback.picture().shape

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen = self.progress.timesteps

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self.progress.multiples_since(self._seen, self.options.video_freq):
            began = time.perf_counter()
            self._write()
            self.session.idle_seconds += time.perf_counter() - began
        self._seen = self.progress.timesteps

    def _write(self) -> None:
        playback, step = self._playback, self.progress.timesteps
        source = seeding.stream(self.run.seed, seeding.Purpose.PLAYBACK, 0, step)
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
