"""Which of the quicker ways to run its programs a run takes."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch

from rl_lightning.experience.actor import Actor
from rl_lightning.training import compiler, cuda_graphs, inductor
from rl_lightning.training.constants import Constants
from rl_lightning.training.programs import Program, Runner, Uncompilable, program_over

Setting = Literal["auto"] | bool
Method = Literal["compiled", "traced", "captured"]

_DEVICES = ("cpu", "cuda")

# Rough costs in seconds. They are constants, not measurements, so that a seed gives one result.
_COSTS = {"compiled": 5.0, "traced": 0.7, "captured": 0.1}
_SAVED_PER_UPDATE = 1e-3
_SAVED_PER_ACTION = 4e-5

CALLS_WORTH_A_TRACE = 400
"""Of an actor. Tracing it costs about what it then saves on this many."""
CALLS_WORTH_A_FIRST_TRACE = 800
"""A process's first trace also sets the tracer up."""

_SMALL_UPDATE = 3e7
"""Up to this many rows times weights, an update is mostly overhead, and one thread is quickest."""


class Workload(NamedTuple):
    """The work that a run's settings plan."""

    updates: float
    actor_calls: float
    rows: int
    """In one update; a typical figure if `rows_vary`."""
    rows_vary: bool = False


def is_small(policy: Any, workload: Workload) -> bool:
    weights = sum(weight.numel() for weight in policy.parameters())
    return not policy.encoder.is_deep and weights * workload.rows <= _SMALL_UPDATE


def require_device(device: torch.device) -> None:
    if device.type not in _DEVICES:
        raise Uncompilable("only the CPU and CUDA have a compiled path")


def choose_method(setting: Setting, policy: Any, workload: Workload) -> Method | None:
    """Raises `Uncompilable` if `setting` asks for what the device cannot give."""
    if setting is False:
        return None
    methods: list[Method] = ["captured"] if policy.device.type == "cuda" else ["compiled", "traced"]
    if setting is True:
        require_device(policy.device)
        return methods[0]
    if policy.device.type not in _DEVICES:
        return None
    if policy.encoder.is_deep and "compiled" in methods:  # The convolutions take all the time.
        methods.remove("compiled")
    saved = workload.updates * _SAVED_PER_UPDATE + workload.actor_calls * _SAVED_PER_ACTION
    return next((method for method in methods if saved > _COSTS[method]), None)


def accelerate(programs: Mapping[str, Program], method: Method) -> dict[str, Runner | Uncompilable]:
    """For each program, its runner, or the reason that it has none."""
    if method == "compiled":
        return compiler.compile_programs(programs)
    results: dict[str, Runner | Uncompilable] = {}
    for name, program in programs.items():
        try:
            results[name] = (inductor.trace if method == "traced" else cuda_graphs.capture)(program)
        except Exception as error:  # Users' code can fail to trace in any way, yet run eagerly.
            results[name] = Uncompilable.from_error(error)
    return results


def acting_program(actor: Actor) -> Program:
    return program_over(actor.policy, actor.choose_into, actor.allocate_buffers())


def quicken(actor: Actor) -> None:
    """Without a build, with the same results to the last bit, and only for our own networks."""
    if actor.policy.device.type not in _DEVICES or Constants(actor.policy).has_users_code:
        return
    method: Method = "captured" if actor.policy.device.type == "cuda" else "traced"
    with torch.autocast(actor.policy.device.type, enabled=False):
        (runner,) = accelerate({"": acting_program(actor)}, method).values()
    if not isinstance(runner, Uncompilable):
        actor.runner = runner
