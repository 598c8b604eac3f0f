"""Random streams. One seed gives each purpose on each rank a stream of its own."""

import contextlib
import random
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import numpy as np
import torch


class Purpose(IntEnum):
    EPISODES = 0
    EXPLORATION = 1
    BATCHES = 2
    VALIDATION = 3
    TEST = 4
    GLOBAL = 5
    PLAYBACK = 6
    DEMONSTRATIONS = 7


def settle_seed() -> int:
    """The argument of `seed_everything` that repeats all that torch draws from here on.

    If torch has drawn since it was seeded, or never was, it gets a new seed from its own stream.
    """
    seed = torch.initial_seed()
    fresh = torch.Generator().manual_seed(seed).get_state()
    if seed >= 2**32 or not torch.equal(torch.get_rng_state(), fresh):
        seed = int(torch.randint(2**32, ()))
        torch.manual_seed(seed)
    return seed


def draw_seed() -> int:
    """A run's seed, from torch's global generator, which `seed_everything` sets."""
    return int(torch.randint(2**62, ()))


def stream(seed: int, purpose: Purpose, rank: int, step: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, rank, step)))


def seed_host_globals(source: np.random.Generator) -> None:
    """Seeds the CPU's global generators, on which users' environments and networks may draw."""
    seed = int(source.integers(2**32))
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def globals_restored() -> Iterator[None]:
    """Whatever is drawn from the CPU's global generators meanwhile leaves no trace."""
    cpu = torch.device("cpu")
    state = global_state(cpu)
    try:
        yield
    finally:
        restore_global_state(state, cpu)


def global_state(device: torch.device) -> dict[str, Any]:
    """The state of the global generators, as plain data."""
    name, key, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(key).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_global_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
