"""Reaching into an environment and its wrappers: their methods, attributes and `state_dict`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium import Wrapper
from gymnasium.vector import VectorWrapper

from rl_lightning.contents import plain_attributes
from rl_lightning.envs.plain import NotPlain, pack, unpack
from rl_lightning.errors import EnvError, did_you_mean


class Call(NamedTuple):
    """A method to call or an attribute to read; or, with `values`, an attribute to set."""

    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    values: list[Any] | None = None
    """One for all environments, or one for each."""

    def value_for(self, index: int) -> Any:
        assert self.values is not None
        value = self.values[index % len(self.values)]
        with contextlib.suppress(NotPlain):  # A copy of its own, as it would get in a worker.
            return unpack(pack(value))
        return value

    def on(self, env: Any, index: int) -> Any:
        """The outermost layer that has the name answers. A new one goes to the innermost."""
        layers = list(layers_of(env))
        owner = next((layer for layer in layers if hasattr(layer, self.name)), layers[-1])
        if self.values is not None:
            return setattr(owner, self.name, self.value_for(index))
        if not hasattr(owner, self.name):
            hint = did_you_mean(self.name, [name for layer in layers for name in dir(layer)])
            raise EnvError(f"{type(owner).__name__} has no attribute '{self.name}'.{hint}")
        found = getattr(owner, self.name)
        return found(*self.args, **self.kwargs) if callable(found) else found


def layers_of(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the environment itself."""
    yield env
    if isinstance(env, Wrapper | VectorWrapper) or getattr(type(env), "is_adapter", False):
        yield from layers_of(env.env)


def is_stock(value: Any) -> bool:
    """Whether the class of an object is Gymnasium's or ours, whose habits are known."""
    return type(value).__module__.startswith(("gymnasium.", "rl_lightning."))


class Lasting:
    """What some layers may carry from one episode to the next."""

    def __init__(self, layers: Sequence[Any]) -> None:
        others = [each for each in layers if not each.__module__.startswith("rl_lightning.")]
        self._watched = [] if all(map(is_stock, layers)) else others
        self.keepers = [
            layer
            for layer in layers
            if all(callable(getattr(layer, name, 0)) for name in ("state_dict", "load_state_dict"))
        ]

    def state(self) -> dict[str, Any]:
        state = {}
        for name, layer in self._named_keepers():
            try:
                state[name] = pack(layer.state_dict())
            except NotPlain as kind:
                raise EnvError(
                    f"{type(layer).__name__}.state_dict() holds a {kind}, which a checkpoint "
                    "cannot. Return numbers, text, arrays, and lists and dictionaries of them."
                ) from None
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, layer in self._named_keepers():
            if name in state:
                layer.load_state_dict(unpack(state[name]))

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        state = self.state()
        yield
        self.restore(state)

    def attributes(self) -> dict[str, str]:
        """Digests of the plain attributes of the layers that have no `state_dict`."""
        return {
            f"{type(layer).__name__}.{name}": digest
            for layer in self._watched
            if not any(layer is keeper for keeper in self.keepers)
            for name, digest in plain_attributes(layer).items()
        }

    def _named_keepers(self) -> Iterator[tuple[str, Any]]:
        """From the innermost, so that a wrapper which is added later moves no other's name."""
        return ((str(place), layer) for place, layer in enumerate(reversed(self.keepers)))
