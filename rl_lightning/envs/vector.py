"""A ready-made Gymnasium vector environment, in any autoreset mode, as an `EnvBatch`."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rl_lightning.envs import arrays
from rl_lightning.envs.actions import nest_actions
from rl_lightning.envs.arrays import Array, Device
from rl_lightning.envs.batch import (
    Ending,
    EnvBatch,
    Members,
    Move,
    Outcome,
    Snapshot,
    has_fallen,
)
from rl_lightning.envs.contract import BadOutput, as_column, not_finite, not_five_values
from rl_lightning.envs.conventions import (
    FINAL_INFO,
    AnyVectorEnv,
    as_infos,
    autoreset_mode,
    device_in,
    final_observations,
    member_info,
    read_masks,
)
from rl_lightning.envs.info import InfoKeys, InfoTally
from rl_lightning.envs.layers import Call, Lasting, layers_of
from rl_lightning.envs.layout import Arrays, Layout
from rl_lightning.envs.masks import MASK, refuse_late_mask, stack_masks
from rl_lightning.errors import EnvError

_LIVES = "lives"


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
        self._wanted = {each for key in (*info_keys, _LIVES) for each in (key, f"_{key}")}
        self._lives: list[Any] = [None] * self.size
        members = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
        self._lasting = Lasting([layer for each in (env, *members) for layer in layers_of(each)])
        self._members: list[Any] = []
        if members and autoreset_mode(env, None) is AutoresetMode.SAME_STEP:
            self._members = members
            self._members[:] = map(_CopyLastObservation, members)
        self._home: Device = None
        """Of the environment's own arrays."""

    def reset(self, indices: Sequence[int], seeds: Sequence[int | None]) -> Arrays:
        """Of all members. Those whose episodes end start again by themselves."""
        observations, infos = self._env.reset(seed=seeds[0])
        self._home = device_in(observations)
        self._mode = autoreset_mode(self._env, self._home)
        self._nobody = self._was_over = arrays.on(self.device, np.zeros(self.size, bool))
        for index in indices if self._tally.gathered else ():
            self._tally.restart(index)
        self._note_lives(arrays.to_numpy(self._kept(as_infos(infos))))
        self._raw = self._read(observations, infos)
        return self._raw

    def step(self, actions: np.ndarray, active: Members) -> Outcome:
        return self.begin_step(actions, active).outcome()

    def begin_step(self, actions: Array, active: Members) -> Move:
        given = nest_actions(actions, self._env.single_action_space)
        if self._home is not None:
            given = arrays.map_nested(functools.partial(arrays.on, self._home), given)
        result: Any = self._env.step(given)
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise not_five_values(0, result)
        observations, *columns, infos = result
        rewards, terminated, truncated = (
            as_column(name, values, self.size, self.device)
            for name, values in zip(("rewards", "terminated", "truncated"), columns, strict=True)
        )
        ended, infos = (terminated != 0) | (truncated != 0), as_infos(infos)
        if MASK in infos and not self._layout.masked:
            refuse_late_mask(0, self._env.single_action_space)
        before, was_over, kept = self._raw, self._was_over, self._kept(infos)
        last = self._raw = self._read(observations, infos)
        renewed = ended
        if (final := final_observations(infos)) is not None:
            self._mode = AutoresetMode.SAME_STEP

        if self._mode is AutoresetMode.NEXT_STEP:
            renewed, self._was_over = was_over, ended
        elif self._mode is AutoresetMode.SAME_STEP:
            was_over = self._was_over = self._nobody
            last = self._with_last_observations(ended, final, before, infos)
        elif ended.any():
            observations, infos = self._env.reset(
                options={"reset_mask": arrays.on(self._home, ended)}
            )
            fresh = self._read(observations, infos := as_infos(infos))
            self._raw = arrays.merge_rows(ended, fresh, last)
            kept["reset_info"] = self._kept(infos)
        # One array, so that a device is asked only once. It is also a copy.
        parts = [arrays.with_type(each, float) for each in (rewards, terminated, ended, was_over)]
        figures = arrays.library(ended).stack(parts)
        outcome = functools.partial(self._outcome, last, figures, kept, active)
        return Move(last, outcome, renewed, self._raw)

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

    def _read(self, observations: Any, infos: Mapping[str, Any]) -> Arrays:
        raw = self._layout.read_rows(observations, self.size, self.device)
        if self._layout.masked:
            raw[MASK] = stack_masks(read_masks(self._env, infos), sum(self._layout.choices))
        return raw

    def _with_last_observations(
        self, ended: Array, final: Any, before: Arrays, infos: Mapping[str, Any]
    ) -> Arrays:
        """If the environment gives none, those from `before` the step stand in."""
        layout, raw = self._layout, self._raw
        if self.device is None and not ended.any():
            return raw
        if getattr(final, "dtype", None) == np.dtype(object):  # One for each member, or `None`.
            rows = np.flatnonzero(arrays.on(None, ended))
            given = layout.stack_some([arrays.to_numpy(final[index]) for index in rows], rows)
            before = {name: arrays.on(None, values).copy() for name, values in raw.items()}
            for name, values in given.items():
                before[name][rows] = values
        elif final is not None:
            try:
                before = before | layout.read_rows(final, self.size, self.device)
            except BadOutput as fault:
                raise BadOutput(fault.index, f"in info's final_obs {fault.problem}") from None
        if layout.masked:
            final_infos = arrays.to_numpy(infos.get(FINAL_INFO, {}))
            masks = [member_info(final_infos, index).get(MASK) for index in range(self.size)]
            before = before | {MASK: stack_masks(masks, sum(layout.choices))}
        return arrays.merge_rows(ended, {n: arrays.on(self.device, before[n]) for n in raw}, raw)

    def _kept(self, infos: Mapping[str, Any]) -> dict[str, Any]:
        """What `_outcome` reads of them. By then, a simulator may have reused its tensors."""
        kept = {key: infos[key] for key in self._wanted & infos.keys()}
        if isinstance(final := infos.get(FINAL_INFO), Mapping):
            kept[FINAL_INFO] = self._kept(final)
        return arrays.map_nested(lambda own: own.clone() if arrays.is_tensor(own) else own, kept)

    def _outcome(self, last: Arrays, figures: Array, infos: Any, active: Members) -> Outcome:
        figures, infos = arrays.on(None, figures), arrays.to_numpy(infos)
        for index in np.flatnonzero(~np.isfinite(figures[0])).tolist():
            raise not_finite(index, figures[0, index])
        terminated, ended, is_idle = figures[1:] != 0
        if len(active) < self.size:
            is_idle |= np.bincount(active, minlength=self.size) == 0
        stepped, over = np.flatnonzero(~is_idle), np.flatnonzero(ended & ~is_idle)

        def info_of(index: int) -> dict[str, Any]:
            is_final = ended[index] and FINAL_INFO in infos
            return member_info(infos[FINAL_INFO] if is_final else infos, index) if infos else {}

        tally = self._tally
        for index in stepped.tolist() if tally.gathered else ():
            tally.add(index, info_of(index))
        endings = {}
        for index, has_terminated in zip(over.tolist(), terminated[over].tolist(), strict=True):
            endings[index] = Ending(has_terminated, tally.report(index, info_of(index)))
            tally.restart(index)
        fallen = self._note_lives(infos)
        self._note_lives(infos.get("reset_info", {}))
        lives_lost = [index for index in fallen if not (ended[index] or is_idle[index])]
        return Outcome(last, figures[0], endings, stepped, lives_lost)

    def _note_lives(self, infos: Mapping[str, Any]) -> list[int]:
        """Returns the members that have fewer than before."""
        before = self._lives
        if _LIVES not in infos:
            return []
        self._lives = [member_info(infos, i).get(_LIVES, own) for i, own in enumerate(before)]
        return [index for index, own in enumerate(before) if has_fallen(own, self._lives[index])]


class _CopyLastObservation(Wrapper[Any, Any, Any, Any]):
    """In same-step mode Gymnasium keeps `final_obs` by reference, which a reset may overwrite."""

    def step(self, action: Any) -> Any:
        observation, *rest = result = self.env.step(action)
        return (copy.deepcopy(observation), *rest) if result[2] or result[3] else result
