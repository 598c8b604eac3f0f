"""How much memory this process may still take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from rl_lightning.errors import OptionError

_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""The limit, the use, and the cache within that, in each version of control groups."""


def require_memory(size: float, what: str, cure: str) -> None:
    """Refuses `size` bytes that the machine does not have, before anything allocates them."""
    available = min([psutil.virtual_memory().available, *_room_in_groups()])
    if size > available:
        raise OptionError(
            f"{what} needs {size / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is free. "
            f"{cure}"
        )


def _room_in_groups() -> Iterator[int]:
    """On Linux, a container or a cluster's job has a limit far below the machine's."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        for group in (Path(name), *Path(name).parents) if controller in _FILES else ():
            folder = _GROUPS / controller / group.relative_to("/")
            limit, used, spare = _FILES[controller]
            with contextlib.suppress(OSError, ValueError):  # No such group, or a limit of "max".
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                figures = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + int(figures.get(spare, 0))
