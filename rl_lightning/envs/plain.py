"""An environment's own values as data that a checkpoint can hold and load without running code.

In that data, a tuple stands for a value of another type: its name, and then its parts.
"""

import collections
import pathlib
from typing import Any

import numpy as np

_SCALARS = (bool, int, float, str, type(None))
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class NotPlain(TypeError):
    """Its message is the name of the type."""


def pack(value: Any) -> Any:
    """A copy that shares no memory with `value`."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in _SEQUENCES.values():
        return kind.__name__, list(map(pack, value))
    if kind in _MAPPINGS.values():
        return kind.__name__, [[pack(key), pack(item)] for key, item in value.items()]
    if kind is collections.deque:
        return "deque", list(map(pack, value)), value.maxlen
    if kind is bytes:
        return "bytes", value.decode("latin-1")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUMm":
        name = "array" if isinstance(value, np.ndarray) else "number"
        return name, value.tobytes().decode("latin-1"), value.dtype.str, list(value.shape)
    if kind is np.random.Generator:
        return "generator", pack(value.bit_generator.state)
    if isinstance(value, pathlib.PurePath):
        return "path", str(value)
    if kind.__module__.startswith("torch") and hasattr(value, "detach"):
        return "tensor", value.detach().cpu().clone()
    raise NotPlain(kind.__name__)


def unpack(data: Any) -> Any:
    match data:
        case (name, items) if name in _SEQUENCES:
            return _SEQUENCES[name](map(unpack, items))
        case (name, pairs) if name in _MAPPINGS:
            return _MAPPINGS[name]({unpack(key): unpack(item) for key, item in pairs})
        case ("deque", items, longest):
            return collections.deque(map(unpack, items), longest)
        case ("bytes", text):
            return text.encode("latin-1")
        case ("array" | "number" as name, text, dtype, shape):
            array = np.frombuffer(bytearray(text, "latin-1"), dtype).reshape(shape)
            return array if name == "array" else array[()]
        case ("generator", packed) if (state := unpack(packed))["bit_generator"] in _GENERATORS:
            bits = getattr(np.random, state["bit_generator"])()
            bits.state = state
            return np.random.Generator(bits)
        case ("path", text):
            return pathlib.Path(text)
        case ("tensor", tensor):
            return tensor.clone()
    return data
