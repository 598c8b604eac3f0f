"""DQN, REINFORCE, PPO and SAC as PyTorch Lightning modules on Gymnasium."""

import importlib
import re
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

# The stub lists the public names. They are imported on first use: Lightning takes seconds to load,
# and `--help`, environment workers and `load_policy` have no need of it.
_STUB = Path(__file__).with_suffix(".pyi").read_text("utf-8")
_HOMES = {name: home for home, name in re.findall(r"from \.(\S+) import (\w+)", _STUB)}
__all__ = list(_HOMES)


def classes_in(package: str) -> list[str]:
    """The public names that one of our packages holds."""
    return [name for name, home in _HOMES.items() if home.startswith(f"{package}.")]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
