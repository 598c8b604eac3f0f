"""Where vector environments and batched simulators keep what: resets, last observations, masks."""

import contextlib
import pickle
from collections.abc import Mapping
from typing import Any, TypeAlias

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from rl_lightning.envs import arrays
from rl_lightning.envs.arrays import Device
from rl_lightning.envs.layers import Call, layers_of
from rl_lightning.envs.masks import MASK, MASK_ATTRIBUTE, read_mask
from rl_lightning.errors import EnvError

AnyVectorEnv: TypeAlias = "VectorEnv[Any, Any, Any]"

FINAL_INFO = "final_info"


def autoreset_mode(env: AnyVectorEnv, device: Device) -> AutoresetMode:
    """A simulator that makes tensors and does not say is taken to reset in the same step."""
    is_converted = any(hasattr(layer, "_env_xp") for layer in layers_of(env))  # As by NumpyToTorch.
    usual = AutoresetMode.NEXT_STEP if device is None or is_converted else AutoresetMode.SAME_STEP
    # The attribute comes first, since vector environments of one class share their metadata.
    declared = env.metadata.get("autoreset_mode", usual)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))


def final_observations(infos: Mapping[str, Any]) -> Any:
    """Under Gymnasium's key, or under its former one, which ManiSkill keeps."""
    return infos.get("final_obs", infos.get("final_observation"))


def device_in(observations: Any) -> Device:
    devices: list[Device] = []
    arrays.map_nested(lambda part: devices.append(arrays.device_of(part)), observations)
    return next(filter(None, devices), None)


def check_last_observations(env: AnyVectorEnv) -> None:
    """Members in other processes cannot be made to copy their last observation, so tries one."""
    base = env.unwrapped
    if not isinstance(base, AsyncVectorEnv) or autoreset_mode(env, None) != AutoresetMode.SAME_STEP:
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
    if MASK in (infos := as_infos(infos)):
        own = arrays.to_numpy({key: infos[key] for key in infos.keys() & {MASK, f"_{MASK}"}})
        return [member_info(own, index).get(MASK) for index in range(env.num_envs)]
    base: Any = env.unwrapped
    if any(hasattr(layer, MASK_ATTRIBUTE) for layer in layers_of(env)):
        return list(arrays.to_numpy(Call(MASK_ATTRIBUTE).on(env, 0)))
    if hasattr(base, "env_fns") and all(base.call("has_wrapper_attr", MASK_ATTRIBUTE)):
        return list(base.call(MASK_ATTRIBUTE))
    return [None] * env.num_envs


def as_infos(infos: Any) -> Mapping[str, Any]:
    if not isinstance(infos, Mapping | None):
        raise EnvError("A vector environment's info must be a dictionary. Remove DictInfoToList.")
    return infos or {}


def member_info(infos: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Vector infos hold an array for each key, and under `_key` which members gave it."""

    def own(values: Any) -> Any:
        if isinstance(values, Mapping):
            return member_info(values, index)
        is_column = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
        return values[index] if is_column and index < len(values) else values

    return {
        key: own(values)
        for key, values in infos.items()
        if not str(key).startswith("_") and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }


def as_vector_if_batched(env: Any) -> Any:
    """Isaac Lab's are a `gymnasium.Env` that steps many at once, and says so."""
    if isinstance(env, VectorEnv):
        return env
    if getattr(env.unwrapped, "is_vector_env", False):
        return _Batched(env)
    count, base = getattr(env.unwrapped, "num_envs", 1), env.unwrapped
    is_whole = hasattr(base, "single_action_space") and env.action_space is base.action_space
    if count != 1 and is_whole:
        raise EnvError(
            f"{type(base).__name__} steps {count} environments at once. Make it a "
            "gymnasium.vector.VectorEnv, or if it resets them by itself, set is_vector_env = True."
        )
    return env


class _Batched(VectorEnv[Any, Any, Any]):
    is_adapter = True

    def __init__(self, env: Any) -> None:
        self.env, self.metadata = env, env.metadata
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            setattr(self, name, env.get_wrapper_attr(name))
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def close_extras(self, **_: Any) -> None:
        self.env.close()
