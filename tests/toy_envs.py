"""Tiny environments whose right answers are known."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv


class Counter(gymnasium.Env):
    """Counts from 0 to `length`, paying 1 a step."""

    observation_space = spaces.Box(0, 1e6, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, ending="terminated", reuse_array=False):
        self.length, self.ending, self.reuse_array = length, ending, reuse_array
        self.array = np.zeros(1, np.float32)
        self.seeds = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        over = self.count == self.length
        terminated = over and self.ending in ("terminated", "both")
        truncated = over and self.ending in ("truncated", "both")
        return self.observe(), 1.0, terminated, truncated, {"success": over}

    def observe(self):
        self.array[0] = self.count
        return self.array if self.reuse_array else self.array.copy()


class OneStep(gymnasium.Env):
    """Shows one of two observations, and pays 1 for the action that goes with it."""

    def __init__(self, observation_space, action_space, observations, answers):
        self.observation_space, self.action_space = observation_space, action_space
        self.observations, self.answers = observations, answers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.case = self.np_random.integers(2)
        return self.observations[self.case], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        answer = np.asarray(self.answers[self.case])
        if isinstance(self.action_space, spaces.Box):
            width = np.minimum(self.action_space.high - self.action_space.low, 4)
            reward = 1 - np.abs((action - answer) / width).mean()
        else:
            reward = np.mean(action == answer)
        return self.observations[self.case], float(reward), True, False, {}


class Masked(gymnasium.Env):
    """Action `a` pays `a`, but a random two of the four are forbidden. Five steps."""

    observation_space = spaces.Box(0, 5, (1,))
    action_space = spaces.Discrete(4, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe()

    def step(self, action):
        assert self.mask[action - 1], f"{action} is forbidden"
        self.count += 1
        best = np.flatnonzero(self.mask)[-1] + 1
        observation, info = self.observe()
        return observation, float(action == best), self.count == 5, False, info

    def observe(self):
        self.mask = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8)
        if self.count == 5:
            self.mask[:] = 0  # Nothing is left to choose.
        return np.array([self.count], np.float32), self.info()

    def info(self):
        return {"action_mask": self.mask}


class MaskedByMethod(Masked):
    def info(self):
        return {}

    def action_masks(self):
        return [bool(allowed) for allowed in self.mask]


class Recall(gymnasium.Env):
    """Shows a cue once, and three steps later pays for repeating it. Action 2 is masked."""

    observation_space = spaces.Dict(cue=spaces.Discrete(3), clock=spaces.Box(0, 4, (1,)))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.count = int(self.np_random.integers(2)), 0
        return self.observe(self.cue), {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        assert action != 2
        self.count += 1
        over = self.count == 4
        info = {"action_mask": np.array([1, 1, 0], np.int8)}
        return self.observe(2), float(over and action == self.cue), over, False, info

    def observe(self, cue):
        return {"cue": cue, "clock": np.array([self.count], np.float32)}


class Faulty(CartPoleEnv):
    """CartPole, until its step `at`."""

    def __init__(self, fault, at=7):
        super().__init__()
        self.fault, self.at, self.steps = fault, at, 0

    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        return observation, {"action_mask": np.ones(2)} if "mask" in self.fault else info

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.steps += 1
        if self.steps >= self.at:
            match self.fault:
                case "shape":
                    observation = observation[:1]
                case "nan observation":
                    observation[2] = np.nan
                case "inf reward":
                    reward = np.inf
                case "huge reward":
                    reward = 1e30
                case "two rewards":
                    reward = np.ones(2)
                case "empty mask":
                    info = {"action_mask": np.zeros(2)}
                case "long mask":
                    info = {"action_mask": np.ones(3)}
                case "old step":
                    return observation, reward, terminated, info
                case "raise":
                    raise KeyError("the simulator broke")
                case "exit":
                    os._exit(3)
                case "exit on rank 1" if os.environ.get("LOCAL_RANK") == "1":
                    os._exit(3)
                case "raise on rank 0" if os.environ.get("LOCAL_RANK", "0") == "0":
                    raise KeyError("the simulator broke")
                case "hang":
                    Path("hanging").touch()
                    time.sleep(600)
        return observation, reward, terminated, truncated, info


class Gated(CartPoleEnv):
    """CartPole, which waits at its step 150 for as long as the file `gate` exists."""

    steps = 0

    def step(self, action):
        self.steps += 1
        while self.steps == 150 and Path("gate").exists():
            Path("waiting").touch()
            time.sleep(0.01)
        return super().step(action)


class Lever(gymnasium.ActionWrapper):
    """An amount in place of two choices."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Box(-1, 1, (1,))

    def action(self, action):
        return int(action[0] > 0)


