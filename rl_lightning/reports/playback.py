"""A policy at play in one environment that can be looked at."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rl_lightning import seeding, user_code
from rl_lightning.checkpoints.file import PathLike, read_with_paths
from rl_lightning.checkpoints.policy import policy_in
from rl_lightning.checkpoints.trust import code_in_options, refuse_untrusted
from rl_lightning.envs import factory
from rl_lightning.envs.batch import LocalEnvs
from rl_lightning.envs.layout import Arrays, Layout
from rl_lightning.errors import CheckpointError, EnvError, OptionError
from rl_lightning.experience.actor import Actor, evaluating
from rl_lightning.experience.collector import Collector, Episode, evaluation_limit
from rl_lightning.policies.policy import Policy
from rl_lightning.redaction import require_nothing_withheld

_CANNOT_RENDER = (
    "The environment gives no pictures. Let it take render_mode='rgb_array', keep that as "
    "self.render_mode, and return a uint8 array [height, width, 3] from render()."
)


class Playback:
    """`options` are a module's. Like evaluation, it plays in `eval_env` if there is one."""

    def __init__(self, policy: Policy, options: Mapping[str, Any], *, render: bool) -> None:
        self.policy = policy
        self.options = options
        self.finished: list[Episode] = []
        """The episodes of the latest `play`, as they end."""
        self.env = _build(*factory.evaluated_on(options), options["wrappers"], render)
        try:
            self._check(render)
        except EnvError:
            self.close()
            raise

    def _check(self, render: bool) -> None:
        policy = self.policy
        if not isinstance(self.env, gymnasium.Env):
            raise EnvError("A vector environment cannot be watched. Give env a single one.")
        if render and self.env.render_mode != "rgb_array":
            raise EnvError(_CANNOT_RENDER)
        shapes = Layout(self.env.observation_space).shapes
        if shapes != policy.layout.shapes or self.env.action_space != policy.spec.action_space:
            raise EnvError(
                f"The policy is for {policy.spec.observation_space} and {policy.spec.action_space}"
                f", but the environment has {self.env.observation_space} and "
                f"{self.env.action_space}."
            )

    @classmethod
    def of_checkpoint(
        cls,
        path: PathLike,
        trust: bool,
        env: Any,
        env_kwargs: Mapping[str, Any] | None,
        *,
        render: bool,
    ) -> "Playback":
        """`env` replaces the saved one, and `env_kwargs` amend the saved ones."""
        if not isinstance(env_kwargs, Mapping | None):
            raise OptionError(f"env_kwargs must map names to values, not {env_kwargs!r}.")
        checkpoint = read_with_paths(path)
        options = dict(checkpoint["hyper_parameters"])
        saved = None if env is not None else options["eval_env"] or options["env"]
        needed = {"env": saved, "wrappers": options["wrappers"]}
        if not trust:
            refuse_untrusted(code_in_options({**needed, "encoder": options["encoder"]}), path)
        _require_saved(needed, path)
        if env is not None:
            options.update(env=env, eval_env=None)
        options["eval_env_kwargs"] = {**options["eval_env_kwargs"], **(env_kwargs or {})}
        _require_saved({"env_kwargs": factory.evaluated_on(options)[1]}, path)
        return cls(policy_in(checkpoint, path, trust), options, render=render)

    @property
    def frames_per_second(self) -> float:
        return self.env.metadata.get("render_fps") or 30

    def play(
        self,
        episodes: int,
        source: np.random.Generator,
        look: Callable[[Arrays], None],
        *,
        greedy: bool | None = None,
        max_steps: int | None = None,
    ) -> None:
        """Calls `look` with the policy's inputs in every state, each episode's last included."""
        seeding.seed_host_globals(source)
        greedy = self.options["eval_deterministic"] if greedy is None else greedy
        time_limit = getattr(self.env.spec, "max_episode_steps", None)
        limit = evaluation_limit(max_steps or self.options["max_eval_episode_steps"], time_limit)
        choose = evaluating(Actor(self.policy, 1), None if greedy else source)

        def act(inputs: Arrays) -> Any:
            look(inputs)
            return choose(inputs)

        collector = Collector(self.policy.layout, 1, source, "playback")
        self.finished = collector.finished
        collector.attach(LocalEnvs([self.env], self.policy.layout, {}))
        for step in collector.play_episodes(episodes, act, limit):
            if step.endings:
                look(step.next_observations)

    def picture(self) -> np.ndarray:
        try:
            picture = np.asarray(self.env.render())
        except gymnasium.error.DependencyNotInstalled as error:
            raise EnvError(f"The environment cannot draw itself: {error}") from None
        except Exception as error:
            if not hasattr(self.env.unwrapped, "mujoco_renderer"):
                raise
            raise EnvError(
                f"MuJoCo cannot draw ({error}). Without a display, install EGL or OSMesa, and set "
                "MUJOCO_GL to egl or osmesa."
            ) from None
        if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] not in (3, 4):
            raise EnvError(f"{_CANNOT_RENDER} It returned {picture.dtype} {list(picture.shape)}.")
        return np.ascontiguousarray(picture[..., :3])

    def close(self) -> None:
        self.env.close()


def _require_saved(options: Mapping[str, Any], path: PathLike) -> None:
    require_nothing_withheld(options, "model")
    for name, value in options.items():
        if user_code.UNSAVED in repr(value):
            raise CheckpointError(
                f"The run behind {path} had {name}={value}, which a file cannot hold. Name the "
                "environment again, as env or --model.env."
            )


def _build(env: Any, kwargs: Mapping[str, Any], wrappers: Sequence[Any], render: bool) -> Any:
    create = None
    if render:
        with contextlib.suppress(OptionError):  # It takes no render_mode, but may have a fixed one.
            create = factory.env_creator(env, {**kwargs, "render_mode": "rgb_array"})
    create, wrap = create or factory.env_creator(env, kwargs), factory.resolve_wrappers(wrappers)
    return factory.wrapped(create(), wrap)[0]
