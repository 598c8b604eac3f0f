"""Reading and writing checkpoint files.

A checkpoint is what `torch.save` writes, a zip archive, and it loads with `weights_only=True`.
Replay buffers are further entries in the same archive. They stream in and out with no second copy
in memory, and whoever wants only the weights never reads them.
"""

import contextlib
import os
import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np
import torch

from rl_lightning.checkpoints import migration
from rl_lightning.errors import CheckpointError
from rl_lightning.redaction import LOCAL_PATH, filled_in

SECTION = "rl_lightning"
"""The key of all that we add to Lightning's checkpoint."""
FORMAT_VERSION = 2

PathLike = str | os.PathLike[str]
Attachments = Iterable[tuple[str, Iterable[np.ndarray]]]
"""Named entries, each as consecutive pieces of bytes."""

_ATTACHMENTS_FOLDER = "archive/attachments/"  # torch wants every entry under its own top folder.
_PIECE_BYTES = 2**23


def write_checkpoint(
    checkpoint: Mapping[str, Any], path: PathLike, attachments: Attachments = ()
) -> None:
    with _upload(str(path)) if is_url(path) else atomic_write(Path(path)) as file:
        torch.save(checkpoint, file)
        file.seek(0)
        if objects := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            raise CheckpointError(
                f"Could not save {path}: it would hold Python objects ({', '.join(objects)}), and "
                "then not load. Have your callback or hook save tensors, numbers and text instead."
            )
        with zipfile.ZipFile(file, "a") as archive:
            for name, pieces in attachments:
                with archive.open(_ATTACHMENTS_FOLDER + name, "w", force_zip64=True) as entry:
                    for piece in pieces:
                        entry.write(piece.data)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Whatever happens, `path` holds either its old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError, with the system's reason as its context.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise CheckpointError(
            f"Could not save {path}: {cause.strerror}. Any earlier file of that name is intact."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def _upload(url: str) -> Iterator[IO[bytes]]:
    """An archive needs a file that can seek, and a store shows an object only once it is whole."""
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        with fsspec.open(url, "wb") as target:
            shutil.copyfileobj(file, target, _PIECE_BYTES)


def is_url(path: PathLike) -> bool:
    return "://" in str(path)


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    """The checkpoint as plain data on the CPU, without its attachments. Runs no code."""
    with _opened(path) as archive:
        for name in archive.namelist():
            if not name.startswith(_ATTACHMENTS_FOLDER):
                with archive.open(name) as entry:  # torch itself skips the checksums.
                    while entry.read(_PIECE_BYTES):
                        pass
        assert archive.fp is not None
        archive.fp.seek(0)
        try:
            checkpoint = torch.load(archive.fp, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise CheckpointError(
                f"{path} holds Python objects, not only data, so it was not loaded: that could "
                "run code."
            ) from None
        except RuntimeError:
            checkpoint = None
    section = checkpoint.get(SECTION) if isinstance(checkpoint, dict) else None
    if not isinstance(section, dict) or not isinstance(section.get("format_version"), int):
        raise CheckpointError(f"{path} is not an rl_lightning checkpoint.")
    if section["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {section['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. A newer release wrote it: upgrade rl-lightning."
        )
    if section["format_version"] == 1:
        migration.from_format_1(checkpoint, section)
    return checkpoint


def read_with_paths(path: PathLike) -> dict[str, Any]:
    """`best.ckpt` leaves local paths out. While it is in its run, `last.ckpt` has them."""
    checkpoint = read_checkpoint(path)
    section, beside = checkpoint[SECTION], Path(path).with_name("last.ckpt")
    if LOCAL_PATH in repr(checkpoint["hyper_parameters"]) and beside.is_file():
        last = read_checkpoint(beside)
        if last[SECTION]["run_id"] == section["run_id"]:
            checkpoint["hyper_parameters"] = filled_in(
                checkpoint["hyper_parameters"], last["hyper_parameters"]
            )
            for key in ("own_arguments", "policy"):
                section[key] = filled_in(section[key], last[SECTION][key])
    return checkpoint


def read_attachment(path: PathLike, name: str, into: np.ndarray) -> None:
    with _opened(path) as archive:
        if _ATTACHMENTS_FOLDER + name not in archive.namelist():
            raise CheckpointError(
                f"{path} has lost its replay buffer, as torch.save would drop it."
            )
        with archive.open(_ATTACHMENTS_FOLDER + name) as entry:
            for piece in pieces_of(into):
                piece[:] = np.frombuffer(entry.read(len(piece)), np.uint8)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A view of a contiguous array's memory."""
    return array.reshape(-1).view(np.uint8)


def pieces_of(array: np.ndarray) -> Iterator[np.ndarray]:
    data = as_bytes(array)
    return (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[zipfile.ZipFile]:
    try:
        with (
            fsspec.open(path, expand=False) if is_url(path) else open(path, "rb") as file,
            zipfile.ZipFile(file) as archive,
        ):
            # In what is left of a cut file, zipfile can find the archive of the best policy.
            if not archive.filelist or archive.filelist[0].header_offset:
                raise zipfile.BadZipFile
            yield archive
    except IsADirectoryError:
        raise CheckpointError(
            f"{path} is a folder. Name a file, such as checkpoints/last.ckpt inside a run."
        ) from None
    except OSError as error:
        raise CheckpointError(
            f"Cannot read the checkpoint {path}: {error.strerror or 'No such file'}."
        ) from None
    except (zipfile.BadZipFile, EOFError):
        raise CheckpointError(f"{path} is cut short, damaged, or not a checkpoint.") from None
