"""A callback's way into live environments, and the record that lets a resumed run repeat it."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from rl_lightning.envs.batch import EnvBatch
from rl_lightning.envs.layers import Call
from rl_lightning.envs.plain import NotPlain, pack, unpack
from rl_lightning.errors import OptionError
from rl_lightning.redaction import withheld, without_secrets

MAX_BYTES = 2**26


class LiveEnvs:
    """The three methods of Gymnasium's `VectorEnv` that reach every environment."""

    def __init__(self, apply: Callable[[Call, bool], list[Any]]) -> None:
        """`apply` takes a call, and whether that may change anything."""
        self._apply = apply

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of each environment, or of one of its wrappers."""
        return tuple(self._apply(Call(name, args, kwargs), True))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return tuple(self._apply(Call(name), False))

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple holds a value for each environment. Anything else goes to all."""
        if not isinstance(values, list | tuple):
            values = [values]
        elif len(values) != (size := len(self.get_attr("render_mode"))):
            raise OptionError(
                f"set_attr got {len(values)} values of {name} for {size} environments. To give "
                f"each the same list, pass [values] * {size}."
            )
        self._apply(Call(name, values=list(values)), True)


class CallLog:
    """The calls that may have changed a batch of environments, oldest first."""

    def __init__(self) -> None:
        self.count = 0
        self.unsaved: list[str] = []
        """The names in calls that a checkpoint cannot hold."""
        self._entries: list[tuple[int, int, str, bool, Any]] = []
        """Each has its number, its step, its name, whether it sets that, and all of it packed."""
        self._bytes = 0

    def apply(self, envs: EnvBatch, call: Call, step: int = 0, settled: int | None = None) -> Any:
        """The first `settled` calls came before every episode in progress."""
        given = [{call.name: value} for value in (*call.args, *(call.values or ()))]
        packed = None
        with contextlib.suppress(NotPlain):
            if not any(withheld(without_secrets([*given, call.kwargs]))):
                packed = pack(tuple(call))
        answers = envs.apply(call, range(envs.size))
        if call.values is not None:
            self._drop_overwritten(call.name, self.count if settled is None else settled)
        size = len(pickle.dumps(packed))
        if packed is not None and self._bytes + size <= MAX_BYTES:
            self._entries.append((self.count, step, call.name, call.values is not None, packed))
            self._bytes += size
        elif call.name not in self.unsaved:
            self.unsaved.append(call.name)
        self.count += 1
        return answers

    def by_step(self) -> dict[int, list[tuple[int, Call]]]:
        calls: dict[int, list[tuple[int, Call]]] = {}
        for number, step, *_, packed in self._entries:
            calls.setdefault(step, []).append((number, Call(*unpack(packed))))
        return calls

    def repeat(self, envs: EnvBatch, before: Sequence[int] | None = None) -> None:
        """All calls, or for each environment those with a number below its own in `before`."""
        if self._entries and envs.replayable:  # A method may count on what `reset` sets up.
            snapshots = envs.snapshots(with_attributes=False)
            envs.reset(range(envs.size), [0] * envs.size)
            envs.restore(snapshots, "now")
        for number, *_, packed in self._entries:
            if indices := [i for i in range(envs.size) if before is None or number < before[i]]:
                envs.apply(Call(*unpack(packed)), indices)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "unsaved": list(self.unsaved), "entries": list(self._entries)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self.unsaved, self._entries = state["count"], state["unsaved"], state["entries"]
        self._bytes = sum(len(pickle.dumps(entry[-1])) for entry in self._entries)

    def _drop_overwritten(self, name: str, settled: int) -> None:
        """Of the settled values of an attribute since the last method ran, the latest is enough."""
        has_later = False
        for place in reversed(range(len(self._entries))):
            number, _, own_name, sets, packed = self._entries[place]
            if not sets:
                break
            if own_name == name and number < settled:
                if has_later:
                    del self._entries[place]
                    self._bytes -= len(pickle.dumps(packed))
                has_later = True
