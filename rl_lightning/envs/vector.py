"""A ready-made Gymnasium vector environment, in any autoreset mode, as an `EnvBatch`."""

import contextlib
import copy
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from rl_lightning.envs.actions import nest_actions
from rl_lightning.envs.batch import Ending, EnvBatch, Outcome, Snapshot, has_fallen
from rl_lightning.envs.contract import as_column, not_five_values
from rl_lightning.envs.info import InfoKeys, InfoTally
from rl_lightning.envs.layers import Call, Lasting, layers_of
from rl_lightning.envs.layout import Arrays, Layout
from rl_lightning.envs.masks import MASK, MASK_ATTRIBUTE, read_mask, refuse_late_mask
from rl_lightning.errors import EnvError

AnyVectorEnv: TypeAlias = "VectorEnv[Any, Any, Any]"


class VectorEnvs(EnvBatch):
    """A vector environment cannot pause a member, nor always reset one on demand.

    So members that are not active step on unseen, until the next reset of them all; and in
    next-step mode, a member's first observation arrives as a row that is no real step.
    """

    replayable = False
    can_pause = False

    def __init__(self, env: AnyVectorEnv, layout: Layout, info_keys: InfoKeys) -> None:
        self.size = env.num_envs
        self._env = env
        self._layout = layout
        self._tally = InfoTally(info_keys, self.size)
        self._lives: list[Any] = [None] * self.size
        members = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
        self._lasting = Lasting([layer for each in (env, *members) for layer in layers_of(each)])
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
        for index in indices if self._tally.gathered else ():
            self._tally.restart(index)
        raw = self._layout.stack(self._observations, self._masks)
        return {name: array[indices] for name, array in raw.items()}

    def step(self, actions: np.ndarray, active: Sequence[int]) -> Outcome:
        result: Any = self._env.step(nest_actions(actions, self._env.single_action_space))
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise not_five_values(0, result)
        observations, rewards, terminated, truncated, infos = result
        terminated = as_column("terminated", terminated, self.size)
        ended = np.logical_or(terminated, as_column("truncated", truncated, self.size))
        was_over, lives_before = self._ended.tolist(), self._lives
        stepped = [index for index in active if not was_over[index]]
        infos = self._take(observations, infos)
        if MASK in infos and not self._layout.masked:
            refuse_late_mask(0, self._env.single_action_space)

        same_step = self._mode is AutoresetMode.SAME_STEP
        last_observations, last_masks = self._observations, self._masks
        if same_step:
            last_observations, last_masks = list(last_observations), list(last_masks)
        endings, has_ended = {}, ended.tolist()
        for index in stepped if self._tally.gathered else filter(has_ended.__getitem__, stepped):
            is_final = same_step and has_ended[index]
            info = _member_info(infos.get("final_info", {}) if is_final else infos, index)
            self._tally.add(index, info)
            if has_ended[index]:
                endings[index] = Ending(bool(terminated[index]), self._tally.report(index, info))
            if is_final:
                last_observations[index] = infos["final_obs"][index]
                last_masks[index] = info.get(MASK)
        raw = self._layout.stack(last_observations, last_masks)
        lives_lost = [
            index
            for index in (stepped if "lives" in infos else ())
            if not has_ended[index] and has_fallen(lives_before[index], self._lives[index])
        ]

        if self._mode is AutoresetMode.NEXT_STEP:
            self._ended = ended
        elif self._mode is AutoresetMode.DISABLED and ended.any():
            self._take(*self._env.reset(options={"reset_mask": ended}), renewed=ended)
        scores = as_column("rewards", rewards, self.size).astype(float).tolist()
        return Outcome(raw, scores, endings, stepped, lives_lost)

    def apply(self, call: Call, indices: Sequence[int]) -> list[Any]:
        """It reaches all members. One that is vectorised throughout has a single answer."""
        base = self._env.unwrapped
        if isinstance(base, SyncVectorEnv):
            return [call.on(member, index) for index, member in enumerate(base.envs)]
        if not isinstance(base, AsyncVectorEnv):
            if call.values is not None and len(call.values) > 1:
                raise EnvError(f"{type(base).__name__} takes one {call.name} for all its members.")
            return [call.on(self._env, 0)] * self.size
        if call.values is None:
            return list(base.call(call.name, *call.args, **call.kwargs))
        base.set_attr(call.name, list(map(call.value_for, range(self.size))))
        return [None] * self.size

    def snapshots(self, with_attributes: bool = True) -> list[Snapshot]:
        """The first stands for the whole."""
        return [{"now": self._lasting.state()}, *super().snapshots()[1:]]

    def restore(self, snapshots: Sequence[Snapshot], moment: str) -> None:
        self._lasting.restore(snapshots[0].get(moment) or {})

    def close(self) -> None:
        self._members[:] = [member.env for member in self._members]
        self._env.close()

    def _take(
        self, observations: Any, infos: Any, renewed: np.ndarray | None = None
    ) -> Mapping[str, Any]:
        """After a reset of only the `renewed` members, `infos` say nothing of the others."""
        infos = _as_infos(infos)
        is_array = isinstance(observations, np.ndarray)  # Its rows are the members' already.
        space = self._env.observation_space
        self._observations = observations if is_array else list(iterate(space, observations))
        masks = read_masks(self._env, infos) if self._layout.masked else [None] * self.size
        if renewed is not None:
            masks = [(masks if renewed[i] else self._masks)[i] for i in range(self.size)]
        self._masks = masks
        if "lives" in infos:
            given = infos.get("_lives", [True] * self.size)
            self._lives = [
                infos["lives"][i] if given[i] else self._lives[i] for i in range(self.size)
            ]
        return infos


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


def read_masks(env: AnyVectorEnv, infos: Any) -> list[Any]:
    """Each member's action mask, or `None` where it gives none."""
    if MASK in (infos := _as_infos(infos)):
        return [_member_info(infos, index).get(MASK) for index in range(env.num_envs)]
    base: Any = env.unwrapped
    if any(hasattr(layer, MASK_ATTRIBUTE) for layer in layers_of(env)):
        return list(Call(MASK_ATTRIBUTE).on(env, 0))
    if hasattr(base, "env_fns") and all(base.call("has_wrapper_attr", MASK_ATTRIBUTE)):
        return list(base.call(MASK_ATTRIBUTE))
    return [None] * env.num_envs


def _as_infos(infos: Any) -> Mapping[str, Any]:
    if not isinstance(infos, Mapping | None):
        raise EnvError("A vector environment's info must be a dictionary. Remove DictInfoToList.")
    return infos or {}


def _member_info(infos: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Vector infos hold an array for each key, and under `_key` which members gave it."""

    def own(values: Any) -> Any:
        if isinstance(values, Mapping):
            return _member_info(values, index)
        is_column = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
        return values[index] if is_column and index < len(values) else values

    return {
        key: own(values)
        for key, values in infos.items()
        if not str(key).startswith("_") and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }
