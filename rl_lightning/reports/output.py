"""The files that reports go to."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rl_lightning.errors import OptionError

PathLike = str | os.PathLike[str]


def listed(value: Any) -> list[Any]:
    """One name or path, several, or none."""
    return [value] if isinstance(value, str | os.PathLike) else list(value or ())


def checked_path(output: PathLike, suffixes: Sequence[str], inputs: Iterable[Any] = ()) -> Path:
    """Refuses a format or a place that would fail only after the work is done."""
    path = Path(output).expanduser()
    if path.suffix.lower() not in suffixes:
        raise OptionError(f"The output must end in {' or '.join(suffixes)}, and {output} does not.")
    if path.is_dir():
        raise OptionError(f"The output {output} is a folder. Name a file.")
    refuse_overwriting(path, inputs)
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise OptionError(f"Cannot write {output}: {nearest} is no folder that you may write to.")
    return path


def refuse_overwriting(output: Path, inputs: Iterable[Any]) -> None:
    for each in inputs:
        is_file = isinstance(each, str | os.PathLike) and Path(each).expanduser().is_file()
        if is_file and output.exists() and output.samefile(Path(each).expanduser()):
            raise OptionError(f"The output {output} is also an input. Name another file.")


def as_text(cell: object) -> str:
    """For a CSV file. A spreadsheet would take such a cell for a formula."""
    return f"'{cell}" if str(cell).startswith(("=", "+", "-", "@", "\t", "\r")) else str(cell)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write, in a folder of its own. It replaces `path` only if all goes well."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent.absolute())
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}.") from None
    with staging as folder:
        draft = Path(folder, f"draft{path.suffix.lower()}")
        yield draft
        draft.replace(path)
