"""The user's own classes and functions: from a name in a config to the object, and back."""

import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

import rl_lightning
from rl_lightning.contents import fingerprint
from rl_lightning.errors import OptionError, did_you_mean
from rl_lightning.redaction import without_secrets

Part = str | dict[str, Any] | Callable[..., Any]
"""A class or function: itself, its `module:name`, or `{class_path: ..., init_args: {...}}`."""

PART_OPTIONS = ("wrappers", "encoder", "optimizer")

UNSAVED = "<Python object"
"""How `describe` begins the stand-in for a value that has no name to import it by."""


def import_module(name: str) -> ModuleType:
    """Imports from the installed packages or the working directory."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise OptionError(f"'{name}' is not a module name. Write it as in an import: 'my_env'.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        raise OptionError(
            f"No module '{name}' is installed or in the working directory ({os.getcwd()})."
        ) from None


def import_object(reference: str) -> Any:
    """Imports `module:name` or `module.name`."""
    module_name, _, path = reference.rpartition(":" if ":" in reference else ".")
    if not module_name:
        raise OptionError(f"'{reference}' names no module. Write it as 'my_module:{path}'.")
    found = import_module(module_name)
    for name in path.split("."):
        if not hasattr(found, name):
            raise OptionError(f"'{module_name}' has no '{path}'.{did_you_mean(name, dir(found))}")
        found = getattr(found, name)
    return found


def resolve(part: Part) -> Callable[..., Any]:
    """The callable that a part names, with its `init_args` bound."""
    if callable(part):
        return part
    if isinstance(part, str):
        part = {"class_path": part}
    function = import_object(part["class_path"])
    return functools.partial(function, **fit_arguments(function, part.get("init_args", {})))


def check_call(function: Callable[..., Any], what: str, /, *args: Any, **kwargs: Any) -> None:
    """Refuses arguments that do not fit, so that any later TypeError is the function's own."""
    if isinstance(function, functools.partial):
        args, kwargs = (*function.args, *args), function.keywords | kwargs
        function = function.func
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        unknown = [key for key in kwargs if key not in signature.parameters]
        hint = did_you_mean(unknown[0], signature.parameters) if unknown else ""
        name = getattr(function, "__name__", function)
        raise OptionError(f"{what} do not fit {name}: {error}.{hint}") from None


def fit_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """YAML has no tuples, so a list becomes one where the function asks for a tuple."""
    fitted = dict(arguments)
    parameters = functools.cache(lambda: inspect.signature(function).parameters)
    for name, value in arguments.items():
        if isinstance(value, list) and (parameter := parameters().get(name)):
            wanted = f"{parameter.annotation} {type(parameter.default)}".lower()
            if "tuple" in wanted and "list" not in wanted:
                fitted[name] = tuple(value)
    return fitted


def own_arguments(
    cls: type, args: tuple[Any, ...], kwargs: dict[str, Any], first: str
) -> dict[str, Any] | None:
    """If a user wrote the class's `__init__`, its arguments by name. `*args` is `first`."""
    init = cls.__init__  # type: ignore[misc]
    if init.__module__.startswith("rl_lightning."):
        return None
    parameters = list(inspect.signature(init).parameters.values())[1:]
    names = [first if each.kind is each.VAR_POSITIONAL else each.name for each in parameters]
    return dict(zip(names, args, strict=False)) | kwargs


def class_path(cls: type) -> str:
    """Our own classes go by their public names, which last."""
    is_ours = cls.__module__.startswith("rl_lightning.") and cls.__name__ in rl_lightning.__all__
    return f"rl_lightning.{cls.__name__}" if is_ours else str(describe(cls))


def describe_option(name: str, value: Any, is_part: bool = True) -> Any:
    if dataclasses.is_dataclass(value) and hasattr(value, "to_data"):  # A schedule.
        return value.to_data()
    return without_secrets(describe(value, is_part), name)


def identify(options: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each option whose description is not enough to tell it from another."""
    return {
        name: fingerprint(value)
        for name, value in options.items()
        if is_unsaved(describe_option(name, value))
    }


def describe(value: Any, is_part: bool = True) -> Any:
    """Plain data in place of `value`, fit for a config or a checkpoint.

    Only a part is imported again by its name. Among arguments, a name would stay text.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {describe(key, False): describe(item, False) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [describe(item, is_part) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if is_part and isinstance(value, functools.partial) and not value.args:
        return {"class_path": describe(value.func), "init_args": describe(value.keywords)}
    name = getattr(value, "__qualname__", "")
    if is_part and getattr(sys.modules.get(getattr(value, "__module__", "")), name, None) is value:
        return f"{value.__module__}:{name}"
    base = value if inspect.isclass(value) else getattr(value, "unwrapped", value)
    name = name or getattr(getattr(base, "spec", None), "id", "") or type(base).__name__
    return f"{UNSAVED} {name}>"


def is_unsaved(described: Any) -> bool:
    """Whether a described value holds something that only its own Python program can rebuild."""
    return any(mark in repr(described) for mark in (UNSAVED, "'__main__:"))
