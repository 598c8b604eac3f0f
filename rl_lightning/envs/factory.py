"""From what the user calls an environment to a function that builds one."""

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id
from gymnasium.vector import VectorEnv, VectorWrapper

from rl_lightning import user_code
from rl_lightning.envs import atari
from rl_lightning.envs.contract import check_class, check_reset_signature
from rl_lightning.envs.conventions import as_vector_if_batched
from rl_lightning.envs.normalizing import without_normalizers
from rl_lightning.errors import EnvError, OptionError, did_you_mean, missing_extra, require_extra

_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco"}
"""Our extra for each of Gymnasium's families that needs one."""
_REGISTRARS = {"MiniGrid-": "minigrid"}
"""For ids that begin so, the package that registers them, which is also the name of our extra."""


def is_built(env: Any) -> bool:
    return not (isinstance(env, str | Mapping | EnvSpec) or inspect.isclass(env)) and (
        hasattr(env, "step") or not callable(env)
    )


def env_creator(env: Any, kwargs: Mapping[str, Any], what: str = "env_kwargs") -> Callable[[], Any]:
    """A function that returns the environment without our `wrappers`, and can go to a worker."""
    if is_built(env):
        if kwargs:
            raise OptionError(f"{what} cannot apply to an environment that is already built.")
        return functools.partial(kept_open, env)
    if spec := atari.find_spec(env):
        settings = {key: value for key, value in kwargs.items() if key != "render_mode"}
        game = atari.game_settings(spec, settings)
        return functools.partial(atari.AtariGame, game, kwargs.get("render_mode"))
    env = _resolve(env)
    if not isinstance(env, EnvSpec):
        user_code.check_call(env, what, **kwargs)
        return functools.partial(env, **user_code.fit_arguments(env, kwargs))
    kwargs = user_code.fit_arguments(_creator(env), kwargs)
    own = {key: value for key, value in kwargs.items() if key != "max_episode_steps"}
    user_code.check_call(_creator(env), what, **{**env.kwargs, **own})
    # Our own checks cover what the checker does, and name the step at fault.
    return functools.partial(gymnasium.make, env, disable_env_checker=True, **kwargs)


def evaluated_on(options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The environment that a module's options evaluate on, and its arguments.

    An `eval_env` gets those of `env_kwargs` that it takes, or it would be another task unseen.
    """
    env, kwargs = options["eval_env"], options["env_kwargs"]
    if env is None:
        env = options["env"]
    else:
        kwargs = {key: value for key, value in kwargs.items() if _takes(env, key, value)}
    return env, {**kwargs, **options["eval_env_kwargs"]}


def resolve_wrappers(parts: Sequence[user_code.Part]) -> list[Callable[..., Any]]:
    wrappers = [user_code.resolve(part) for part in parts]
    for wrapper in wrappers:
        user_code.check_call(wrapper, "The init_args", "env")
    return wrappers


def kept_open(env: Any) -> Any:
    """For an instance that is the user's to close."""
    check_class(type(env), type(env).__name__)
    return _VectorKeptOpen(env) if isinstance(env, VectorEnv) else _KeptOpen(env)


def wrapped(
    env: Any, wrappers: Sequence[Callable[..., Any]], *, close_on_failure: bool = True
) -> tuple[Any, set[str]]:
    """The environment as a run steps it, and the options that stand in for its normalisers."""
    check_class(type(env), type(env).__name__)
    try:
        if isinstance(env, gymnasium.Env):
            check_reset_signature(env)
        for wrapper in wrappers:
            _check_kind(getattr(wrapper, "func", wrapper), env)
            env = wrapper(env)
        return without_normalizers(as_vector_if_batched(env))
    except BaseException:
        if close_on_failure:
            env.close()
        raise


def native_vector_factory(env: Any, kwargs: Mapping[str, Any]) -> Callable[[int], Any] | None:
    """Only Gymnasium's own classic tasks are known to behave alike in both forms."""
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    if kwargs or not str(spec and spec.vector_entry_point).startswith("gymnasium.envs.classic"):
        return None
    return functools.partial(gymnasium.make_vec, env, vectorization_mode="vector_entry_point")


class _KeptOpen(gymnasium.Wrapper[Any, Any, Any, Any]):
    def close(self) -> None:
        pass


class _VectorKeptOpen(VectorWrapper):
    def close(self, **_: Any) -> None:
        pass

    __del__ = close


def _check_kind(wrapper: Any, env: Any) -> None:
    is_for_one = inspect.isclass(wrapper) and issubclass(wrapper, gymnasium.Wrapper)
    if is_for_one and isinstance(env, VectorEnv):
        raise OptionError(
            f"The wrapper {wrapper.__name__} is for a single environment. A vector environment "
            "takes those of gymnasium.wrappers.vector."
        )


def _takes(env: Any, name: str, value: Any) -> bool:
    if is_built(env):
        return False
    if atari.find_spec(env):
        return True
    if isinstance(function := _resolve(env), EnvSpec):
        if name == "max_episode_steps":
            return True
        function = _creator(function)
    elif name in getattr(function, "keywords", {}):  # The user has chosen its own value.
        return False
    try:
        inspect.signature(function).bind_partial(**{name: value})
    except TypeError:
        return False
    return True


def _resolve(env: Any) -> EnvSpec | Callable[..., Any]:
    if isinstance(env, Mapping):  # How a checkpoint keeps a `functools.partial`.
        return user_code.resolve(dict(env))
    return _look_up(env) if isinstance(env, str) else env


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
    if inspect.isclass(creator):
        check_class(creator, spec.id)
    return creator
