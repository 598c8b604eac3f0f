"""Action masks: where an environment keeps them, and their form as booleans."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.utils.env_checker import data_equivalence

from rl_lightning.envs.contract import BadOutput
from rl_lightning.envs.layers import is_stock, layers_of
from rl_lightning.envs.spaces import choice_counts
from rl_lightning.errors import EnvError

MASK = "action_mask"
MASK_ATTRIBUTE = "action_masks"


def read_mask(env: gymnasium.Env[Any, Any], info: Mapping[str, Any]) -> Any:
    """The actions that the environment allows now, or `None` if it does not say."""
    if MASK in info:
        return info[MASK]
    mask = env.get_wrapper_attr(MASK_ATTRIBUTE) if env.has_wrapper_attr(MASK_ATTRIBUTE) else None
    return mask() if callable(mask) else mask


def refuse_late_mask(index: int, action_space: Space[Any]) -> None:
    if choice_counts(action_space):
        raise BadOutput(index, f"an {MASK} in info, but reset() gave none. Give it there too.")


def refuse_renamed_actions(env: Any) -> None:
    """A mask from inside a wrapper that only translates actions is about other actions."""
    for layer in layers_of(env):
        is_translator = type(layer).step is gymnasium.ActionWrapper.step
        if hasattr(layer, MASK_ATTRIBUTE) or not (is_translator or is_stock(layer)):
            return
        if is_translator and not isinstance(layer, gymnasium.wrappers.StickyAction):
            actions = [layer.action_space.sample() for _ in range(20)]
            if not all(
                data_equivalence(np.array(layer.action(a)).tolist(), np.array(a).tolist())
                for a in actions
            ):
                raise EnvError(
                    f"{type(layer).__name__} changes the actions, but not their mask. Have it "
                    f"translate info['{MASK}'] too, or give it an {MASK_ATTRIBUTE}() of its own."
                )


def stack_masks(masks: Sequence[Any], size: int) -> np.ndarray:
    """Masks as `[rows, size]` booleans. `None` allows everything."""
    stacked = np.ones((len(masks), size), np.float32)
    for index, mask in enumerate(masks):
        if mask is not None:
            flat = join_parts(mask, rows=1)
            if flat.size != size:
                raise BadOutput(index, f"an action mask of {flat.size} entries, not {size}.")
            stacked[index] = flat
    return as_allowed(stacked)


def join_parts(mask: Any, rows: int) -> np.ndarray:
    """`[rows, choices]`. Gymnasium nests a mask like its space, with `None` for a `Box`."""
    if isinstance(mask, Mapping):
        mask = tuple(mask[key] for key in sorted(mask, key=str))
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        return np.hstack([join_parts(part, rows) for part in mask if part is not None])
    return np.asarray(mask).reshape(rows, -1)


def as_allowed(masks: np.ndarray) -> np.ndarray:
    allowed: np.ndarray = masks == 1
    if np.count_nonzero(masks) != np.count_nonzero(allowed):
        index = int(np.argwhere(masks != allowed)[0, 0])
        raise BadOutput(index, "an action mask with values other than 1 (allowed) and 0.")
    return allowed


def rows_without_choice(masks: np.ndarray, groups: Sequence[int]) -> np.ndarray:
    """Marks the rows whose mask leaves some component of the action with no value to take."""
    starts = np.cumsum([0, *groups[:-1]]) if len(groups) > 1 else [0]
    return np.asarray(~np.logical_or.reduceat(masks, starts, axis=1).all(axis=1))
