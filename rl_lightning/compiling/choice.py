"""Which of the quicker ways to run its programs a run takes."""

import os
import shutil
import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from rl_lightning.compiling.programs import Program, Runner, Uncompilable

Setting = Literal["auto"] | bool
Method = Literal["compiled", "traced", "captured"]

WITHOUT_A_BUILD: dict[str, Method] = {"cpu": "traced", "cuda": "captured"}
"""For each device that has quick forms at all."""

# Rough costs in seconds. They are constants, not measurements, so that a seed gives one result.
# A build's is shared among the few runs that will use it.
_COSTS = {"compiled": 2.5, "traced": 0.7, "captured": 0.1}
_SAVED_PER_UPDATE = 1e-3
_SAVED_PER_ACTION = 4e-5
_SAVED_PER_ROW = 1e-6  # Of an update.
_SAVED_PER_ROW_ACTED_ON = 3e-7


class Workload(NamedTuple):
    """The work that a run's settings plan."""

    updates: float
    actor_calls: float
    rows: int
    """In one update; a typical figure if `rows_vary`."""
    rows_vary: bool = False


def choose_method(
    setting: Setting, device: torch.device, workload: Workload, n_envs: int, *, is_deep: bool
) -> Method | None:
    """In a deep network the convolutions take all the time, so a build gains nothing."""
    if setting is False or device.type not in WITHOUT_A_BUILD:
        return None
    methods = [WITHOUT_A_BUILD[device.type]]
    if device.type == "cpu" and (setting is True or not is_deep):
        methods.insert(0, "compiled")
    saved = workload.updates * (_SAVED_PER_UPDATE + workload.rows * _SAVED_PER_ROW)
    saved += workload.actor_calls * (_SAVED_PER_ACTION + n_envs * _SAVED_PER_ROW_ACTED_ON)
    return next((each for each in methods if setting is True or saved > _COSTS[each]), None)


def missing_compiler() -> str | None:
    """Asked even when the cache would serve, so that the cache never changes a result."""
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", usual)
    return None if shutil.which(compiler) else compiler


def accelerate(programs: Sequence[Program], method: Method) -> list[Runner | Uncompilable]:
    """For each program, its runner, or the reason that it has none."""
    try:  # They rest on torch's private names, and a missing one must cost only speed.
        from rl_lightning.compiling import builds, cuda_graphs, inductor
    except (ImportError, AttributeError) as error:
        return [Uncompilable.from_error(error)] * len(programs)
    if method == "compiled":
        return builds.compile_programs(programs)
    results: list[Runner | Uncompilable] = []
    for program in programs:
        try:
            results.append((inductor.trace if method == "traced" else cuda_graphs.capture)(program))
        except Exception as error:  # Users' code can fail to trace in any way, yet run eagerly.
            results.append(Uncompilable.from_error(error))
    return results
