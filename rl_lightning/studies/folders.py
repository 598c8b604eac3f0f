"""A study's folder: used by one process, and for one set of settings."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import yaml

from rl_lightning.checkpoints.file import atomic_write
from rl_lightning.errors import OptionError

SETTINGS = "study.yaml"


def write_yaml(path: Path, data: Mapping[str, Any], comment: str = "") -> None:
    text = yaml.safe_dump(dict(data), sort_keys=False, allow_unicode=True)
    with atomic_write(path) as file:
        file.write("".join(f"# {line}\n" for line in comment.splitlines()).encode() + text.encode())


@contextlib.contextmanager
def claimed(folder: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """Results for other settings must not be mixed with new ones."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise OptionError(f"Another process is using {folder}. Choose another folder.") from None
    except OSError as error:
        raise OptionError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        path = folder / SETTINGS
        if not path.exists():
            write_yaml(path, settings)
        elif names := _differences(
            yaml.safe_load(path.read_bytes()), yaml.safe_load(yaml.safe_dump(dict(settings)))
        ):
            raise OptionError(
                f"{folder} holds runs with other settings ({', '.join(names)}). Choose another "
                "folder."
            )
        yield
    finally:
        lock.release()


def _differences(saved: Any, own: Any, name: str = "all") -> list[str]:
    if not (isinstance(saved, dict) and isinstance(own, dict)):
        return [] if saved == own else [name]
    keys = dict.fromkeys([*saved, *own])
    return [each for key in keys for each in _differences(saved.get(key), own.get(key), str(key))]
