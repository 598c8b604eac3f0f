"""Pictures to a GIF, an MP4 or a window. Each takes them one at a time, and keeps none."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from rl_lightning.errors import EnvError, OptionError, require_extra
from rl_lightning.reports.output import staged

Show = Callable[[np.ndarray], None]

VIDEOS = (".gif", ".mp4")

_MAX_GIF_RATE = 50  # Browsers play shorter delays at 10 frames a second.
_LOSSLESS = ("-c:v", "libx264rgb", "-qp", "0", "-preset", "ultrafast")
_PLAYS_ANYWHERE = (
    "-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-c:v", "libx264", "-pix_fmt", "yuv420p", "-crf", "18",
    "-preset", "veryfast", "-movflags", "+faststart",
)  # fmt: skip


class WindowClosed(Exception):
    pass


@contextlib.contextmanager
def video_file(path: Path, rate: float) -> Iterator[Show]:
    require_extra("record", "Recording", "imageio_ffmpeg")
    with staged(path) as draft:
        if draft.suffix == ".mp4":
            with _encoder(draft, rate, _PLAYS_ANYWHERE) as show:
                yield show
            return
        # A GIF's palette depends on all frames, so they wait on disk.
        folder, frames, palette = draft.parent, "frames.mp4", "palette.png"
        with _encoder(folder / frames, rate, _LOSSLESS) as show:
            yield show
        _finish(_ffmpeg(folder, "-i", frames, "-vf", "palettegen", palette))
        paint = f"fps={min(rate, _MAX_GIF_RATE)}[v];[v][1:v]paletteuse=dither=none"
        _finish(_ffmpeg(folder, "-i", frames, "-i", palette, "-lavfi", paint, draft.name))


@contextlib.contextmanager
def window(rate: float, title: str) -> Iterator[Show]:
    """Showing a picture raises `WindowClosed` once the user has closed it."""
    require_extra("record", "A live window", "pygame")
    import pygame

    pygame.display.init()
    clock = pygame.time.Clock()

    def show(picture: np.ndarray) -> None:
        size = picture.shape[1::-1]
        if pygame.event.get(pygame.QUIT):
            raise WindowClosed
        pygame.event.clear()
        screen = pygame.display.get_surface() or pygame.display.set_mode(size, pygame.RESIZABLE)
        surface = pygame.image.frombuffer(picture.data, size, "RGB")
        screen.blit(pygame.transform.scale(surface, screen.get_size()), (0, 0))
        pygame.display.flip()
        clock.tick(rate)

    try:
        is_hidden = pygame.display.get_driver() in ("offscreen", "dummy")
        if is_hidden and "SDL_VIDEODRIVER" not in os.environ:
            raise OptionError("There is no display for a live window. Record to a file instead.")
        pygame.display.set_caption(title)
        yield show
    finally:
        pygame.display.quit()


@contextlib.contextmanager
def _encoder(path: Path, rate: float, codec: tuple[str, ...]) -> Iterator[Show]:
    process: subprocess.Popen[bytes] | None = None
    shape: tuple[int, ...] = ()

    def show(picture: np.ndarray) -> None:
        nonlocal process, shape
        if process is None:
            shape = picture.shape
            raw = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{shape[1]}x{shape[0]}")
            arguments = (*raw, "-r", rate, "-i", "-", *codec, path.name)
            process = cleanup.enter_context(_ffmpeg(path.parent, *arguments))
        if picture.shape != shape:
            raise EnvError(f"The pictures changed their size, from {shape} to {picture.shape}.")
        assert process.stdin
        try:
            process.stdin.write(picture.data)
        except BrokenPipeError:
            _finish(process)

    with contextlib.ExitStack() as cleanup:
        yield show
        assert process is not None
        _finish(process)


def _ffmpeg(folder: Path, *arguments: object) -> subprocess.Popen[bytes]:
    """It works inside `folder`, since it would read a `%d` in a path as a pattern."""
    import imageio_ffmpeg

    return subprocess.Popen(
        [imageio_ffmpeg.get_ffmpeg_exe(), "-loglevel", "error", *map(str, arguments)],
        cwd=folder,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def _finish(process: subprocess.Popen[bytes]) -> None:
    _, errors = process.communicate()
    if process.returncode:
        raise OptionError(f"ffmpeg could not write the video: {errors.decode(errors='replace')}")
