"""Errors whose message is all that a user needs. The command line shows no traceback."""

import difflib
from collections.abc import Iterable

import psutil


class RLLightningError(Exception):
    """The base of all the errors below."""


class OptionError(RLLightningError, ValueError):
    """An option is unknown, out of range, or at odds with another."""


class EnvError(RLLightningError, ValueError):
    """An environment cannot be built, or broke the Gymnasium contract."""


class CheckpointError(RLLightningError, RuntimeError):
    """A checkpoint cannot be written, read or resumed."""


class DivergenceError(RLLightningError, FloatingPointError):
    """The loss or the weights are no longer finite."""


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A sentence that names the nearest candidate, with a leading space; empty if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[matches[0]]}'?" if matches else ""


def missing_extra(env_id: str, extra: str) -> EnvError:
    cure = f'pip install "rl-lightning[{extra}]"'
    return EnvError(f"{env_id} needs an extra that is not installed: {cure}")


def require_memory(size: float, what: str, cure: str) -> None:
    """Refuses `size` bytes that the machine does not have, before anything allocates them."""
    available = psutil.virtual_memory().available
    if size > available:
        raise OptionError(
            f"{what} needs {size / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is free. "
            f"{cure}"
        )
