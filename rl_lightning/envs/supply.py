"""Where instances of an environment come from: a function, copies of one, or that one itself."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gymnasium.vector import SyncVectorEnv, VectorEnv

from rl_lightning import user_code
from rl_lightning.contents import reachable
from rl_lightning.envs import factory
from rl_lightning.envs.batch import EnvBatch, LocalEnvs, Turns, close_all
from rl_lightning.envs.contract import check_class
from rl_lightning.envs.copying import Uncopyable, deep_copy, faithful_copy, shared_arrays
from rl_lightning.envs.habits import OwnGenerators, SeededOnce
from rl_lightning.envs.info import InfoKeys
from rl_lightning.envs.layout import Layout
from rl_lightning.envs.vector import VectorEnvs
from rl_lightning.errors import EnvError, OptionError

_SAME_INSTANCE = "the function returns the same environment each time"


class NoFurtherInstance(EnvError):
    def __str__(self) -> str:
        return (
            f"There can be no further environment, because {self.args[0]}. Lower n_envs or "
            "n_eval_envs. If there can only ever be one, give env that instance itself."
        )


class Supply:
    """All that it hands out may be closed. An instance that is the user's own stays open."""

    def __init__(
        self, env: Any, kwargs: Mapping[str, Any], wrappers: Sequence[user_code.Part], what: str
    ) -> None:
        self._create: Any = factory.env_creator(env, kwargs, what)
        self._wrappers = factory.resolve_wrappers(wrappers)
        self.original: Any = env if factory.is_built(env) else None
        """The user's own instance."""
        self.only = ""
        """Why that is the only one, if it is."""
        if self.original is not None:
            check_class(type(env), type(env).__name__)
            try:
                faithful_copy(env)
            except Uncopyable as reason:
                self.only = str(reason)

    @property
    def copies(self) -> bool:
        return self.original is not None and not self.only

    def sample(self) -> tuple[Any, set[str]]:
        """An instance to look at, and the options that stand in for its normalisers."""
        env = deep_copy(self.original) if self.copies else self._create()
        if self.original is None and self._comes_again(env):
            self.original, self.only = env, _SAME_INSTANCE
            env = factory.kept_open(env)
        return factory.wrapped(env, self._wrappers, close_on_failure=not self.copies)

    def seed_only_once(self) -> None:
        self._wrappers = [*self._wrappers, SeededOnce]

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Meanwhile, all copies are of the user's instance as it is now."""
        original = self.original
        if self.copies:
            self.original = deep_copy(original)
        try:
            yield
        finally:
            self.original = original

    def batch(
        self, layout: Layout, info_keys: InfoKeys, turns: Turns | None, indices: range
    ) -> EnvBatch:
        envs = self._instances(indices)
        if isinstance(envs[0], VectorEnv):
            return VectorEnvs(envs[0], layout, info_keys)
        own_turns = turns and turns._replace(place=turns.place + indices.start)
        return LocalEnvs(envs, layout, info_keys, own_turns)

    def pair(self, layout: Layout, indices: range) -> EnvBatch:
        """For `examine`. Of a vector environment, it only shows that there can be two."""
        envs = self._instances(indices, whole=2)
        if not isinstance(envs[0], VectorEnv):
            return LocalEnvs([OwnGenerators(env) for env in envs], layout, {})
        close_all(envs[1:])
        return VectorEnvs(envs[0], layout, {})

    def __getstate__(self) -> dict[str, Any]:
        is_aliased = self.copies and shared_arrays(self.original)
        if reason := self.only or (is_aliased and "its arrays would no longer share their memory"):
            raise OptionError(
                f"The environment cannot go to another process, because {reason}. Give env a "
                "function that builds it."
            )
        return {**vars(self), "_create": None} if self.copies else vars(self)

    def _comes_again(self, env: Any) -> bool:
        """Only a function that holds on to an instance can return it again."""
        base = getattr(env, "unwrapped", self)
        if any(item is base for item in reachable(self._create, through_functions=True)):
            with contextlib.suppress(Exception):
                if (second := self._create()).unwrapped is base:
                    return True
                second.close()
        return False

    def _instances(self, indices: range, whole: int = 1) -> list[Any]:
        """Of vector environments, `whole` are enough."""
        envs: dict[int, Any] = {}
        for index in indices:
            try:
                env, _ = factory.wrapped(self._instance(index), self._wrappers)
            except Exception as error:
                close_all(list(envs.values()))
                reason = f"building it fails ({type(error).__name__}: {error})"
                raise NoFurtherInstance(reason) from error
            if id(env.unwrapped) in envs:
                raise NoFurtherInstance(_SAME_INSTANCE)
            envs[id(env.unwrapped)] = env
            if isinstance(env, VectorEnv) and len(envs) == whole:
                break
        return list(envs.values())

    def _instance(self, index: int) -> Any:
        if self.only:
            return factory.kept_open(self.original)
        if type(self.original) is SyncVectorEnv:  # Single members can pause, and take seeds.
            return deep_copy(self.original.envs[index % self.original.num_envs])
        return deep_copy(self.original) if self.copies else self._create()
