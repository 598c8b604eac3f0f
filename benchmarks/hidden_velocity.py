"""CartPole that shows only where the cart and the pole are, so that a policy needs memory."""

import gymnasium
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation


def make() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    positions = Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return TransformObservation(env, lambda observation: observation[::2], positions)
