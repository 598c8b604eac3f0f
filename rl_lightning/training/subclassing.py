"""Lets a module be subclassed like any LightningModule, with no rules to remember."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_ESSENTIAL_HOOKS = ("configure_callbacks", "on_save_checkpoint", "on_load_checkpoint")


def keep_essential_hooks(subclass: type, base: type) -> None:
    """Lightning's hooks are usually overridden without `super()`, but a run needs these of `base`.

    They do nothing when called a second time.
    """
    for name in _ESSENTIAL_HOOKS:
        if (hook := getattr(subclass, name)) is not vars(base)[name]:  # Its own, or a mixin's.
            setattr(subclass, name, _preceded(hook, vars(base)[name]))


def own_arguments(
    cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """If a user wrote the class's `__init__`, its arguments by name.

    Such a class may fix or derive options, so only these can build it again.
    """
    init = cls.__init__  # type: ignore[misc]
    if init.__module__.startswith("rl_lightning."):
        return None
    parameters = list(inspect.signature(init).parameters.values())[1:]
    # What `*args` passes on can only be the environment.
    names = ["env" if each.kind is each.VAR_POSITIONAL else each.name for each in parameters]
    return dict(zip(names, args, strict=False)) | kwargs


def _preceded(hook: Callable[..., Any], first: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def both(*arguments: Any) -> Any:
        first(*arguments)
        return hook(*arguments)

    return both
