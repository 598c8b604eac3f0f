"""Gymnasium's normalising wrappers, taken out so that the policy can do their work itself.

Each has statistics of its own, which no checkpoint holds, and it hides the true returns.
"""

import copy
import functools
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

from rl_lightning.contents import reachable
from rl_lightning.envs.layers import is_stock, layers_of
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
    is_vector, does_more = isinstance(layer, VectorEnv), not isinstance(layer, kind.transformers)
    if does_more and is_stock(layer):
        return False
    if does_more:
        transform = functools.partial(_through_step, layer, kind)
    else:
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
    follows = np.isclose(far, _LARGE * near, rtol=1e-5)
    if follows.any() and (follows | (far == near)).all():
        return False
    if not does_more and near.size == small.size and np.allclose(near, small.ravel(), rtol=0.01):
        return True
    raise EnvError(
        f"{type(layer).__name__} transforms what {kind.normalizers[0].__name__} gives, whose "
        f"statistics no checkpoint holds. Move it inside, or use {kind.option} in place of both."
    )


def rescales_rewards(layer: Any) -> bool:
    """Whether a wrapper does more than add to them. A normaliser is taken out, so it does not."""
    kind = _KINDS[1]
    if isinstance(layer, kind.normalizers) or (
        is_stock(layer) and not isinstance(layer, kind.transformers)
    ):
        return False
    low, high = (_through_step(layer, kind, np.array(each)) for each in (-_LARGE, _LARGE))
    return not np.isclose(high - low, 2 * _LARGE, 0.01)


def _through_step(layer: Any, kind: _Kind, value: np.ndarray) -> Any:
    """What a copy of any wrapper makes of a value, with no step of the environment inside."""
    inner, is_vector = copy.copy(layer.env), isinstance(layer, VectorEnv)
    nothing = np.zeros(layer.num_envs if is_vector else ())[()]
    is_reward = kind.method == "reward"
    try:
        seen = copy.deepcopy(inner.observation_space).sample() if is_reward else value
        inner.reset = lambda **_: (seen, {})
        inner.step = lambda _: (
            seen,
            value[()] if is_reward else nothing,
            nothing > 0,
            nothing > 0,
            {},
        )
        inner.close = lambda **_: None
        twin = copy.deepcopy(layer, {id(layer.env): inner})
        twin.reset(seed=0)
        return twin.step(twin.action_space.sample())[is_reward]
    except Exception:  # It needs the real thing, so its business is with something else.
        return value


def refuse_inner_normalizers(env: Any) -> None:
    """An environment that holds another hides that one's chain from us."""
    chain = list(layers_of(env))
    for item in reachable(chain[-1]) if not is_stock(chain[-1]) else ():
        for kind in _KINDS:
            is_moving = isinstance(item, kind.normalizers) and item.update_running_mean  # type: ignore[attr-defined]
            if is_moving and item.unwrapped is not env.unwrapped:
                raise EnvError(
                    f"{type(chain[-1]).__name__} holds a {type(item).__name__}, whose statistics "
                    f"no checkpoint can reach. Use {kind.option} in its place."
                )


def _flat(value: Any) -> np.ndarray:
    if isinstance(value, dict | tuple):
        return np.hstack(list(map(_flat, value.values() if isinstance(value, dict) else value)))
    return np.ravel(value).astype(float)
