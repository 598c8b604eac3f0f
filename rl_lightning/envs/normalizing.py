"""Gymnasium's normalising wrappers, taken out so that the policy can do their work itself.

Each has statistics of its own, which no checkpoint holds, and it hides the true returns.
"""

import copy
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import (
    AsyncVectorEnv,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorRewardWrapper,
)
from gymnasium.wrappers import vector as vector_wrappers

from rl_lightning.envs.layers import layers_of
from rl_lightning.errors import EnvError


class _Kind(NamedTuple):
    option: str
    """Ours, which does the same work."""
    normalizers: tuple[type, type]
    transformers: tuple[type, type]
    method: str
    statistics: str


_KINDS = (
    _Kind(
        "normalize_observations",
        (wrappers.NormalizeObservation, vector_wrappers.NormalizeObservation),
        (gymnasium.ObservationWrapper, VectorObservationWrapper),
        "observation",
        "obs_rms",
    ),
    _Kind(
        "normalize_rewards",
        (wrappers.NormalizeReward, vector_wrappers.NormalizeReward),
        (gymnasium.RewardWrapper, VectorRewardWrapper),
        "reward",
        "return_rms",
    ),
)
_LARGE = 1e4
_SHARING: list[Any] = []
"""Before Gymnasium 1.2, dropping either of two such chains would close what they share."""


def without_normalizers(env: Any) -> tuple[Any, set[str]]:
    """The chain without them, and the options that stand in. No layer of `env` is changed."""
    *outer, chain = layers_of(env)
    chain, options = _members_without_normalizers(chain)
    for layer in reversed(outer):
        if kind := next((kind for kind in _KINDS if isinstance(layer, kind.normalizers)), None):
            options.add(kind.option)
        elif not any(kind.option in options and _only_clips(layer, kind) for kind in _KINDS):
            if layer.env is not chain:
                layer = copy.copy(layer)
                layer.env = chain
            chain = layer
    if options and isinstance(env, VectorEnv) and hasattr(VectorEnv, "__del__"):
        _SHARING.append((env, chain))
    return chain, options


def _members_without_normalizers(env: Any) -> tuple[Any, set[str]]:
    for kind in _KINDS if isinstance(env, AsyncVectorEnv) else ():
        if any(env.call("has_wrapper_attr", kind.statistics)):
            raise EnvError(
                f"{kind.normalizers[0].__name__} keeps statistics inside an AsyncVectorEnv, where "
                f"no checkpoint can reach them. Use {kind.option} in its place, or give env the "
                "function that builds one environment, with n_envs and n_workers."
            )
    if not isinstance(env, SyncVectorEnv):
        return env, set()
    members, found = zip(*map(without_normalizers, env.envs), strict=True)
    if options := set[str]().union(*found):
        env = copy.copy(env)
        env.envs = list(members)
    return env, options


def _only_clips(layer: Any, kind: _Kind) -> bool:
    """A wrapper outside a normaliser was written for values near 1, and now gets raw ones.

    One that rearranges them can stay. A clip must go, as our own normalisers have one.
    """
    is_single, is_vector = (isinstance(layer, each) for each in kind.transformers)
    if not (is_single or is_vector):
        return False
    transform = getattr(layer, kind.method + "s" * is_vector)
    if kind.method == "observation":
        shape = layer.env.observation_space.shape
    else:
        shape = (layer.num_envs,) if is_vector else ()
    if shape is None:  # An inner wrapper has nested the values, and was checked itself.
        return False
    sizes = np.random.default_rng(0).uniform(0.1, 0.9, shape)
    small = np.array([sizes, -sizes], np.float32)
    with np.errstate(all="ignore"):
        near, far = (
            np.hstack([_flat(transform(scale * each)) for each in small]) for scale in (1, _LARGE)
        )
    follows = np.isclose(far, _LARGE * near, rtol=0.01)
    if follows.any() and (follows | (far == near)).all():
        return False
    if near.size == small.size and np.allclose(near, small.ravel(), rtol=0.01):
        return True
    raise EnvError(
        f"{type(layer).__name__} transforms what {kind.normalizers[0].__name__} gives, whose "
        f"statistics no checkpoint holds. Move it inside, or use {kind.option} in place of both."
    )


def _flat(value: Any) -> np.ndarray:
    if isinstance(value, dict | tuple):
        return np.hstack(list(map(_flat, value.values() if isinstance(value, dict) else value)))
    return np.ravel(value).astype(float)
