"""What a few steps show about an environment that we do not know.

An exception here proves nothing by itself. Training meets it again, and reports it with its step.
"""

import contextlib
import copy
import inspect
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv

from rl_lightning.envs.actions import random_action
from rl_lightning.envs.batch import EnvBatch, LocalEnvs
from rl_lightning.envs.layers import Lasting, layers_of
from rl_lightning.envs.layout import Arrays, Layout

ONE_WORLD = "its instances share one world"

_STEPS = 12
_FEWEST_STEPS = 3
_PATIENCE = 0.5  # Seconds for one play, after which a slow simulator is spared the other steps.
_CONFIRMATIONS = 8  # An unseeded environment can pass for any other, once.
_GENERATORS = (Space, np.random.Generator, np.random.RandomState, random.Random)

_FAR = 2**14
"""This many times its spread from 0, a 32-bit float has 10 bits left for the detail."""


class Habits(NamedTuple):
    alone: str = ""
    """Why there can be only one instance, if so."""
    one_per_process: bool = False
    carries_on: bool = False
    """An episode depends on those before it, alike in every instance, as with a cursor."""
    ignores_seed: bool = False
    """It depends on nothing else, so that instances would all play the same ones."""
    rewinds: bool = False
    """A seed takes it back to the start of a series. Only a reset without one goes on."""


class SeededOnce(gymnasium.Wrapper[Any, Any, Any, Any]):
    """For an environment that a seed rewinds. Later seeds go straight to its generator."""

    __slots__ = ("_state_when_built",)

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._state_when_built: str | None = self._state()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        is_fresh = self._state_when_built is not None and self._state_when_built == self._state()
        self._state_when_built = None
        if not is_fresh and seed is not None:
            self.unwrapped.np_random = np.random.default_rng(seed)
        return self.env.reset(seed=seed if is_fresh else None)

    def _state(self) -> str:
        return repr(Lasting(list(layers_of(self.env))).state())


