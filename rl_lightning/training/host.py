"""Settings of the whole process that suit a run. They are put back afterwards."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

import torch

from rl_lightning.policies.policy import Policy

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_SMALL_UPDATE = 3e7
"""Up to this many rows times weights, an update is mostly overhead, and one thread is quickest."""


def suited_to(policy: Policy, rows: int) -> contextlib.AbstractContextManager[None]:
    weights = sum(weight.numel() for weight in policy.parameters())
    is_small = not policy.encoder.is_deep and weights * rows <= _SMALL_UPDATE
    return threads(1) if is_small else freed_memory_kept()


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def old_objects_frozen() -> Iterator[None]:
    """Each full collection of garbage would walk all of torch again."""
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def freed_memory_kept() -> Iterator[None]:
    """glibc would hand a large network's activations back to the system after every update, and
    then fault them in again, page by page."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)  # Both are now where glibc's own tuning would end.
