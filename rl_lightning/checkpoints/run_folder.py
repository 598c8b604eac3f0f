"""A run's folder, which one process claims."""

import contextlib
import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import filelock
import yaml

from rl_lightning.checkpoints.file import atomic_write
from rl_lightning.contents import IDENTITY
from rl_lightning.errors import CheckpointError

LAST = Path("checkpoints/last.ckpt")
BEST = Path("checkpoints/best.ckpt")
_RUN_ID = ".run_id"
_WRITTEN_BY_A_RUN = (_RUN_ID, "config.yaml", "metrics.csv", "checkpoints/*")


class RunFolder:
    def __init__(self, path: Path, *, is_new: bool) -> None:
        """Raises `filelock.Timeout` if another process has the folder."""
        self.path = path
        self.is_new = is_new
        # The system drops the lock when its process ends, even by `kill -9`.
        self._lock = filelock.FileLock(path / ".lock", timeout=0, thread_local=False)
        self._lock.acquire()

    @classmethod
    def reopen(cls, path: Path) -> Self:
        try:
            return cls(path, is_new=False)
        except filelock.Timeout:
            raise CheckpointError(
                f"Another process is writing the run {path}. Stop it first, or resume from a copy "
                "of the checkpoint."
            ) from None
        except OSError as error:
            raise CheckpointError(
                f"Cannot write to the run {path}: {error.strerror}. Resume from a copy of the "
                "checkpoint."
            ) from None

    def label(self, run_id: str, config: Mapping[str, Any], identity: Mapping[str, str]) -> None:
        if identity:
            with atomic_write(self.path / IDENTITY) as file:
                file.write(json.dumps(identity).encode())
        with atomic_write(self.path / _RUN_ID) as file:
            file.write(run_id.encode())
        with atomic_write(self.path / "config.yaml") as file:
            yaml.safe_dump(
                dict(config), file, encoding="utf-8", sort_keys=False, allow_unicode=True
            )

    def close(self) -> None:
        self._lock.release()


def belongs_to(folder: Path, run_id: str) -> bool:
    return (folder / _RUN_ID).is_file() and (folder / _RUN_ID).read_bytes() == run_id.encode()


def is_unused(folder: Path) -> bool:
    return not any(any(folder.glob(name)) for name in _WRITTEN_BY_A_RUN)


def make_numbered_folder(root: Path, name: str) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    taken = [re.fullmatch(rf"{name}_(\d+)", entry.name) for entry in root.iterdir()]
    for number in itertools.count(max((int(match[1]) for match in taken if match), default=-1) + 1):
        with contextlib.suppress(FileExistsError):  # Another run got there first.
            (root / f"{name}_{number}").mkdir()
            break
    return root.absolute() / f"{name}_{number}"
