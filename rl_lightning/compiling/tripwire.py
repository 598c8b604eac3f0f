"""A look, in microseconds, at whether the user's code has set anything that a loss can reach.

It only says when a check is worth making before the next one that is due anyway.
"""

import gc
from collections.abc import Iterable
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from rl_lightning.contents import surroundings

_LIBRARIES = ("builtins", "gymnasium", "lightning", "logging", "numpy", "rl_lightning", "torch")
_LONGEST = 256  # A larger container holds data, not settings.
_MOST = 2000


class Tripwire:
    def __init__(self, roots: Iterable[object]) -> None:
        self._roots = list(roots)
        self._containers = _containers(self._roots)
        self._contents = gc.get_referents(*self._containers)

    def is_tripped(self) -> bool:
        before, self._contents = self._contents, gc.get_referents(*self._containers)
        try:
            if before == self._contents:
                return False
        except (RuntimeError, ValueError):  # Arrays that are not the same object.
            pass
        known = set(map(id, before))
        new = (each for each in self._contents if id(each) not in known)
        if not all(isinstance(each, int | float | str | Tensor) for each in new):
            self._containers = _containers(self._roots)
            self._contents = gc.get_referents(*self._containers)
        return True


def _containers(roots: list[Any]) -> list[object]:
    found: dict[int, object] = {}
    seen, pending = {}, list(roots)
    while pending and len(found) < _MOST:
        if id(item := pending.pop()) in seen or isinstance(item, ModuleType):
            continue
        seen[id(item)] = item
        home = (item if isinstance(item, type | FunctionType) else type(item)).__module__
        is_users = str(home).partition(".")[0] not in _LIBRARIES
        if type(item) is CellType or (type(item) in (dict, list) and len(item) <= _LONGEST):
            found[id(item)] = item
            pending += gc.get_referents(item)
        elif isinstance(item, FunctionType) and is_users:
            found[id(item.__globals__)] = item.__globals__
            pending += [*surroundings(item)[0].values(), *(item.__closure__ or ())]
        elif isinstance(item, type) and is_users:
            pending += [*gc.get_referents(vars(item)), *item.__bases__]
        elif hasattr(item, "__dict__") and not isinstance(item, type | FunctionType):
            pending += [vars(item), type(item)] if is_users or isinstance(item, nn.Module) else []
    return list(found.values())
