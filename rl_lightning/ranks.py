"""The processes of one run, and what they tell each other."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_MESSAGE_BYTES = 2**23
_SLOT_BYTES = 2**11
_EXCHANGE_BYTES = 2**20


class Ranks:
    """This process among the others. With one process, no method communicates.

    Every rank must call `gather` and `average` in the same order.
    """

    def __init__(self, index: int = 0, count: int = 1, on_this_machine: int = 1) -> None:
        self.index = index
        self.count = count
        self.on_this_machine = on_this_machine
        # Host data goes over gloo, whichever backend carries the gradients.
        self._host_group = dist.new_group(backend="gloo") if count > 1 else None

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks. Small ones take a single message."""
        values = [value] * self.count
        if self.count == 1:
            return values
        data, slot = pickle.dumps(value), torch.zeros(_SLOT_BYTES, dtype=torch.uint8)
        if len(data) <= _SLOT_BYTES:
            slot.numpy()[: len(data)] = memoryview(data)
        slots = self._exchange(slot).numpy()
        if slots[:, 0].all():  # No pickle begins with a zero.
            return list(map(pickle.loads, slots))
        dist.all_gather_object(values, value, group=self._host_group)
        return values

    def average(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The mean of each over the ranks, in one message."""
        message = torch.cat([each.flatten() for each in tensors])
        if message.is_cpu and self.count * message.nbytes <= _EXCHANGE_BYTES:
            message = self._exchange(message).sum(0)
        else:
            dist.all_reduce(message)
        pieces = message.div_(self.count).split([each.numel() for each in tensors])
        return [piece.view_as(each) for piece, each in zip(pieces, tensors, strict=True)]

    def send_to_first(self, data: np.ndarray) -> None:
        """Streams bytes to rank 0, which must call `receive`."""
        for start in range(0, len(data), _MESSAGE_BYTES):
            piece = torch.from_numpy(data[start : start + _MESSAGE_BYTES])
            dist.send(piece, dst=0, group=self._host_group)

    def receive(self, rank: int, size: int) -> Iterator[np.ndarray]:
        """The `size` bytes that `rank` sends, piece by piece."""
        for start in range(0, size, _MESSAGE_BYTES):
            piece = torch.empty(min(_MESSAGE_BYTES, size - start), dtype=torch.uint8)
            dist.recv(piece, src=rank, group=self._host_group)
            yield piece.numpy()

    def _exchange(self, own: Tensor) -> Tensor:
        """Every rank's, as rows. It takes one round, where gloo's all-reduce takes several."""
        sent = own.repeat(self.count, 1)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self._host_group)
        return received

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_host_group": None}
