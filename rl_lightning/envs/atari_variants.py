"""One Atari game in a `mode` or `difficulty`, which ale-py's threaded games cannot set.

It answers as those do, with the same preprocessing done here.
"""

import importlib
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_lightning.errors import OptionError

VARIANT_SETTINGS = ("mode", "difficulty")
_EMULATOR_SETTINGS = (
    "game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode",
    "continuous", "continuous_action_threshold",
)  # fmt: skip


class Variant:
    def __init__(
        self,
        *,
        frameskip: int,
        img_height: int = 84,
        img_width: int = 84,
        grayscale: bool = True,
        maxpool: bool = True,
        noop_max: int = 30,
        **settings: Any,
    ) -> None:
        build = importlib.import_module("ale_py").AtariEnv
        emulator = {name: settings[name] for name in _EMULATOR_SETTINGS if name in settings}
        variant = {name: settings.get(name) for name in VARIANT_SETTINGS}
        plain = build(**emulator).ale
        for name, known in zip(
            variant, (plain.getAvailableModes(), plain.getAvailableDifficulties()), strict=True
        ):
            if variant[name] not in (None, *known):
                raise OptionError(f"{name} must be one of {known}, not {variant[name]!r}.")
        self._env = build(**emulator, **variant, frameskip=1, obs_type="ram")
        self.ale = self
        self.close = self._env.close
        self.single_action_space = self._env.action_space
        shape = (1, img_height, img_width, *(() if grayscale else (3,)))
        self.single_observation_space = spaces.Box(0, 255, shape, np.uint8)
        self._frameskip, self._pooled, self._noop_max = frameskip, 1 + maxpool, noop_max
        ale = self._env.ale
        self._screen = ale.getScreenGrayscale if grayscale else ale.getScreenRGB
        self._down, self._across = map(_averaging, ale.getScreenDims(), (img_height, img_width))

    def get_action_set(self) -> list[Any]:
        buttons = importlib.import_module("ale_py").Action
        return [getattr(buttons, name) for name in self._env.get_action_meanings()]

    def reset(self, seed: np.ndarray, options: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        self._env.reset(seed=None if seed[0] < 0 else int(seed[0]))
        for _ in range(self._env.np_random.integers(self._noop_max + 1)):
            self._env.ale.act(0)
        return self._frame([self._screen()]), {"lives": np.array([self._env.ale.lives()])}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        score, screens = 0.0, []
        for left in range(self._frameskip, 0, -1):
            _, reward, terminated, truncated, info = self._env.step(actions[0])
            score += reward
            if left <= self._pooled or terminated or truncated:
                screens.append(self._screen())
            if terminated or truncated:
                break
        infos = {name: np.array([value]) for name, value in info.items()}
        return self._frame(screens), np.array([score]), [terminated], [truncated], infos

    def _frame(self, screens: list[np.ndarray]) -> np.ndarray:
        channels = np.atleast_3d(np.max(screens, 0)).transpose(2, 0, 1)
        shrunk = (self._down @ channels.astype(np.float32) @ self._across.T).transpose(1, 2, 0)
        return shrunk.round().astype(np.uint8).reshape(1, *self.single_observation_space.shape)


def _averaging(size: int, new_size: int) -> np.ndarray:
    """`[new_size, size]`: the share of each new pixel that each old one covers."""
    edges, pixels = np.linspace(0, size, new_size + 1)[:, None], np.arange(size)
    overlaps = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return (overlaps.clip(0) * new_size / size).astype(np.float32)
