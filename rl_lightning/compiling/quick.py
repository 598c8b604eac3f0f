"""A quick form of some Python, which checks that it still does what the Python would."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning import seeding
from rl_lightning.compiling.choice import WITHOUT_A_BUILD, Method, accelerate
from rl_lightning.compiling.programs import Program, Runner, Uncompilable
from rl_lightning.compiling.recording import Recording, Replay
from rl_lightning.compiling.tripwire import Tripwire
from rl_lightning.compiling.vetting import has_hooks, vetted_recording
from rl_lightning.console import say

_MOST_CHANGES = 2  # Each costs a new build.
_FIRST_CALLS = 64
"""All of these are checked, to find out whether things change at moments that nobody announces."""


@dataclasses.dataclass
class Watch:
    """Tells the quick forms of one run when the user's code may have changed something."""

    is_needed: bool = False
    moment: int = 0
    tripwire: Tripwire | None = None
    reads: dict[str, object] = dataclasses.field(default_factory=dict)
    """Attributes that move on between moments and have just been read, each with its owner."""
    build_seconds: float = 0.0

    def touch(self) -> None:
        self.moment += self.is_needed

    def look(self) -> None:
        """After the user's own `learn` has had a turn."""
        if self.tripwire is not None and self.tripwire.is_tripped():
            self.touch()


@dataclasses.dataclass
class History:
    """What the checks have found. A resumed run needs it, to take the same path."""

    structure: str = ""
    numbers: dict[str, float] = dataclasses.field(default_factory=dict)
    varying: list[str] = dataclasses.field(default_factory=list)
    """The places of the numbers that have changed, and are now inputs of the program."""
    changes: int = 0
    is_restless: bool = False
    """Something changed at a moment that nobody announced."""
    refusal: str = ""
    inputs: str = ""
    """The shapes and types that the program is for."""


class Work(NamedTuple):
    trial: Callable[[], Tensor | None]
    """Runs the part that may be the user's, and returns the loss if there is one."""
    run: Callable[[Sequence[Tensor], Sequence[Tensor], Replay], Sequence[Tensor]]
    """Does it all on stand-ins for `state` and `inputs`, with that part inside the `Replay`."""
    layers: Callable[[], Iterable[nn.Module]]
    state: list[Tensor]
    inputs: Sequence[Tensor] = ()
    weights: Sequence[Tensor] = ()
    """Those for which `run` has stand-ins of its own."""
    settings: Callable[[], object] = tuple
    """Whatever else `run` takes to be constant."""
    any_rows: bool = False
    exact: bool = True


