"""Atari games in the standard set-up, on ale-py's own preprocessing and threads.

That set-up is no-op starts, fire on reset, a skip of 4 frames with max-pooling, and 84x84 grey.
Stacking frames, clipping rewards and lost lives are left to us: ale-py's own would lose the true
score, and store each frame four times.
"""

import importlib
import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rl_lightning import user_code
from rl_lightning.envs.batch import Ending, EnvBatch, Outcome
from rl_lightning.envs.layout import Arrays
from rl_lightning.errors import OptionError, missing_extra, require_count

LEARNING_DEFAULTS = {"frame_stack": 4, "clip_rewards": True, "terminal_on_life_loss": True}

STEPS_PER_SEED = 10_000
"""Seeding reloads the cartridge, which takes as long as 300 steps. A resume replays these steps."""

_OURS_TO_SET = {
    "stack_num": 1,
    "reward_clipping": False,
    "episodic_life": False,
    "life_loss_info": False,
    "autoreset_mode": "NextStep",
    "batch_size": 0,
}
_WHOLE_SCREEN = {"grayscale": False, "img_height": 210, "img_width": 160}


def find_spec(env: Any) -> EnvSpec | None:
    """The registration of an Atari id. Anything else gives `None`."""
    if not isinstance(env, str):
        return None
    name = env.removeprefix("ale_py:")
    is_certain = name.startswith("ALE/") or "NoFrameskip-" in name
    if name not in gymnasium.registry and (is_certain or re.fullmatch(r"[A-Za-z]+-v[04]", name)):
        if importlib.util.find_spec("ale_py") is not None:
            importlib.import_module("ale_py")
        elif is_certain:
            raise missing_extra(name, "atari")
    spec = gymnasium.registry.get(name)
    return spec if spec is not None and str(spec.entry_point).startswith("ale_py.") else None


def game_settings(spec: EnvSpec, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The id's own game and stickiness. Its frame skip is replaced, so that none comes on top."""
    if ours := kwargs.keys() & _OURS_TO_SET.keys():
        raise OptionError(
            f"env_kwargs cannot set {', '.join(sorted(ours))}. Use the options "
            f"{', '.join(LEARNING_DEFAULTS)}."
        )
    settings = {**spec.kwargs, "frameskip": 4, **kwargs, **_OURS_TO_SET}
    for name in settings.keys() & {"frameskip", "img_height", "img_width"}:
        require_count(name, settings[name], most=1000)  # ale-py would hang on a 0.
    if (steps := settings.pop("max_episode_steps", None)) is not None:
        require_count("max_episode_steps", steps, most=10**6)
        settings["max_num_frames_per_episode"] = steps * settings["frameskip"]
    user_code.check_call(_games_class(), "env_kwargs", num_envs=1, **settings)
    return settings


class AtariGame(gymnasium.Env[np.ndarray, Any]):
    """One game as a plain environment, for wrappers, workers and recordings."""

    def __init__(self, settings: Mapping[str, Any], render_mode: str | None = None) -> None:
        settings = {**settings, "num_envs": 1, "num_threads": 1}
        self._games = _games_class()(**settings)
        shape = self._games.single_observation_space.shape[1:]
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = self._games.single_action_space
        steps = settings["max_num_frames_per_episode"] // settings["frameskip"]
        self.spec = EnvSpec(settings["game"], max_episode_steps=steps)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 60 / settings["frameskip"]}
        self.render_mode = render_mode
        # ale-py keeps the whole screen to itself, so a twin plays the same game unshrunk.
        self._twin = _games_class()(**settings | _WHOLE_SCREEN) if render_mode else None
        self._screen: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        if self._twin is not None:
            if seed is None and self._screen is None:
                seed = int(self.np_random.integers(2**31))
            self._screen = self._twin.reset(seed=seed)[0][0, 0]
        frames, infos = self._games.reset(seed=seed)
        return frames[0, 0], {name: values[0] for name, values in infos.items()}

    def step(self, action: Any) -> Any:
        if self._twin is not None:
            self._screen = self._twin.step(np.array([action]))[0][0, 0]
        frames, rewards, terminated, truncated, infos = self._games.step(np.array([action]))
        info = {name: values[0] for name, values in infos.items()}
        return frames[0, 0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        return self._screen


class AtariEnvs(EnvBatch):
    """Several games on as many threads as there are cores. Each plays as an `AtariGame` would."""

    can_pause = False

    def __init__(self, settings: Mapping[str, Any], info_keys: Sequence[str], size: int) -> None:
        self.size = size
        threads = min(size, os.cpu_count() or 1)
        self._games = _games_class()(num_envs=size, **{"num_threads": threads, **settings})
        self._info_keys = info_keys
        self._lives = np.zeros(size, np.int32)

    def reset(self, indices: Sequence[int], seeds: Sequence[int | None]) -> Arrays:
        chosen = np.isin(np.arange(self.size), indices)
        options = None if chosen.all() else {"reset_mask": chosen}
        numbers = np.array([-1 if seed is None else seed for seed in seeds])  # -1 keeps the stream.
        frames, infos = self._games.reset(seed=numbers, options=options)
        self._lives = infos["lives"]
        return {"observation": frames[chosen, 0]}

    def step(self, actions: np.ndarray, active: Sequence[int]) -> Outcome:
        frames, rewards, terminated, truncated, infos = self._games.step(actions)
        before, self._lives = self._lives, infos["lives"]
        endings = {
            index: Ending(
                bool(terminated[index]),
                {key: float(infos[key][index]) for key in self._info_keys if key in infos},
            )
            for index in active
            if terminated[index] or truncated[index]
        }
        lives_lost = [index for index in active if self._lives[index] < before[index]]
        scores = rewards.astype(float).tolist()
        return Outcome({"observation": frames[:, 0]}, scores, endings, active, lives_lost)

    def close(self) -> None:
        self._games.close()


def _games_class() -> Any:
    ale_py = importlib.import_module("ale_py")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    # With metadata of its own, since ale-py writes to that which all vector environments share.
    return type("AtariVectorEnv", (ale_py.AtariVectorEnv,), {"metadata": {}})
