"""Refuses Python that does more than a program would: it keeps things, or has its own backward."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from rl_lightning.compiling.programs import Uncompilable
from rl_lightning.compiling.recording import Recording


def vetted_recording(
    trial: Callable[[], Tensor | None], given: Sequence[Tensor], layers: Iterable[nn.Module]
) -> Recording:
    """`trial` returns the loss, if there is one."""
    with _attributes_kept(layers), Recording(given) as recording:
        loss = trial()
    _refuse_own_backward(loss)
    if len({tensor.device for tensor in recording.outside}) > 1:
        raise Uncompilable("it reads tensors on several devices")
    made = recording.made
    del loss, recording.calls[:]
    if any(reference() is not None for reference in made):
        gc.collect()  # A cycle of garbage may still hold one.
    if any(reference() is not None for reference in made):
        raise Uncompilable("it keeps or logs a tensor that it has computed")
    return recording


def has_hooks(owners: Iterable[object], *kinds: str) -> bool:
    """On layers, weights or optimisers. Torch has no public way to ask."""
    names = [f"_{kind}_hooks" for kind in kinds]
    return any(getattr(owner, name, None) for owner in owners for name in names)


@contextlib.contextmanager
def _attributes_kept(layers: Iterable[nn.Module]) -> Iterator[None]:
    """A layer keeps its parameters and buffers in dictionaries among its attributes."""
    own = list(map(vars, layers))
    tables = [*own, *(each for table in own for each in table.values() if type(each) is dict)]
    copies = list(map(dict, tables))
    yield
    changed = []
    for table, copy in zip(tables, copies, strict=True):
        changed += [name for name, value in table.items() if copy.get(name) is not value]
        table.clear()
        table.update(copy)
    if changed:
        raise Uncompilable(f"it assigns to `{changed[0]}`, instead of changing a buffer in place")


def _refuse_own_backward(loss: Tensor | None) -> None:
    pending, seen = [None if loss is None else loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if isinstance(node, BackwardCFunction):
                raise Uncompilable(f"{type(node).__name__} computes its gradient in Python")
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
