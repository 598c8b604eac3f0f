"""Messages for the person who watches a run."""

import sys
from pathlib import Path

from lightning_utilities.core.rank_zero import rank_zero_only
from tqdm import tqdm


def say(message: str) -> None:
    """Prints once for all ranks, above the progress bar."""
    if getattr(rank_zero_only, "rank", 0) == 0:
        tqdm.write(message)
        sys.stdout.flush()


def shown(path: Path) -> str:
    """The path as a user would type it here."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