class OwnGenerators(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives an instance random generators of its own, since sharing those is harmless."""

    __slots__ = ("_states",)  # Out of sight of what looks for attributes that change.
    _states: list[Any]

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        for layer in layers_of(env):
            for name, value in inspect.getmembers_static(layer):
                if isinstance(value, _GENERATORS):
                    setattr(layer, name, copy.deepcopy(value))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        for generator in _global_generators():
            generator.seed(seed or 0)
        return self._keeping(self.env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        for generator, state in zip(_global_generators(), self._states, strict=False):
            generator.set(state)
        return self._keeping(self.env.step(action))

    def _keeping(self, result: Any) -> Any:
        self._states = [generator.get() for generator in _global_generators()]
        return result


class _GlobalGenerator(NamedTuple):
    seed: Callable[[Any], Any]
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _global_generators() -> Iterator[_GlobalGenerator]:
    yield _GlobalGenerator(random.seed, random.getstate, random.setstate)
    yield _GlobalGenerator(np.random.seed, np.random.get_state, np.random.set_state)
    if torch := sys.modules.get("torch"):  # A worker has it only if the environment uses it.
        own = torch.default_generator
        yield _GlobalGenerator(own.manual_seed, own.get_state, own.set_state)


def examine(pair: EnvBatch, layout: Layout, action_space: Space[Any]) -> Habits:
    """Plays one instance with and without the other beside it. Both have just been reset."""
    steps = _STEPS

    def play(index: int, seed: int = 1, disturb: bool = False) -> list[Any]:
        seen, began = [], time.monotonic()
        plays = _play(pair, index, layout, action_space, seed, steps)
        with contextlib.suppress(Exception):
            for count, (raw, *rest) in enumerate(plays):
                seen.append(([rows.tobytes() for rows in raw.values()], *rest))
                if is_first and count >= _FEWEST_STEPS and time.monotonic() - began > _PATIENCE:
                    break
                if disturb:
                    pair.reset([1], [seed + 100 + count])
        return seen

    is_first = True
    first = play(0)
    is_first, steps = False, len(first) - 1
    if steps < 1:
        return Habits()
    attributes = _attributes(pair)
    is_alike, again = play(1) == first, play(0)
    if again != first:
        if not (is_alike and play(1) == again and play(0) == play(1)):
            return Habits()
        return Habits(carries_on=True, ignores_seed=play(0) == play(1, seed=2))

    has_moved = is_alike and _attributes(pair) != attributes
    if _rewinds(pair):
        return Habits(rewinds=True)

    # A cursor need not show in a few steps, but then the seed should.
    carries_on = has_moved and play(1, seed=2) == first
    for _ in range(_CONFIRMATIONS):
        if play(0, disturb=True) == first or play(0) != first:
            return Habits(carries_on=carries_on)
    return Habits(alone=ONE_WORLD)


def is_same_play(
    plays: Callable[[bool], EnvBatch], layout: Layout, action_space: Space[Any]
) -> bool:
    """Whether an instance that `plays(True)` has disturbed plays as those of `plays(False)` do."""

    def play(disturbed: bool) -> list[Any]:
        with contextlib.closing(plays(disturbed)) as envs:
            steps = _play(envs, 0, layout, action_space, 1, _FEWEST_STEPS)
            return [([rows.tobytes() for rows in raw.values()], *rest) for raw, *rest in steps]

    with contextlib.suppress(Exception):
        first = play(False)
        return any(play(True) == first or play(False) != first for _ in range(_CONFIRMATIONS))
    return True


def find_origins(env: Any, observation: Any, layout: Layout) -> Arrays:
    """For `Layout.origins`. `observation` shows what the types really are."""
    exact, seen = copy.copy(layout), list[Arrays]()
    with contextlib.suppress(Exception):
        exact.leaves = [
            leaf._replace(dtype=_full_type(leaf, observation)) for leaf in layout.leaves
        ]
        wide = [leaf.name for leaf in exact.leaves if leaf not in layout.leaves]
        for seed in range(4) if wide else ():
            if isinstance(env, VectorEnv):
                seen.append(exact.read_rows(env.reset(seed=1000 * seed)[0], env.num_envs, None))
            else:
                plays = _play(LocalEnvs([env], exact, {}), 0, exact, env.action_space, seed, 5)
                seen += (raw for raw, *_ in plays)
    names = wide if seen else []
    origins = {name: _origin(np.concatenate([raw[name] for raw in seen])) for name in names}
    return {name: origin for name, origin in origins.items() if origin.any()}


def _play(
    envs: EnvBatch, index: int, layout: Layout, action_space: Space[Any], seed: int, steps: int
) -> Iterator[tuple[Arrays, float, bool]]:
    """One environment's first observation; then what follows each of `steps` random actions."""
    source = np.random.default_rng(0)
    raw = envs.reset([index], [1000 * seed])
    yield raw, 0.0, False
    for step in range(1, steps + 1):
        mask = layout.mask(raw)
        action = random_action(action_space, mask if mask is None else mask[0], source)
        outcome = envs.step(np.array([action] * envs.size), [index])
        raw = {name: rows[[index]] for name, rows in outcome.observations.items()}
        if outcome.endings:
            raw = envs.reset([index], [1000 * seed + step])
        yield raw, outcome.rewards[index], bool(outcome.endings)


def _rewinds(pair: EnvBatch) -> bool:
    """Whether something is the same after any seed, and then alike but different without one."""

    def after_reset(index: int, seed: int | None) -> dict[str, Any]:
        raw, snapshot = pair.reset([index], [seed]), pair.snapshots()[index]
        seen = {name: rows.tobytes() for name, rows in raw.items()}
        return {**seen, **snapshot["attributes"], "state": repr(snapshot["now"])}

    with contextlib.suppress(Exception):
        start = after_reset(0, 1)
        names = set(start)
        for seed in range(2, 2 + 4 * _CONFIRMATIONS, 2):
            seeded = after_reset(0, seed), after_reset(1, seed + 1)
            names = {name for name in names if all(each[name] == start[name] for each in seeded)}
            one, other = after_reset(0, None), after_reset(1, None)
            if not (names := {name for name in names if one[name] == other[name] != start[name]}):
                return False
        return True
    return False


def _attributes(pair: EnvBatch) -> Any:
    """Of the first instance, `state_dict` included."""
    with contextlib.suppress(Exception):
        snapshot = pair.snapshots()[0]
        return snapshot["attributes"], repr(snapshot["now"])


def _full_type(leaf: Any, observation: Any) -> Any:
    """Many a `Box` declares 32-bit floats only because that is the default."""
    dtype = np.asarray(leaf.pick(observation)).dtype
    is_wide = dtype.itemsize >= (8 if dtype.kind == "f" else 4)
    if not (is_wide and isinstance(leaf.space, spaces.Box) and leaf.dtype is np.float32):
        return leaf.dtype
    return np.float64 if "f" in (dtype.kind, leaf.space.dtype.kind) else np.int64


def _origin(samples: np.ndarray) -> np.ndarray:
    """The median of each number that lies far from 0, and 0 for the others."""
    median = np.sort(samples, 0)[len(samples) // 2]
    size, distances = np.abs(median.astype(float)), np.abs((samples - median).astype(float))
    rounding = 1e-14 * size if samples.dtype.kind == "f" else 0
    varies = (distances > rounding).any(0)
    spread = np.nanmedian(np.where(distances > rounding, distances, np.where(varies, np.nan, 1)), 0)
    return np.where(size > _FAR * spread, median, 0)
