"""Rows a second of `act_batch`, beside those of `act`."""

import timeit

import numpy as np

from rl_lightning import PPOModule

CALLS = 2000

if __name__ == "__main__":
    policy = PPOModule("CartPole-v1").policy
    observation = np.zeros(4, np.float32)
    single = CALLS / timeit.timeit(lambda: policy.act(observation), number=CALLS)
    print(f"act: {single:,.0f} rows a second")
    for rows in (64, 1024):
        batch = np.tile(observation, (rows, 1))
        rate = rows * CALLS / timeit.timeit(lambda b=batch: policy.act_batch(b), number=CALLS)
        print(f"act_batch of {rows:,}: {rate:,.0f} rows a second ({rate / single:.0f}x)")
