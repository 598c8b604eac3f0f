"""From what the user calls an environment to a function that builds one."""

import copy
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id
from gymnasium.vector import VectorEnv

from rl_lightning import user_code
from rl_lightning.envs import atari
from rl_lightning.envs.batch import OLD_API, check_reset_signature
from rl_lightning.errors import EnvError, OptionError, did_you_mean, missing_extra, require_extra

_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco"}
"""Our extra for each of Gymnasium's families that needs one."""
_REGISTRARS = {"MiniGrid-": "minigrid"}
"""For ids that begin so, the package that registers them, which is also the name of our extra."""


def env_factory(
    env: Any, kwargs: Mapping[str, Any], wrappers: Sequence[user_code.Part]
) -> Callable[[], Any]:
    """A function that returns a new, wrapped environment, and can be sent to a worker."""
    if spec := atari.find_spec(env):
        settings = {key: value for key, value in kwargs.items() if key != "render_mode"}
        env = functools.partial(atari.AtariGame, atari.game_settings(spec, settings))
        kwargs = {"render_mode": kwargs.get("render_mode")}
    elif isinstance(env, str):
        env = _look_up(env)
    elif isinstance(env, Mapping):  # How a checkpoint keeps a `functools.partial`.
        env = user_code.resolve(dict(env))
    if isinstance(env, EnvSpec):
        kwargs = user_code.fit_arguments(_creator(env), kwargs)
        own = {key: value for key, value in kwargs.items() if key != "max_episode_steps"}
        user_code.check_call(_creator(env), "env_kwargs", **{**env.kwargs, **own})
        # Our own checks cover what the checker does, and name the step at fault.
        create = functools.partial(gymnasium.make, env, disable_env_checker=True, **kwargs)
    elif callable(env):
        user_code.check_call(env, "env_kwargs", **kwargs)
        create = functools.partial(env, **user_code.fit_arguments(env, kwargs))
    elif kwargs:
        raise OptionError("env_kwargs cannot apply to an environment that is already built.")
    else:
        create = functools.partial(_copy, env)
    wrap = [user_code.resolve(part) for part in wrappers]
    for wrapper in wrap:
        user_code.check_call(wrapper, "The init_args", "env")
    return functools.partial(_build, create, wrap)


def native_vector_factory(env: Any, kwargs: Mapping[str, Any]) -> Callable[[int], Any] | None:
    """Only Gymnasium's own classic tasks are known to behave alike in both forms."""
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    if kwargs or not str(spec and spec.vector_entry_point).startswith("gymnasium.envs.classic"):
        return None
    return functools.partial(gymnasium.make_vec, env, vectorization_mode="vector_entry_point")


def _copy(env: Any) -> Any:
    try:
        return copy.deepcopy(env)
    except TypeError as error:
        raise EnvError(
            f"Cannot copy the environment ({error}). Pass a function that builds one."
        ) from None


def _build(create: Callable[[], Any], wrappers: Sequence[Callable[..., Any]]) -> Any:
    env = create()
    if not isinstance(env, gymnasium.Env | VectorEnv):
        hint = OLD_API if hasattr(env, "step") else "Give an id, or a function that returns one."
        raise EnvError(f"{type(env).__name__} is not a gymnasium.Env. {hint}")
    if isinstance(env, gymnasium.Env):
        check_reset_signature(env)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def _look_up(name: str) -> EnvSpec | Callable[..., Any]:
    """Finds `Id`, `module:Id` or `module:function`."""
    module_name, _, env_id = name.rpartition(":")
    known = []
    if module_name:
        module = user_code.import_module(module_name)
        if env_id not in gymnasium.registry and callable(getattr(module, env_id, None)):
            return getattr(module, env_id)
        known = [attribute for attribute in dir(module) if not attribute.startswith("_")]
    for prefix, package in _REGISTRARS.items():
        if env_id.startswith(prefix):
            require_extra(package, env_id, package)
            importlib.import_module(package)
    if env_id in gymnasium.registry:
        return gymnasium.registry[env_id]
    versions = [
        key for key in gymnasium.registry if re.fullmatch(rf"{re.escape(env_id)}-v\d+", key)
    ]
    if versions:
        return gymnasium.registry[max(versions, key=lambda key: parse_env_id(key)[2] or 0)]
    hint = did_you_mean(env_id, [*gymnasium.registry, *known])
    if not module_name:
        hint += " If a module of yours or a package registers it, write 'module:Id'."
    raise EnvError(f"There is no environment '{name}'.{hint}")


def _creator(spec: EnvSpec) -> Callable[..., Any]:
    if not isinstance(spec.entry_point, str):
        assert spec.entry_point is not None
        return spec.entry_point
    try:
        creator = load_env_creator(spec.entry_point)
    except gymnasium.error.DependencyNotInstalled as error:
        extra = next((_EXTRAS[part] for part in spec.entry_point.split(".") if part in _EXTRAS), "")
        raise (missing_extra(spec.id, extra) if extra else EnvError(str(error))) from None
    if inspect.isclass(creator) and not issubclass(creator, gymnasium.Env):
        raise EnvError(f"{spec.id} is not a gymnasium.Env. {OLD_API}")
    return creator
