"""The processes of one run, and what they tell each other."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")

_MESSAGE_BYTES = 2**23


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
        """Every rank's `value`, in the order of the ranks."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def average(self, tensor: torch.Tensor) -> None:
        """Replaces `tensor` with its mean over the ranks."""
        dist.all_reduce(tensor)
        tensor /= self.count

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

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_host_group": None}
