"""The hooks that any callback may define beside Lightning's. One that none defines costs nothing.

on_steps_collected(trainer, pl_module)
on_episode_end(trainer, pl_module, episode)
on_update_end(trainer, pl_module, update)
"""

import functools
from collections.abc import Callable
from typing import Any

from lightning import LightningModule

from rl_lightning.compiling.quick import Watch
from rl_lightning.envs.layers import is_stock


def listeners(
    hook: str, trainer: Any, pl_module: LightningModule, watch: Watch
) -> list[Callable[..., None]]:
    """After a hook of the user's, the quick paths check themselves."""
    found = [callback for callback in trainer.callbacks if hasattr(callback, hook)]
    calls = [functools.partial(getattr(callback, hook), trainer, pl_module) for callback in found]
    if hasattr(pl_module, hook):  # It goes without the first two arguments.
        found, calls = [*found, pl_module], [*calls, getattr(pl_module, hook)]
    return [*calls, *([] if all(map(is_stock, found)) else [lambda *_: watch.touch()])]
