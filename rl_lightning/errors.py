"""Errors whose message is all that a user needs. The command line shows no traceback."""

import difflib
import importlib.util
import numbers
from collections.abc import Iterable


class RLLightningError(Exception):
    """The base of all the errors below."""


class OptionError(RLLightningError, ValueError):
    """An option is unknown, out of range, or at odds with another."""


class EnvError(RLLightningError, ValueError):
    """An environment cannot be built, or broke the Gymnasium contract."""


class MissingExtraError(RLLightningError, ImportError):
    """An optional part of the package is not installed."""


class CheckpointError(RLLightningError, RuntimeError):
    """A checkpoint cannot be written, read or resumed."""


class UntrustedError(CheckpointError):
    """A checkpoint names the user's own code, and they have not allowed importing it."""

    def __init__(self, path: object, names: list[str], cure: str = "pass trust=True.") -> None:
        super().__init__(path, names, cure)

    def __str__(self) -> str:
        path, names, cure = self.args
        return (
            f"{path} names code outside rl_lightning, which loading it would run: "
            f"{', '.join(names)}. If you trust the file, {cure}"
        )


class DivergenceError(RLLightningError, FloatingPointError):
    """The loss or the weights are no longer finite."""


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A sentence that names the nearest candidate, with a leading space; empty if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[matches[0]]}'?" if matches else ""


def missing_extra(what: str, extra: str) -> MissingExtraError:
    cure = f'pip install "rl-lightning[{extra}]"'
    return MissingExtraError(f"{what} needs an extra that is not installed: {cure}")


def require_extra(extra: str, what: str, package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise missing_extra(what, extra)


def require_count(name: str, value: object, least: int = 1, most: int = 2**32 - 1) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_whole and least <= value <= most):  # type: ignore[operator]
        raise OptionError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
