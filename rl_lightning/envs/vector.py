"""A ready-made Gymnasium vector environment, in any autoreset mode, as an `EnvBatch`."""

import contextlib
import copy
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from rl_lightning.envs.batch import (
    Ending,
    EnvBatch,
    Outcome,
    read_mask,
    read_report,
    refuse_late_mask,
)
from rl_lightning.envs.layout import MASK, Arrays, Layout
from rl_lightning.errors import EnvError

AnyVectorEnv = VectorEnv[Any, Any, Any]


class VectorEnvs(EnvBatch):
    """A vector environment cannot pause a member, nor always reset one on demand.

    So members that are not active step on unseen, until the next reset of them all; and in
    next-step mode, a member's first observation arrives as a row that is no real step.
    """

    replayable = False
    can_pause = False

    def __init__(
        self, env: AnyVectorEnv, layout: Layout, info_keys: Sequence[str], *, owned: bool
    ) -> None:
        self.size = env.num_envs
        self._env = env
        self._layout = layout
        self._info_keys = info_keys
        self._owned = owned
        self._mode = autoreset_mode(env)
        self._members: list[Any] = []
        if self._mode is AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            self._members = env.unwrapped.envs
            self._members[:] = map(_CopyLastObservation, self._members)
        self._ended = np.zeros(self.size, bool)
        self._observations: Any = []
        self._masks: list[Any] = []

    def reset(self, indices: Sequence[int], seeds: Sequence[int | None]) -> Arrays:
        if len(indices) == self.size:
            self._take(*self._env.reset(seed=seeds[0]))
            self._ended[:] = False
        raw = self._layout.stack(self._observations, self._masks)
        return {name: array[indices] for name, array in raw.items()}

    def step(self, actions: np.ndarray, active: Sequence[int]) -> Outcome:
        results = self._env.step(actions.astype(self._env.single_action_space.dtype))
        observations, rewards, terminated, truncated, infos = results
        was_over = self._ended.tolist()
        stepped = [index for index in active if not was_over[index]]
        ended = np.logical_or(terminated, truncated)
        self._take(observations, infos)
        if MASK in infos and not self._layout.mask_groups:
            refuse_late_mask(0, self._env.single_action_space)

        same_step = self._mode is AutoresetMode.SAME_STEP
        last_observations, last_masks = self._observations, self._masks
        if same_step:
            last_observations, last_masks = list(last_observations), list(last_masks)
        endings = {}
        for index in filter(ended.tolist().__getitem__, stepped):
            last_info = _member_info(infos.get("final_info", {}) if same_step else infos, index)
            report = read_report(index, last_info, self._info_keys)
            endings[index] = Ending(bool(terminated[index]), report)
            if same_step:
                last_observations[index] = infos["final_obs"][index]
                last_masks[index] = last_info.get(MASK)
        raw = self._layout.stack(last_observations, last_masks)

        if self._mode is AutoresetMode.NEXT_STEP:
            self._ended = ended
        elif self._mode is AutoresetMode.DISABLED and ended.any():
            self._take(*self._env.reset(options={"reset_mask": ended}))
        return Outcome(raw, np.asarray(rewards, float).tolist(), endings, stepped)

    def close(self) -> None:
        self._members[:] = [member.env for member in self._members]
        if self._owned:
            self._env.close()

    def _take(self, observations: Any, infos: Mapping[str, Any]) -> None:
        is_array = isinstance(observations, np.ndarray)  # Its rows are the members' already.
        space = self._env.observation_space
        self._observations = observations if is_array else list(iterate(space, observations))
        masked = self._layout.mask_groups
        self._masks = read_masks(self._env, infos) if masked else [None] * self.size


class _CopyLastObservation(Wrapper[Any, Any, Any, Any]):
    """In same-step mode Gymnasium keeps `final_obs` by reference, which a reset may overwrite."""

    def step(self, action: Any) -> Any:
        observation, *rest = result = self.env.step(action)
        return (copy.deepcopy(observation), *rest) if result[2] or result[3] else result


def autoreset_mode(env: AnyVectorEnv) -> AutoresetMode:
    # The attribute comes first, since vector environments of one class share their metadata.
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))


def check_last_observations(env: AnyVectorEnv) -> None:
    """Members in other processes are out of `_CopyLastObservation`'s reach, so tries one out."""
    base = env.unwrapped
    if autoreset_mode(env) is not AutoresetMode.SAME_STEP or not isinstance(base, AsyncVectorEnv):
        return
    with contextlib.closing(base.env_fns[0]()) as member:
        observation = member.reset(seed=0)[0]
        before = pickle.dumps(observation)
        mask = read_mask(member, member.reset(seed=1)[1])
        if mask is None:  # Any action will do.
            member.step(member.action_space.sample())
        if pickle.dumps(observation) != before:
            raise EnvError(
                "This environment reuses its observation array, so a same-step AsyncVectorEnv "
                "loses each episode's last observation. Return a copy, or use another mode."
            )


def read_masks(env: AnyVectorEnv, infos: Mapping[str, Any]) -> list[Any]:
    """Each member's action mask, or `None` where it gives none."""
    if not isinstance(infos, Mapping):
        raise EnvError("A vector environment's info must be a dictionary. Remove DictInfoToList.")
    if MASK in infos:
        return [_member_info(infos, index).get(MASK) for index in range(env.num_envs)]
    base: Any = env.unwrapped
    if hasattr(base, "action_masks"):
        return list(base.action_masks())
    if hasattr(base, "env_fns") and all(base.call("has_wrapper_attr", "action_masks")):
        return list(base.call("action_masks"))
    return [None] * env.num_envs


def _member_info(infos: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Vector infos hold an array for each key, and under `_key` which members gave it."""
    return {
        key: values[index]
        for key, values in infos.items()
        if not isinstance(values, Mapping) and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }
