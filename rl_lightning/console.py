"""Messages for the person who watches a run."""

import sys

from lightning_utilities.core.rank_zero import rank_zero_only
from tqdm import tqdm


def say(message: str) -> None:
    """Prints once for all ranks, above the progress bar."""
    if getattr(rank_zero_only, "rank", 0) == 0:
        tqdm.write(message)
        sys.stdout.flush()
