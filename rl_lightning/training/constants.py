"""The Python values that a trace freezes, watched so that a change to one is noticed."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from rl_lightning.training.programs import Uncompilable

_PLAIN = (bool, int, float, str, type(None))


class Constants:
    def __init__(self, policy: Any) -> None:
        """Notes the attributes of the user's own layers, as they now stand."""
        layers = [layer for layer in policy.modules() if _is_users(layer)]
        if policy.encoder.custom is not None:
            layers += policy.encoder.custom.modules()
        self.has_users_code = bool(layers)
        self._values = {
            (layer, name): value
            for layer in layers
            for name, value in vars(layer).items()
            if type(value) in _PLAIN and name != "training"
        }
        for layer in layers:  # A trace follows a tensor's values, but not its replacement.
            tensors = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
            self._values |= {(layer, name): tensor for name, tensor in tensors}

    def change(self) -> str | None:
        for (owner, name), value in self._values.items():
            now = getattr(owner, name)
            if now is not value and (type(now) not in _PLAIN or now != value):
                return f"{type(owner).__name__}.{name} changed"
        return None

    @contextlib.contextmanager
    def noting_reads(self, module: Any) -> Iterator[None]:
        """Adds those that a loss takes from the module, which has too many to watch them all."""
        original: Any = type(module)

        def read(instance: Any, name: str) -> Any:
            if name in ("progress", "trainer", "_trainer"):
                raise Uncompilable("the loss logs, or reads a counter such as num_timesteps")
            value = original.__getattribute__(instance, name)
            if type(value) in _PLAIN and name != "training":
                self._values.setdefault((instance, name), value)
            return value

        module.__class__ = type(original.__name__, (original,), {"__getattribute__": read})
        try:
            yield
        finally:
            module.__class__ = original


def _is_users(layer: nn.Module) -> bool:
    return not type(layer).__module__.startswith(("rl_lightning.", "torch."))
