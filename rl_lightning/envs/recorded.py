"""A Minari dataset as an environment that plays its episodes back, so that it is read like one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium import Space

from rl_lightning.envs.masks import MASK
from rl_lightning.envs.spaces import dotted, parts_of
from rl_lightning.errors import OptionError, require_extra


def open_dataset(name: str | os.PathLike[str]) -> Any:
    """By its folder, or by its id among those on this machine."""
    require_extra("minari", f"The dataset {name}", "minari")
    import minari

    folder = Path(name).expanduser()
    try:
        if folder.is_dir():
            return minari.MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)
        return minari.load_dataset(str(name))
    except (OSError, ValueError, KeyError) as error:
        raise OptionError(
            f"demonstrations must be a Minari dataset on this machine, or a controller as "
            f"module:name, and '{name}' is neither. Minari says: {error}"
        ) from None


class RecordedEnv(gymnasium.Env[Any, Any]):
    """Each reset starts the next episode. Steps ignore their action, which `action` tells."""

    def __init__(self, dataset: Any, observation_space: Space[Any], action_space: Space[Any]):
        self.observation_space, self.action_space = observation_space, action_space
        _require_alike("observation", dataset.observation_space, observation_space)
        _require_alike("action", dataset.action_space, action_space)
        self._episodes = (each for each in dataset.iterate_episodes() if len(each))

    def reset(self, **_: Any) -> Any:
        self._episode, self._step = next(self._episodes), 0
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


def _require_alike(root: str, recorded: Space[Any], own: Space[Any]) -> None:
    """Bounds may differ. Each value is checked as it is read."""
    theirs, ours = (
        {dotted(root, path): (type(part), part.shape) for path, part in parts_of(space)}
        for space in (recorded, own)
    )
    if not ours.items() <= theirs.items():
        raise OptionError(
            f"The demonstrations have the {root} space {recorded}, but the environment, with its "
            f"wrappers, has {own}."
        )
