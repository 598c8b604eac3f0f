"""One task: what its environments look like, and as many of them as a run asks for."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium.vector import AsyncVectorEnv, VectorEnv

from rl_lightning import user_code
from rl_lightning.envs import atari
from rl_lightning.envs.batch import EnvBatch, LocalEnvs, read_mask, reset_env
from rl_lightning.envs.factory import env_factory, native_vector_factory
from rl_lightning.envs.layout import Layout
from rl_lightning.envs.spaces import check_action_space, choice_counts
from rl_lightning.envs.vector import AnyVectorEnv, VectorEnvs, check_last_observations, read_masks
from rl_lightning.envs.workers import WorkerEnvs
from rl_lightning.errors import EnvError, OptionError

_NATIVE_FROM = 16  # Environments. Fewer step quicker one by one.


class EnvSource:
    """Looks at one environment at once, so that a bad one fails before a run begins."""

    def __init__(
        self,
        env: Any,
        kwargs: Mapping[str, Any],
        wrappers: Sequence[user_code.Part],
        info_keys: Sequence[str] = (),
    ) -> None:
        self._info_keys = info_keys
        self._ready: AnyVectorEnv | None = None
        spec = atari.find_spec(env)
        self._steps_per_seed = 0 if spec is None else atari.STEPS_PER_SEED
        self._atari = None if spec is None or wrappers else atari.game_settings(spec, kwargs)
        self._make_native = None if wrappers else native_vector_factory(env, kwargs)
        if isinstance(env, VectorEnv):
            if kwargs or wrappers:
                raise OptionError("env_kwargs and wrappers cannot apply to a ready vector env.")
            self._ready, self._make = env, _vector_copier(env)
            self._inspect(env)
        else:
            self._make = env_factory(env, kwargs, wrappers)
            with contextlib.closing(self._make()) as sample:
                self._inspect(sample)

    @property
    def has_spares(self) -> bool:
        """Whether there can be environments beside those that train."""
        return self._make is not None

    def open(
        self, size: int, n_workers: int = 0, *, spare: bool = False, whole_episodes: bool = False
    ) -> EnvBatch:
        """`size` environments, unless the user's vector environment has a size of its own.

        With `whole_episodes`, no checkpoint finds one in progress, so they need no seeds of their
        own, and Gymnasium's vectorised version of the task can serve.
        """
        if self._make_native and whole_episodes and size >= _NATIVE_FROM:
            return VectorEnvs(self._make_native(size), self.layout, (), owned=True)
        envs = self._open(size, n_workers, spare)
        envs.steps_per_seed = self._steps_per_seed
        return envs

    def _open(self, size: int, n_workers: int, spare: bool) -> EnvBatch:
        if n_workers and self.vector_size:
            raise OptionError("n_workers cannot apply to a vector environment. Use AsyncVectorEnv.")
        if self._ready is not None and not spare:
            return VectorEnvs(self._ready, self.layout, self._info_keys, owned=False)
        if self._atari is not None and not n_workers:
            return atari.AtariEnvs(self._atari, self._info_keys, size)
        assert self._make is not None
        build = functools.partial(_build_batch, self._make, self.layout, self._info_keys)
        if n_workers:
            return WorkerEnvs(build, size, n_workers)
        return build(size, self._seen if spare else ())

    def require_like(self, other: "EnvSource", name: str) -> None:
        """One policy must be able to act in both."""
        if self._interface() != other._interface():
            raise OptionError(f"{name} must have the observations, actions and masks of env.")

    def _interface(self) -> tuple[Any, ...]:
        return self.layout.shapes, self.layout.mask_groups, self.action_space

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_seen": []}

    def _inspect(self, env: Any) -> None:
        self._seen = [each.unwrapped for each in (env, *getattr(env.unwrapped, "envs", ()))]
        self.vector_size: int | None = env.num_envs if isinstance(env, VectorEnv) else None
        prefix = "single_" if self.vector_size else ""
        for name in (f"{prefix}observation_space", f"{prefix}action_space"):
            if not hasattr(env, name):
                raise EnvError(f"The environment has no {name}. Set it in __init__.")
        self.observation_space = getattr(env, f"{prefix}observation_space")
        self.action_space = getattr(env, f"{prefix}action_space")
        check_action_space(self.action_space)
        self.time_limit: int | None = getattr(env.spec, "max_episode_steps", None)

        if self.vector_size:
            check_last_observations(env)
            mask = read_masks(env, env.reset(seed=0)[1])[0]
        else:
            mask = read_mask(env, reset_env(env, seed=0)[1])
        mask_groups = [] if mask is None else choice_counts(self.action_space)
        self.layout = Layout(self.observation_space, mask_groups)


def _build_batch(
    make: Callable[[], Any],
    layout: Layout,
    info_keys: Sequence[str],
    size: int,
    taken: Sequence[Any] = (),
) -> EnvBatch:
    envs = [make()]
    if not isinstance(envs[0], VectorEnv):
        envs += [make() for _ in range(size - 1)]
    if len({id(env.unwrapped) for env in envs} - set(map(id, taken))) < len(envs):
        raise EnvError(
            "The function returns the same environment each time, but parallel environments and "
            "evaluation each need their own. Build it inside the function, or pass the environment "
            "itself, which is then copied."
        )
    if isinstance(envs[0], VectorEnv):
        return VectorEnvs(envs[0], layout, info_keys, owned=True)
    return LocalEnvs(envs, layout, info_keys)


def _vector_copier(env: AnyVectorEnv) -> Callable[[], Any] | None:
    """A way to get environments like those of `env` without touching it, if there is one."""
    if env is env.unwrapped and hasattr(env, "env_fns"):
        return env.env_fns[0]
    if isinstance(env.unwrapped, AsyncVectorEnv):
        return None  # A copy would share the pipes to its processes.
    try:
        return functools.partial(copy.deepcopy, copy.deepcopy(env))
    except TypeError:
        return None
