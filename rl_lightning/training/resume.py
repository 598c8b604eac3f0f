"""A run into a checkpoint and back, and the checks that a checkpoint fits a module."""

import dataclasses
import itertools
import json
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_lightning import user_code
from rl_lightning.checkpoints import file
from rl_lightning.checkpoints.file import SECTION, PathLike
from rl_lightning.checkpoints.policy import describe_policy, policy_weights
from rl_lightning.checkpoints.trust import ALGORITHMS
from rl_lightning.errors import CheckpointError
from rl_lightning.policies.policy import NETWORK_OPTIONS, is_origin
from rl_lightning.redaction import LOCAL_PATH, without_paths, without_secrets
from rl_lightning.training.saving import ATTACHMENTS

if TYPE_CHECKING:
    from rl_lightning.algorithms.base import RLModule

Checkpoint = dict[str, Any]
Changes = dict[str, tuple[Any, Any]]
"""For each name, the saved and the present value."""

_NETWORK_FIELDS = (*NETWORK_OPTIONS, "dueling", "noisy", "n_quantiles", "critic", "memory_size")
_SCORING_OPTIONS = ("eval_env", "eval_env_kwargs", "eval_deterministic", "max_eval_episode_steps")


def class_path(module: "RLModule") -> str:
    kind = type(module)
    if kind.__module__.startswith("rl_lightning.") and kind.__name__ in ALGORITHMS:
        return f"rl_lightning.{kind.__name__}"
    return str(user_code.describe(kind))


def run_config(module: "RLModule") -> dict[str, Any]:
    """A config with which `fit` repeats the run."""
    model = {
        "class_path": class_path(module),
        "init_args": module.plain_options if module.own_arguments is None else module.own_arguments,
    }
    return {**without_secrets(module.run_state.settings), "model": model}


def add_run(module: "RLModule", checkpoint: Checkpoint) -> None:
    """Every rank must call this, since each has environments and a replay of its own."""
    if SECTION in checkpoint:
        return
    state = module.run_state
    checkpoint["hyper_parameters"] = module.plain_options
    section = checkpoint[SECTION] = {
        "format_version": file.FORMAT_VERSION,
        "class_path": class_path(module),
        "own_arguments": module.own_arguments,
        "algorithm": algorithm_of(module),
        "run_id": state.run_id,
        "folder": state.folder and str(state.folder),
        "settings": without_secrets(state.settings),
        "policy": describe_policy(module.policy),
        "progress": dataclasses.asdict(state.progress),
    }
    if "optimizer_states" not in checkpoint:  # Only a policy: the file that people share.
        section.update(
            folder=None, settings={"seed_everything": state.settings.get("seed_everything")}
        )
        checkpoint[SECTION] = without_paths(section)
        checkpoint["hyper_parameters"] = without_paths(module.plain_options)
        for options in (checkpoint["hyper_parameters"], checkpoint[SECTION]["own_arguments"] or {}):
            if options.get("init_from"):
                options["init_from"] = None
    if "optimizer_states" not in checkpoint or not state.is_resumable:
        return
    section["resume"] = {
        "seed": state.seed,
        "curves": state.curves.pending(),
        "ranks": state.ranks.gather(state.own_state(module.device)),
    }
    if state.replay is not None:
        checkpoint[ATTACHMENTS] = _replay_attachments(module, state.replay.filled())


def restore_run(module: "RLModule", checkpoint: Checkpoint, path: PathLike) -> dict[str, Any]:
    """Returns the saved state of this rank's global generators."""
    state, section = module.run_state, checkpoint[SECTION]
    own = section["resume"]["ranks"][state.ranks.index]
    vars(state.progress).update(section["progress"])
    state.seed = section["resume"]["seed"]
    state.curves.restore(section["resume"]["curves"])
    state.load_own_state(own)
    if state.replay is not None:
        state.replay.load(
            own["replay"],
            lambda number, into: file.read_attachment(
                path, f"rank{state.ranks.index}/{number}", into
            ),
        )
    return own["generators"]


def load_weights_and_counters(module: "RLModule", checkpoint: Checkpoint, path: PathLike) -> None:
    check_same_network(module, checkpoint, path)
    module.load_state_dict(checkpoint["state_dict"])
    vars(module.progress).update(checkpoint[SECTION]["progress"])


def arguments_not_given(
    checkpoint: Checkpoint, given: Container[str], path: PathLike
) -> dict[str, Any]:
    """What builds the saved module again, without what the caller has replaced."""
    arguments = checkpoint[SECTION]["own_arguments"]
    if arguments is None:
        arguments = checkpoint["hyper_parameters"]
    saved = {key: value for key, value in arguments.items() if key not in given}
    for name, value in saved.items():
        if user_code.UNSAVED in repr(value):
            raise CheckpointError(
                f"The run behind {path} had {name}={value}, which a file cannot hold. Give {name} "
                "again."
            )
    return saved