class Quick:
    def __init__(self, name: str, method: Method, watch: Watch, history: History) -> None:
        """With a `name`, such as "Acting", it says why if it has to step aside."""
        self.name, self.method, self.history = name, method, history
        self.runner: Runner | None = None
        self.watch = watch
        self._work: Work | None = None
        self._recording: Recording
        self._layers: list[nn.Module] = []
        self._varying: dict[str, Tensor] = {}
        self._reads: dict[str, object] = {}
        self._checked_at: list[Any] | None = None
        self._checks = 0
        self._has_given_up = False

    def assign(self, work: Work) -> None:
        self._work, self.runner, self._checked_at = work, None, None

    def is_due(self) -> bool:
        if self._has_given_up or self._checked_at is None:
            return not self._has_given_up
        if not self.watch.is_needed:
            return False
        is_wary = self._checks < _FIRST_CALLS or self.history.is_restless
        return is_wary or self._checked_at != self._now()

    def refresh(self, *others: "Quick") -> None:
        """Checks itself and `others`, and builds side by side those that need it."""
        began = time.perf_counter()
        programs = {each: program for each in (self, *others) if (program := each._check())}
        if programs:
            with _aside():
                results = accelerate(list(programs.values()), self.method)
            for each, result in zip(programs, results, strict=True):
                if isinstance(result, Uncompilable):
                    each._give_up(result)
                else:
                    each.runner = result
            self.watch.build_seconds += time.perf_counter() - began

    def _check(self) -> Program | None:
        """Returns a program, if the runner is missing or out of date."""
        work, history = self._work, self.history
        assert work is not None
        self._checks += 1
        try:
            if history.refusal:
                raise Uncompilable(history.refusal)
            is_announced = self._checked_at != self._now()
            recording = self._record(work)
            if not is_announced and recording.numbers != history.numbers:
                history.is_restless = True
            if self._note_changes(recording, work) and self.runner is not None:
                history.is_restless |= not is_announced
                self.runner = None
                recording = self._record(work)
        except Exception as error:  # Users' code can fail in any way here, and yet run eagerly.
            self._give_up(Uncompilable.from_error(error))
            return None
        self._checked_at = self._now()
        program = self._program(work, recording) if self.runner is None else None
        if self.runner is not None and recording is not self._recording:  # A tensor may be new.
            new = dict(zip(map(id, self._recording.outside), recording.outside, strict=True))
            self.runner.state[:] = [new.get(id(each), each) for each in self.runner.state]
        self._recording = recording
        for place, tensor in self._varying.items():
            tensor.fill_(recording.numbers[place])
        return program

    def _record(self, work: Work) -> Recording:
        given, is_built = [*work.state, *work.inputs, *work.weights], self.runner is not None
        self._layers = self._layers if is_built else list(work.layers())
        if has_hooks(self._layers, "forward", "forward_pre"):
            raise Uncompilable("a hook on a layer must see every step")
        self._reads = self.watch.reads = {}
        try:
            if is_built and self._recording.is_repeated_by(work.trial):
                return self._recording
            with _aside():
                if not is_built:
                    return vetted_recording(work.trial, given, self._layers)
                with Recording(given) as recording:
                    work.trial()
            return recording
        finally:
            self.watch.reads = {}

    def _note_changes(self, recording: Recording, work: Work) -> bool:
        """Whether there are any that the present program does not allow for."""
        history, numbers = self.history, recording.numbers
        structure, varying = f"{recording.structure} {work.settings()}", []
        if structure == history.structure:
            moved = {place for place in numbers if numbers[place] != history.numbers[place]}
            varying = sorted(moved.union(history.varying))
        has_changed = (structure, varying) != (history.structure, history.varying)
        history.changes += has_changed and bool(history.structure)
        history.structure, history.numbers, history.varying = structure, dict(numbers), varying
        if history.changes > _MOST_CHANGES:
            raise Uncompilable("what it does keeps changing")
        return has_changed

    def _program(self, work: Work, recording: Recording) -> Program:
        outside, recorded = recording.outside, dict(recording.numbers)
        device = (outside or work.state)[0].device
        self._varying = {place: torch.zeros((), device=device) for place in self.history.varying}
        parts: list[Sequence[object]] = [work.state, outside, list(self._varying), work.inputs]

        def function(*tensors: Tensor) -> Sequence[Tensor]:
            rest = iter(tensors)
            state, stand_ins, numbers, inputs = ([next(rest) for _ in part] for part in parts)
            replay = Replay(
                dict(zip(map(id, outside), stand_ins, strict=True)),
                {p: (recorded[p], n) for p, n in zip(self._varying, numbers, strict=True)},
            )
            outputs = work.run(state, inputs, replay)
            if replay.numbers_left:
                raise Uncompilable("a number in it changes from call to call")
            return outputs

        state = [*work.state, *outside, *self._varying.values()]
        return Program(function, state, list(work.inputs), work.any_rows, work.exact)

    def _now(self) -> list[Any]:
        return [self.watch.moment, *(getattr(owner, name) for name, owner in self._reads.items())]

    def _give_up(self, reason: Uncompilable) -> None:
        if self._checks > 1:  # Otherwise the cause is there again on a resume, or is mended.
            self.history.refusal = str(reason)
        self.runner, self._has_given_up = None, True
        if self.name:
            say(f"{self.name} eagerly, because {reason}.")


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    """In full precision, and with no trace on the global generators."""
    with seeding.globals_restored(), contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, WITHOUT_A_BUILD):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield
