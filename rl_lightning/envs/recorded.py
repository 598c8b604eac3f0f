"""A Minari dataset as an environment that plays its episodes back, so that it is read like one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from rl_lightning.envs.masks import MASK
from rl_lightning.envs.spaces import part_at, parts_of
from rl_lightning.errors import OptionError, require_extra


def open_dataset(name: str | os.PathLike[str]) -> Any:
    """By its folder, or by its id among those on this machine."""
    require_extra("minari", f"The dataset {name}", "minari")
    import minari

    folder = Path(name).expanduser().absolute()
    try:
        if folder.is_dir():
            return minari.MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)
        return minari.load_dataset(str(name))
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).partition(" Use download")[0]
        raise OptionError(
            f"demonstrations must be a Minari dataset on this machine, or a controller as "
            f"module:name, and '{name}' is neither: {cause}"
        ) from None


class RecordedEnv(gymnasium.Env[Any, Any]):
    """Each reset starts the next episode. Steps ignore their action, which `action` tells."""

    def __init__(self, dataset: Any, observation_space: Space[Any], action_space: Space[Any]):
        self.observation_space, self.action_space = observation_space, action_space
        self._other_bounds = _require_alike(
            "observation", dataset.observation_space, observation_space
        )
        for _, recorded, _ in _require_alike("action", dataset.action_space, action_space):
            if not isinstance(recorded, spaces.Box) or recorded.is_bounded():  # Other units.
                raise _misfit("action", dataset.action_space, action_space)
        self._episodes = (each for each in dataset.iterate_episodes() if len(each))

    def reset(self, **_: Any) -> Any:
        self._episode, self._step = next(self._episodes), 0
        # Many environments break their own bounds, so only data of another space are held to them.
        for path, recorded, own in self._other_bounds:
            rows = part_at(path, self._episode.observations)
            if isinstance(own, spaces.Box) and ((rows < own.low) | (rows > own.high)).any():
                raise _misfit("observation", recorded, own)
        return self._seen()

    def action(self, _: Any) -> Any:
        return _row(self._episode.actions, self._step)

    def step(self, action: Any) -> Any:
        episode, step = self._episode, self._step
        self._step += 1
        observation, info = self._seen()
        is_last = self._step == len(episode)
        terminated = is_last and episode.terminations[step]
        return observation, episode.rewards[step], terminated, is_last, info

    def _seen(self) -> tuple[Any, dict[str, Any]]:
        masks = (self._episode.infos or {}).get(MASK)
        info = {} if masks is None else {MASK: _row(masks, self._step)}
        return _row(self._episode.observations, self._step), info


def _row(rows: Any, index: int) -> Any:
    if isinstance(rows, Mapping):
        return {key: _row(part, index) for key, part in rows.items()}
    return tuple(_row(part, index) for part in rows) if isinstance(rows, tuple) else rows[index]


def _require_alike(what: str, recorded: Space[Any], own: Space[Any]) -> list[tuple[Any, Any, Any]]:
    """In kind and shape. Returns each path whose bounds differ, with both its spaces."""
    theirs, differing = dict(parts_of(recorded)), []
    for path, part in parts_of(own):
        other: Any = theirs.get(path)
        if type(other) is not type(part) or other.shape != part.shape:
            raise _misfit(what, recorded, own)
        is_box = isinstance(part, spaces.Box)
        if not (
            np.allclose([other.low, other.high], [part.low, part.high]) if is_box else other == part
        ):
            differing.append((path, other, part))
    return differing


def _misfit(what: str, recorded: Space[Any], own: Space[Any]) -> OptionError:
    return OptionError(
        f"The demonstrations have the {what} space {recorded}, but the environment, with its "
        f"wrappers, has {own}."
    )