def changed_options(module: "RLModule", checkpoint: Checkpoint) -> Changes:
    return _differences(checkpoint["hyper_parameters"], module.plain_options)


def scores_differently(changes: Changes) -> bool:
    """Whether evaluations after these changes cannot be compared with those before."""
    return bool(_certain(changes, _SCORING_OPTIONS))


def check_resumable(module: "RLModule", checkpoint: Checkpoint, path: PathLike) -> None:
    section = checkpoint[SECTION]
    if "resume" not in section:
        raise CheckpointError(
            f"{path} holds only a policy, as best.ckpt does, so training cannot go on from it. "
            "Resume from last.ckpt, or start a new run from these weights with init_from."
        )
    _check_algorithm(module, checkpoint, path)
    _check_statistics(module, checkpoint, path)
    saved_ranks, ranks = len(section["resume"]["ranks"]), module.trainer.world_size
    if saved_ranks != ranks:
        raise CheckpointError(
            f"{path} was written by {saved_ranks} rank(s), each with environments of its own, so "
            f"{ranks} cannot resume it. Use the same number of devices, or start a new run from "
            "its weights with init_from."
        )
    if fixed := _certain(changed_options(module, checkpoint), module.options.fixed_on_resume):
        raise CheckpointError(f"A resumed run cannot change {_listed(fixed)}.")
    spaces = ("observation_space", "action_space", "masked")
    saved_spec, spec = section["policy"]["spec"], module.policy.spec.to_data()
    if any(saved_spec[name] != spec[name] for name in spaces):
        raise CheckpointError(f"The environment's spaces or masks have changed since {path}.")


def check_same_network(module: "RLModule", checkpoint: Checkpoint, path: PathLike) -> None:
    """Whether the saved policy's weights mean the same in the module's policy."""
    saved, own = checkpoint[SECTION]["policy"], describe_policy(module.policy)
    if saved["kind"] != own["kind"]:
        _check_algorithm(module, checkpoint, path)
    _check_statistics(module, checkpoint, path)
    if changes := _certain(_differences(saved["spec"], own["spec"]), _NETWORK_FIELDS):
        raise CheckpointError(f"The weights in {path} do not allow a change of {_listed(changes)}.")
    saved_shapes, shapes = (
        {name: tensor.shape for name, tensor in weights.items() if not is_origin(name)}
        for weights in (policy_weights(checkpoint), module.policy.state_dict())
    )
    if saved_shapes != shapes:
        raise CheckpointError(
            f"The weights in {path} are for other spaces or another encoder than this module's."
        )


def algorithm_of(module: "RLModule") -> str:
    return next(kind.__name__ for kind in type(module).__mro__[::-1] if kind.__name__ in ALGORITHMS)


def _check_algorithm(module: "RLModule", checkpoint: Checkpoint, path: PathLike) -> None:
    if (saved := checkpoint[SECTION]["algorithm"]) != algorithm_of(module):
        raise CheckpointError(f"{path} comes from a {saved}, not a {algorithm_of(module)}.")


def _check_statistics(module: "RLModule", checkpoint: Checkpoint, path: PathLike) -> None:
    is_wrapped = "normalize_observations" in module.env_source.normalizations
    if is_wrapped and checkpoint[SECTION]["format_version"] == 1:
        raise CheckpointError(
            f"The policy in {path} learned behind NormalizeObservation, whose statistics format 1 "
            "did not save, so it cannot act on this environment. load_policy still opens it."
        )


def _differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Changes:
    saved = without_secrets(dict(saved))
    # By way of JSON, a tuple equals the list that a config made of it.
    return {
        name: (saved[name], value)
        for name, value in own.items()
        if name in saved and saved[name] != value and json.dumps(saved[name]) != json.dumps(value)
    }


def _certain(changes: Changes, names: Iterable[str]) -> Changes:
    """Python objects with no lasting name cannot be compared, and are taken on trust."""
    return {
        name: changes[name]
        for name in names
        if name in changes
        and not (user_code.is_unsaved(changes[name]) or LOCAL_PATH in repr(changes[name]))
    }


def _listed(changes: Changes) -> str:
    return ", ".join(f"{name} (from {old!r} to {new!r})" for name, (old, new) in changes.items())


def _replay_attachments(module: "RLModule", arrays: list[np.ndarray]) -> file.Attachments:
    """Rank 0 writes the others' replay as it arrives, so it never holds more than a piece."""
    ranks = module.ranks
    sizes = ranks.gather([array.nbytes for array in arrays])
    if ranks.index > 0:
        for array in arrays:
            ranks.send_to_first(file.as_bytes(array))
        return ()

    def entries(rank: int) -> Iterator[tuple[str, Iterator[np.ndarray]]]:
        for number, size in enumerate(sizes[rank]):
            pieces = ranks.receive(rank, size) if rank else file.pieces_of(arrays[number])
            yield f"rank{rank}/{number}", pieces

    return itertools.chain.from_iterable(map(entries, range(ranks.count)))
