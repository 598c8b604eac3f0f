"""Environments with connections, shared worlds and lasting state. Workers import no torch here."""

import collections
import threading
from pathlib import Path

import gymnasium
import numpy as np
from toy_envs import Counter, Lamp, Salaried


class Closable(Salaried):
    closed = False

    def step(self, action):
        assert not self.closed
        return super().step(action)

    def close(self):
        self.closed = True


class Client(Lamp):
    """Of a simulator that takes one at a time."""

    def __init__(self, wage=1.0):
        Path("connected").touch(exist_ok=False)
        self.wage, self.connection = wage, threading.Lock()

    def step(self, action):
        assert self.connection
        return super().step(action)

    def close(self):
        if self.connection:
            self.connection = None
            Path("connected").unlink()


WORLD = {}


class SharedWorld(Lamp):
    lit = property(lambda _: WORLD["lit"], lambda _, lit: WORLD.update(lit=lit))


class Windy(gymnasium.Wrapper):
    """Its changes show in the middle of episodes."""

    def __init__(self, env):
        super().__init__(env)
        self.wind = 0.0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation + np.float32(self.wind), reward + self.wind, *rest

    def blow(self, more):
        self.wind += more


class Seniority(Lamp):
    """Its wage rises with each episode."""

    def reset(self, **arguments):
        self.wage += 1
        return super().reset(**arguments)


class KeptSeniority(Seniority):
    def state_dict(self):
        return {"wage": np.float64(self.wage)}

    def load_state_dict(self, state):
        self.wage = state["wage"]


class Bonus(gymnasium.RewardWrapper):
    """Counts in the middle of episodes, and hands out its own memory."""

    def __init__(self, env):
        super().__init__(env)
        self.visits = collections.Counter()

    def reward(self, reward):
        self.visits[self.unwrapped.lit] += 1
        return reward + 10 / self.visits[self.unwrapped.lit]

    def state_dict(self):
        return {"visits": self.visits}

    def load_state_dict(self, state):
        self.visits = state["visits"]


class Metered(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        reading = [-4, -1, -7][self.count - 1]
        info = dict.fromkeys(["last", "sum", "mean", "max"], reading)
        return *result, info | ({"rare": 6} if self.count == 2 else {})
