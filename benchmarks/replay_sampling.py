"""Times choosing and reading one batch of Atari stacks, from replays of two sizes (7 GB)."""

import statistics
import time

import numpy as np
from gymnasium import spaces

from rl_lightning.envs.batch import Ending
from rl_lightning.envs.layout import Layout
from rl_lightning.experience.collector import Step
from rl_lightning.experience.replay import ReplayBuffer

LAYOUT = Layout(spaces.Box(0, 255, (84, 84), np.uint8), frames=4)
N_ENVS, GAME_STEPS, BATCH = 100, 1000, 32


def filled(capacity: int) -> ReplayBuffer:
    replay, stacks = ReplayBuffer(capacity, LAYOUT, alpha=0.6), LAYOUT.blank_inputs(N_ENVS)
    everyone, zeros = list(range(N_ENVS)), np.zeros(N_ENVS, np.int64)
    for step in range(1, capacity // N_ENVS + 1):
        endings = {} if step % GAME_STEPS else dict.fromkeys(everyone, Ending(True, {}))
        replay.add([Step(stacks, zeros, zeros, stacks, endings, everyone, ())])
    return replay


def microseconds(replay: ReplayBuffer, n_steps: int) -> float:
    source, room, times = np.random.default_rng(0), replay.room(BATCH), []
    for _ in range(3000):
        errors, began = source.random(BATCH), time.perf_counter()
        rows = replay.choose(BATCH, source)
        replay.read(rows, 0.99, n_steps, room)
        if replay.priorities is not None:
            replay.priorities.weights(rows, 0.4)
            replay.priorities.update(rows, errors)
        times.append(time.perf_counter() - began)
    return 1e6 * statistics.median(times)


def main() -> None:
    print("| Transitions | Bytes each | Uniform | Prioritised, three steps |\n|---|---|---|---|")
    for capacity in (100_000, 1_000_000):
        replay = filled(capacity)
        size = sum(array.nbytes for array in replay.filled()) / capacity
        prioritized = microseconds(replay, 3)
        replay.priorities = None
        uniform = microseconds(replay, 1)
        print(f"| {capacity:,} | {size:,.0f} | {uniform:.0f} µs | {prioritized:.0f} µs |")


if __name__ == "__main__":
    main()
