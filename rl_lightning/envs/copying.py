"""Copies of an environment that is already built, and why there can be none."""

import copy
import inspect
from types import FunctionType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle
from gymnasium.vector import VectorEnv

from rl_lightning.contents import plain_attributes, reachable


class Uncopyable(Exception):
    """Its message completes "It cannot be copied, because ..."."""


def faithful_copy(env: Any) -> Any:
    """Some obstacles are sought first, since the mere attempt could take or end a connection."""
    held = [item for item in reachable(env) if hasattr(item, "__dict__")]
    if reason := rebuilt_part(env) or _released_part(held) or _bound_function(held):
        raise Uncopyable(reason)
    copies: dict[int, Any] = {}
    try:
        twin = deep_copy(env, copies)
    except Exception as error:
        raise Uncopyable(f"it holds something that Python cannot copy ({error})") from None
    if twin.unwrapped is env.unwrapped:
        raise Uncopyable("its copy is the same object")
    for item in held:
        if id(item) in copies and (name := _lost_attribute(item, copies[id(item)])):
            raise Uncopyable(f"a copy would lose {type(item).__name__}.{name}")
    return twin


def deep_copy(root: Any, copies: dict[int, Any] | None = None) -> Any:
    """As `copy.deepcopy`, but arrays that share their memory still do so in the copy."""
    copies = {} if copies is None else copies
    for whole, views in shared_arrays(root):
        twin = copies[id(whole)] = whole.copy("K")
        for view in views:
            offset = view.ctypes.data - whole.ctypes.data
            copies[id(view)] = np.ndarray(
                view.shape, view.dtype, twin.ravel("K"), offset, view.strides
            )
    return copy.deepcopy(root, copies)


def shared_arrays(root: Any) -> list[tuple[np.ndarray, list[np.ndarray]]]:
    """Each array that `root` reaches in several ways, with its views."""
    ways: dict[int, tuple[np.ndarray, list[np.ndarray]]] = {}
    for item in reachable(root):
        if type(item) is np.ndarray and item.flags.writeable and not item.dtype.hasobject:
            whole = item.base if type(item.base) is np.ndarray else item
            if whole.flags.forc:
                ways.setdefault(id(whole), (whole, []))[1].append(item)
    return [
        (whole, [each for each in arrays if each is not whole])
        for whole, arrays in ways.values()
        if len(arrays) > 1
    ]


def rebuilt_part(root: Any) -> str | None:
    """Copying or pickling such a part runs its constructor again, and loses every later change."""
    for item in reachable(root):
        kind: Any = type(item)
        has_own_way = hasattr(kind, "__setstate__") or kind.__reduce__ is not object.__reduce__
        if has_own_way and isinstance(item, gymnasium.Env | VectorEnv | EzPickle):
            return f"a copy of {kind.__name__} is built anew, without any later change to it"
    return None


def _released_part(held: list[Any]) -> str | None:
    for item in held:
        release = getattr(type(item), "__del__", None)
        # Before Gymnasium 1.2, every vector environment and wrapper has one.
        if inspect.isfunction(release) and release.__module__ != VectorEnv.__module__:
            return f"{type(item).__name__} holds something that a copy would share and then release"
    return None


def _bound_function(held: list[Any]) -> str | None:
    """In a copy, a lambda would still look at the original. Gymnasium's own read only spaces."""
    changing = {id(item) for item in held if not isinstance(item, FunctionType | gymnasium.Space)}
    for item in held:
        is_own = isinstance(item, FunctionType) and "gymnasium." not in str(item.__module__)
        if is_own and changing & set(map(id, reachable(item, through_functions=True))):
            return f"its function {item.__name__} refers to the original"
    return None


def _lost_attribute(original: Any, twin: Any) -> str | None:
    if not hasattr(twin, "__dict__"):
        return None
    before, after = plain_attributes(original), plain_attributes(twin)
    for name, value in vars(original).items():
        is_dropped = value is not None and vars(twin).get(name) is None
        if "cache" not in name and (is_dropped or before.get(name) not in (None, after.get(name))):
            return str(name)
    return None
