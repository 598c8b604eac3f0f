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
from rl_lightning.envs.atari_variants import VARIANT_SETTINGS, Variant
from rl_lightning.envs.batch import Ending, EnvBatch, Members, Outcome
from rl_lightning.envs.info import InfoKeys, InfoTally
from rl_lightning.envs.layers import Call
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
_SERVING_STEPS = 2  # With sticky actions, a game can miss the first.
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
    variant = {name: settings.pop(name, None) for name in VARIANT_SETTINGS}
    user_code.check_call(_games_class(), "env_kwargs", num_envs=1, **settings)
    return settings | {name: value for name, value in variant.items() if value is not None}


def has_threads(settings: Mapping[str, Any]) -> bool:
    return not settings.keys() & VARIANT_SETTINGS


class _Games:
    """ale-py's games, which also serve each life, or a greedy policy could wait for ever.

    A game on a thread cannot take a step by itself, so fire replaces the life's first actions.
    """

    def __init__(self, size: int, settings: Mapping[str, Any]) -> None:
        self._games = (_games_class() if has_threads(settings) else Variant)(
            num_envs=size, **settings
        )
        self.frame_shape = self._games.single_observation_space.shape[1:]
        self.action_space = self._games.single_action_space
        self.close = self._games.close
        self._lives, self._serving = np.zeros((2, size), int)
        buttons = [action.name for action in self._games.ale.get_action_set()]
        serves = settings.get("use_fire_reset", True) and not settings.get("continuous")
        self._fire = buttons.index("FIRE") if serves and "FIRE" in buttons else None

    def reset(self, chosen: np.ndarray, seeds: Sequence[int | None]) -> tuple[np.ndarray, Any]:
        options = None if chosen.all() else {"reset_mask": chosen}
        numbers = np.array([-1 if seed is None else seed for seed in seeds])  # -1 keeps the stream.
        frames, infos = self._games.reset(seed=numbers, options=options)
        self._lives = infos["lives"]
        self._serving[chosen] = _SERVING_STEPS * (self._lives[chosen] > 0)
        return frames[:, 0], infos

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        """What a vector environment gives, and which games have lost a life."""
        if self._fire is not None:
            actions = np.where(self._serving > 0, self._fire, actions)
        frames, *rest, infos = self._games.step(actions)
        lost, self._lives = infos["lives"] < self._lives, infos["lives"]
        self._serving = np.where(lost, _SERVING_STEPS, self._serving - 1)
        return frames[:, 0], *rest, infos, lost


class AtariGame(gymnasium.Env[np.ndarray, Any]):
    """One game as a plain environment, for wrappers, workers and recordings."""

    def __init__(self, settings: Mapping[str, Any], render_mode: str | None = None) -> None:
        settings = {**settings, "num_threads": 1}
        self._games = _Games(1, settings)
        self.observation_space = gymnasium.spaces.Box(0, 255, self._games.frame_shape, np.uint8)
        self.action_space = self._games.action_space
        steps = settings["max_num_frames_per_episode"] // settings["frameskip"]
        self.spec = EnvSpec(settings["game"], max_episode_steps=steps)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 60 / settings["frameskip"]}
        self.render_mode = render_mode
        # ale-py keeps the whole screen to itself, so a twin plays the same game unshrunk.
        self._twin = _Games(1, settings | _WHOLE_SCREEN) if render_mode else None
        self._screen: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        if self._twin is not None:
            if seed is None and self._screen is None:
                seed = int(self.np_random.integers(2**31))
            self._screen = self._twin.reset(np.ones(1, bool), [seed])[0][0]
        frames, infos = self._games.reset(np.ones(1, bool), [seed])
        return frames[0], _info_of(infos, 0)

    def step(self, action: Any) -> Any:
        if self._twin is not None:
            self._screen = self._twin.step(np.array([action]))[0][0]
        frames, rewards, terminated, truncated, infos, _ = self._games.step(np.array([action]))
        info = _info_of(infos, 0)
        return frames[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        return self._screen


class AtariEnvs(EnvBatch):
    """Several games on as many threads as there are cores. Each plays as an `AtariGame` would."""

    can_pause = False

    def __init__(self, settings: Mapping[str, Any], info_keys: InfoKeys, size: int) -> None:
        self.size = size
        self._games = _Games(size, {"num_threads": min(size, os.cpu_count() or 1), **settings})
        self._tally = InfoTally(info_keys, size)

    def reset(self, indices: Sequence[int], seeds: Sequence[int | None]) -> Arrays:
        chosen = np.isin(np.arange(self.size), indices)
        for index in indices:
            self._tally.restart(index)
        return {"observation": self._games.reset(chosen, seeds)[0][chosen]}

    def step(self, actions: np.ndarray, active: Members) -> Outcome:
        frames, rewards, terminated, truncated, infos, lost = self._games.step(actions)
        for index in active if self._tally.gathered else ():
            self._tally.add(index, _info_of(infos, index))
        endings = {
            index: Ending(
                bool(terminated[index]), self._tally.report(index, _info_of(infos, index))
            )
            for index in active
            if terminated[index] or truncated[index]
        }
        lives_lost = [index for index in active if lost[index]]
        return Outcome({"observation": frames}, rewards.astype(float), endings, active, lives_lost)

    def apply(self, call: Call, indices: Sequence[int]) -> list[Any]:
        raise OptionError(f"Atari games have no '{call.name}'. Give them a wrapper that has.")

    def close(self) -> None:
        self._games.close()


def _info_of(infos: Mapping[str, Any], index: int) -> dict[str, Any]:
    return {name: values[index] for name, values in infos.items()}


def _games_class() -> Any:
    ale_py = importlib.import_module("ale_py")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    # With metadata of its own, since ale-py writes to that which all vector environments share.
    return type("AtariVectorEnv", (ale_py.AtariVectorEnv,), {"metadata": {}})
