"""Demonstrations as steps like any others: those of a controller, or of a Minari dataset."""

import contextlib
import inspect
import math
import os
import re
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_lightning import user_code
from rl_lightning.envs.actions import join_action, split_actions
from rl_lightning.envs.batch import EnvBatch, LocalEnvs
from rl_lightning.envs.layout import MEMORY, Arrays
from rl_lightning.envs.recorded import RecordedEnv, open_dataset
from rl_lightning.envs.source import EnvSource
from rl_lightning.errors import OptionError
from rl_lightning.experience.collector import Collector, Episode, Step, evaluation_limit
from rl_lightning.memory import require_memory
from rl_lightning.policies.policy import Policy

_CODE = re.compile(r"[\w.]+:[\w.]+")
_COPIES = 3  # As steps, as rows, and in a replay.
_BYTES_OF_A_STEP = 1_500


class Demonstrations(NamedTuple):
    steps: list[Step]
    episodes: list[Episode]


def gather(
    given: Any, episodes: int, source: EnvSource, policy: Policy, seeds: np.random.Generator
) -> Demonstrations:
    """A controller plays `episodes` on an environment of its own. Of a dataset, all are taken."""
    if isinstance(given, dict) or (isinstance(given, str) and _CODE.fullmatch(given)):
        given = user_code.resolve(given)
    elif isinstance(given, str | os.PathLike):
        given = open_dataset(given)
    if inspect.isclass(getattr(given, "func", given)):
        user_code.check_call(given, "The init_args of demonstrations")
        given = given()
    if not hasattr(given, "iterate_episodes"):
        act = getattr(given, "act", given)
        user_code.check_call(act, "The arguments of a controller, one observation,", "observation")
        envs, limit = (
            source.open_for_evaluation(policy.layout, 1),
            evaluation_limit(0, source.time_limit),
        )
        return _play(given, envs, episodes, limit, policy, seeds)

    if not given.total_steps:
        raise OptionError("The dataset in demonstrations holds no steps.")
    _require_room(given.total_steps, policy)
    env = RecordedEnv(given, source.observation_space, source.action_space)
    lengths = given.storage.get_episode_metadata(given.episode_indices)
    count = sum(each["total_steps"] > 0 for each in lengths)
    return _play(env.action, LocalEnvs([env], policy.layout, {}), count, math.inf, policy, seeds)


def _play(
    controller: Any,
    envs: EnvBatch,
    episodes: int,
    limit: float,
    policy: Policy,
    seeds: np.random.Generator,
) -> Demonstrations:
    """Of a vector environment, only the first member counts."""
    layout, space, steps = policy.layout, policy.spec.action_space, list[Step]()
    collector = Collector(layout, envs.size, seeds, "demonstration")
    choose = getattr(controller, "act", controller)

    def act(inputs: Arrays) -> list[Any]:
        newest = layout.newest(inputs)
        mask = layout.mask(inputs | newest)
        parts = [(layout.restore(leaf, newest[leaf.name]), leaf.space) for leaf in layout.leaves]
        action = choose(layout.nest([split_actions(*part)[0] for part in parts]))
        try:
            row = join_action(action, space, None if mask is None else mask[0])
        except ValueError as problem:
            raise OptionError(
                f"Step {len(steps) + 1:,} of the demonstrations, in their episode "
                f"{len(collector.finished) + 1:,}, has {problem}"
            ) from None
        rows = row[None].repeat(envs.size, 0)
        return [policy.head.from_env(torch.tensor(rows)).numpy(), rows, inputs.get(MEMORY), None]

    with contextlib.closing(envs):
        collector.attach(envs)
        for _ in range(episodes):
            getattr(controller, "reset", bool)()  # One with a memory, such as an integral.
            steps += collector.play_episodes(1, act, limit)
            _require_room(len(steps), policy)
    return Demonstrations(steps, collector.finished)


def _require_room(steps: int, policy: Policy) -> None:
    size = steps * (_COPIES * policy.layout.row_bytes() + _BYTES_OF_A_STEP)
    require_memory(size, f"Learning from {steps:,} steps of demonstrations", "Use fewer episodes.")
