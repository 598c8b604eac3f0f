"""One task: what its environments look like, and as many of them as it allows a run to have."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from gymnasium.vector import VectorEnv

from rl_lightning import user_code
from rl_lightning.envs import arrays, atari, factory, habits
from rl_lightning.envs.batch import EnvBatch, Turns
from rl_lightning.envs.contract import BadOutput, read_reset
from rl_lightning.envs.conventions import check_last_observations, device_in, read_masks
from rl_lightning.envs.copying import rebuilt_part
from rl_lightning.envs.habits import Habits
from rl_lightning.envs.info import InfoKeys
from rl_lightning.envs.layers import Lasting, is_stock, layers_of
from rl_lightning.envs.layout import Layout
from rl_lightning.envs.masks import MASK, read_mask, refuse_renamed_actions
from rl_lightning.envs.normalizing import refuse_inner_normalizers
from rl_lightning.envs.spaces import check_action_space, choice_counts
from rl_lightning.envs.supply import NoFurtherInstance, Supply
from rl_lightning.envs.vector import VectorEnvs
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
        info_keys: InfoKeys | None = None,
        n_workers: int = 0,
        kwargs_name: str = "env_kwargs",
    ) -> None:
        self._info_keys = info_keys or {}
        self._n_workers = n_workers
        spec = atari.find_spec(env)
        self._steps_per_seed = 0 if spec is None else atari.STEPS_PER_SEED
        self._atari = None if spec is None or wrappers else atari.game_settings(spec, kwargs)
        self._make_native = None if wrappers else factory.native_vector_factory(env, kwargs)
        if isinstance(env, VectorEnv) and (kwargs or wrappers):
            raise OptionError(f"{kwargs_name} and wrappers cannot apply to a ready vector env.")
        if n_workers and (reason := rebuilt_part(kwargs)):
            raise OptionError(f"n_workers would copy {kwargs_name}, and {reason}. Set it to 0.")
        self._ready_vector = env if isinstance(env, VectorEnv) else None
        self._has_lent = False
        self.disturbs_training = False
        """Its instances must not be open while another source's train."""
        self._supply = Supply(env, kwargs, wrappers, kwargs_name)
        self._is_stock = isinstance(env, str) and not wrappers
        if not (self._supply.copies and self._inspect_copy()):
            sample, self.normalizations = self._supply.sample()
            with contextlib.closing(sample):
                self._inspect(sample)
        if n_workers and self._supply.only:
            raise OptionError(f"n_workers must be 0, because {self._supply.only}.")

    @functools.cached_property
    def habits(self) -> Habits:
        """Found by trying two instances, so not to be asked for first while others are open."""
        if self._supply.only or self._is_stock:
            return Habits(alone=self._supply.only)
        found = self._try_pair(min(self._n_workers, 1))
        if found.rewinds:
            self._supply.seed_only_once()
            found = self._try_pair(min(self._n_workers, 1))
        if found.alone and self._n_workers > 1 and not (apart := self._try_pair(2)).alone:
            return apart._replace(one_per_process=True)
        if found.alone == habits.ONE_WORLD and (self.vector_size or 0) > 1:
            raise EnvError(
                f"The vector environment cannot work, because {found.alone}. Give env the function "
                "that builds one, with n_envs and as many n_workers."
            )
        if found.alone and self._supply.copies:
            self._supply.only = found.alone
        return found

    def is_changed_by(self, other: "EnvSource") -> bool:
        """Whether building the other's instances changes ours, as by loading data into a global."""
        if self._is_stock or self._n_workers or self._supply.original or self.vector_size:
            return False
        with contextlib.ExitStack() as closing:

            def opened(disturbed: bool) -> EnvBatch:
                closing.close()
                envs = self._supply.pair(self.layout, range(1))
                if disturbed:
                    closing.callback(other._supply.pair(self.layout, range(1)).close)
                return envs

            return not habits.is_same_play(opened, self.layout, self.action_space)

    def most_instances(self, wanted: int) -> int:
        """How many of them can train side by side."""
        found = self.habits if wanted > 1 and not self.vector_size else Habits()
        return min(
            wanted, 1 if found.alone else self._n_workers if found.one_per_process else wanted
        )

    def require_instances(self, wanted: int) -> None:
        if (most := self.most_instances(wanted)) < wanted:
            reason = self.habits.alone or "each instance needs a process of its own"
            raise EnvError(
                f"n_envs cannot be {wanted}, because {reason}. Set it to {most}. For more, give "
                "env an id or a function that builds a new instance each time, and if each needs "
                "its own process, set n_workers to n_envs."
            )

    @property
    def is_users_instance(self) -> bool:
        """Training steps the very instance that was handed over."""
        return self._ready_vector is not None or bool(self._supply.only)

    def pinned(self) -> contextlib.AbstractContextManager[None]:
        return self._supply.pinned()

    def open_for_training(
        self, layout: Layout, size: int, turns: Turns, *, whole_episodes: bool = False
    ) -> EnvBatch:
        """`size` environments, unless a vector environment has a size of its own."""
        if self._ready_vector is not None:
            envs = self._lend_vector(layout)
        else:
            takes_turns = turns.players > 1 and self.habits.ignores_seed
            envs = self._open(layout, size, whole_episodes, turns if takes_turns else None)
        return self._noting_use(envs) if self.is_users_instance else envs

    def open_for_evaluation(self, layout: Layout, size: int) -> EnvBatch:
        """At most `size`: fewer if more would not be independent, or would repeat each other."""
        found = self.habits if size > 1 else Habits(alone=self._supply.only)
        if found.alone and self._ready_vector is not None:
            envs = self._lend_vector(layout)
        elif found.alone or found.carries_on:
            envs = self._open(layout, 1)
        else:
            envs = self._open(layout, min(size, self._n_workers) if found.one_per_process else size)
        return self._noting_use(envs) if self._supply.only else envs

    def require_like(self, other: "EnvSource", name: str) -> None:
        """One policy must be able to act in both."""
        if self._interface() != other._interface():
            raise OptionError(f"{name} must have the observations, actions and masks of env.")

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def _interface(self) -> tuple[Any, ...]:
        return self.layout.shapes, self.layout.masked, self.action_space

    def _noting_use(self, envs: EnvBatch) -> EnvBatch:
        envs.is_new, self._has_lent = not self._has_lent, True
        return envs

    def _lend_vector(self, layout: Layout) -> EnvBatch:
        env, _ = factory.wrapped(factory.kept_open(self._ready_vector), ())
        return VectorEnvs(env, layout, self._info_keys)

    def _open(
        self, layout: Layout, size: int, whole_episodes: bool = True, turns: Turns | None = None
    ) -> EnvBatch:
        """With `whole_episodes`, no checkpoint finds one in progress, so they need no seeds of
        their own, and Gymnasium's vectorised version of the task can serve."""
        build = functools.partial(self._supply.batch, layout, self._info_keys, turns)
        envs: EnvBatch
        if self._make_native and whole_episodes and size >= _NATIVE_FROM:
            envs = VectorEnvs(self._make_native(size), layout, {})
        elif self._n_workers:
            envs = WorkerEnvs(build, size, self._n_workers)
        elif self._atari is not None and atari.has_threads(self._atari):
            envs = atari.AtariEnvs(self._atari, self._info_keys, size)
        else:
            envs = build(range(size))
        envs.steps_per_seed = self._steps_per_seed
        return envs

    def _inspect_copy(self) -> bool:
        """Whether copies work. Until that is known, closing one could close the original."""
        try:
            sample, self.normalizations = self._supply.sample()
            self._inspect(sample)
        except Exception as error:
            self._supply.only = f"its copy fails ({_cause(error)})"
            return False
        if not (self.habits.alone or self.habits.one_per_process):
            sample.close()
        return True

    def _inspect(self, env: Any) -> None:
        self._is_stock &= is_stock(env.unwrapped)
        refuse_inner_normalizers(env)
        self.vector_size: int | None = env.num_envs if isinstance(env, VectorEnv) else None
        prefix = "single_" if self.vector_size else ""
        for name in (f"{prefix}observation_space", f"{prefix}action_space"):
            if not hasattr(env, name):
                raise EnvError(f"The environment has no {name}. Set it in __init__.")
        self.observation_space = getattr(env, f"{prefix}observation_space")
        self.action_space = getattr(env, f"{prefix}action_space")
        check_action_space(self.action_space)
        choices = choice_counts(self.action_space)
        self.layout = Layout(self.observation_space, choices)
        names_a_mask = any(leaf.path[:1] == (MASK,) for leaf in self.layout.leaves)
        if choices and names_a_mask and not self.layout.mask_leaves:
            raise EnvError(
                f"The observation's {MASK} is {self.observation_space[MASK]}, but the actions need "
                f"{sum(choices)} entries. Give it those, or another name. To stack "
                "frames, use frame_stack."
            )
        self.time_limit: int | None = getattr(env.spec, "max_episode_steps", None)

        if self.vector_size:
            if self._n_workers:
                raise OptionError("n_workers cannot apply to a vector env. Use AsyncVectorEnv.")
            check_last_observations(env)
        with Lasting(list(layers_of(env))).kept():
            observation, info = read_reset(env.reset(seed=0))
            self.device = device_in(observation) if self.vector_size else None
            """Of a vector environment's tensors."""
            mask = read_masks(env, info)[0] if self.vector_size else read_mask(env, info)
            self.layout.masked = bool(choices) and mask is not None
            if self.layout.masked or self.layout.mask_leaves:
                refuse_renamed_actions(env)
            if not self._is_stock:
                seen = arrays.to_numpy(observation)
                self.layout.origins = habits.find_origins(env, seen, self.layout)

    def _try_pair(self, n_workers: int) -> Habits:
        build = functools.partial(self._supply.pair, self.layout)
        try:
            pair = WorkerEnvs(build, 2, n_workers) if n_workers else build(range(2))
        except NoFurtherInstance as error:
            return Habits(alone=f"there can be no second instance: {error.args[0]}")
        found = Habits()
        try:
            if pair.replayable:
                pair.reset([0, 1], [0, 1])
                found = habits.examine(pair, self.layout, self.action_space)
        except BadOutput:
            pass
        except Exception as error:
            found = Habits(alone=f"two instances fail side by side ({_cause(error)})")
        finally:
            if n_workers or not (found.alone and self._supply.copies):
                with contextlib.suppress(Exception):  # One may have closed the other's world.
                    pair.close()
        return found


def _cause(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