def lean(observation):
    return np.sign(observation[:1])


class OldReset(Counter):
    def reset(self):
        return np.zeros(1, np.float32)


class BareReset(Counter):
    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32)


class Unseedable(Counter):
    def observe(self):
        return np.frombuffer(os.urandom(2), np.uint16).astype(np.float32)


class GlobalNoise(Counter):
    """Draws on NumPy's global generator, as many home-made environments do."""

    def observe(self):
        return np.random.rand(1).astype(np.float32)


class ByRank(Counter):
    """Episodes take 3 steps on rank 0, and 7 on rank 1."""

    def __init__(self):
        super().__init__(7 if os.environ.get("RANK") == "1" else 3)

    def observe(self):
        return self.np_random.random(1, np.float32)


class ThreeLives(Counter):
    """Each life takes two steps, and the second pays 5."""

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"lives": 3}

    def step(self, action):
        observation = super().step(action)[0]
        lives = 3 - self.count // 2
        return observation, 5.0 * (self.count % 2 == 0), lives == 0, False, {"lives": lives}


class Picture(gymnasium.Env):
    """Large observations at little cost."""

    observation_space = spaces.Box(0, 255, (100_000,), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), 0.0, self.count == 50, False, {}

    def observe(self):
        return np.full(100_000, self.np_random.integers(1, 256), np.uint8)


gymnasium.register("Counter-v0", Counter)


class Painted(Counter):
    """Its picture is red on the left, and as bright as the count on the right. Its size is odd."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, length=4, render_mode=None):
        super().__init__(length)
        self.render_mode = render_mode

    def render(self):
        picture = np.full((21, 33, 3), 40 * self.count % 256, np.uint8)
        picture[:, :16] = [255, 0, 0]
        return picture


class Target(gymnasium.Env):
    """Whatever the policy does, it scores best where `knob` is 0.3."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, knob=1.0):
        self.knob = knob

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -abs(self.knob - 0.3), True, False, {}


class Lamp(gymnasium.Env):
    """In each of four steps, it pays `wage` for saying whether the lamp is on."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)
    wage = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.lit = 0, int(self.np_random.integers(2))
        return self.observe(), {}

    def step(self, action):
        reward = self.wage * float(action == self.lit)
        self.count, self.lit = self.count + 1, int(self.np_random.integers(2))
        return self.observe(), reward, self.count == 4, False, {}

    def observe(self):
        return np.float32([self.lit])


class Salaried(Lamp):
    """Its pay does not depend on the action, so a score tells which task was played."""

    def __init__(self, wage=1.0, **others):
        self.wage, self.others = wage, others

    def step(self, action):
        return super().step(self.lit)

    def raise_wage(self, by):
        self.wage += by
        return self.wage


class Console(Lamp):
    """Each part of the action pays up to 1 for following the lamp. Tool 7 is forbidden."""

    action_space = spaces.Dict(
        tool=spaces.Discrete(3, start=5),
        dials=spaces.Tuple([spaces.Box(10, 20, (1,)), spaces.MultiBinary(2)]),
    )

    def step(self, action):
        assert action in self.action_space
        assert action["tool"] != 7
        (amount,), switches = action["dials"]
        reward = float(action["tool"] == 5 + self.lit) + np.mean(switches == self.lit)
        reward += 1 - abs(amount - (10 + 10 * self.lit)) / 10
        observation, _, *rest = super().step(0)
        return observation, reward, *rest

    def action_masks(self):
        return {"tool": [1, 1, 0], "dials": (None, np.ones(4))}
