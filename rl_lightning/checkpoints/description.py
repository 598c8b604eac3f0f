"""What a checkpoint says about the module that wrote it, and the checks that it fits another."""

import dataclasses
import json
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rl_lightning import user_code
from rl_lightning.checkpoints.file import FORMAT_VERSION, SECTION, PathLike
from rl_lightning.checkpoints.policy import describe_policy, policy_weights
from rl_lightning.errors import CheckpointError
from rl_lightning.experience.progress import Progress
from rl_lightning.policies.policy import NOT_IN_THE_WEIGHTS, Policy, is_origin
from rl_lightning.redaction import LOCAL_PATH, without_paths, without_secrets

Checkpoint = dict[str, Any]
Changes = dict[str, tuple[Any, Any]]
"""For each name, the saved and the present value."""

_SCORING_OPTIONS = ("eval_env", "eval_env_kwargs", "eval_deterministic", "max_eval_episode_steps")
_STARTING_POINTS = ("init_from", "demonstrations")
"""Options that only a new run reads."""


class Description(NamedTuple):
    class_path: str
    algorithm: str
    """The name of the class that derives from `RLModule` itself."""
    options: dict[str, Any]
    """With a subclass's own arguments, as data."""
    own_arguments: dict[str, Any] | None
    identity: dict[str, str]
    fixed_on_resume: tuple[str, ...]
    policy: Policy
    normalizations: Container[str]
    """The options that stand in for the environment's normalising wrappers."""

    def config(self, settings: dict[str, Any]) -> dict[str, Any]:
        """With which `fit` repeats the run."""
        arguments = self.options if self.own_arguments is None else self.own_arguments
        model = {"class_path": self.class_path, "init_args": arguments}
        return {**without_secrets(settings), "model": model}

    def write(
        self,
        checkpoint: Checkpoint,
        settings: dict[str, Any],
        progress: Progress,
        run_id: str,
        folder: Path | None,
    ) -> None:
        options, section = self.options, {
            "format_version": FORMAT_VERSION,
            "class_path": self.class_path,
            "own_arguments": self.own_arguments,
            "algorithm": self.algorithm,
            "run_id": run_id,
            "folder": folder and str(folder),
            "settings": without_secrets(settings),
            "policy": describe_policy(self.policy),
            "progress": dataclasses.asdict(progress),
        }  # fmt: skip
        if "optimizer_states" not in checkpoint:  # Only a policy: the file that people share.
            section.update(
                folder=None, settings={"seed_everything": settings.get("seed_everything")}
            )
            options, section = without_paths([options, section])
            for each in (options, section["own_arguments"]):
                if isinstance(each, dict):
                    each.update(dict.fromkeys(each.keys() & _STARTING_POINTS))
        checkpoint["hyper_parameters"] = options
        checkpoint[SECTION] = section | checkpoint.get(SECTION, {})


def arguments_not_given(
    checkpoint: Checkpoint, given: Container[str], path: PathLike
) -> dict[str, Any]:
    """What builds the saved module again, without what the caller has replaced."""
    arguments = checkpoint[SECTION]["own_arguments"]
    if arguments is None:
        arguments = checkpoint["hyper_parameters"]
    saved = {key: value for key, value in arguments.items() if key not in given}
    for name, value in saved.items():
        if name in _STARTING_POINTS and user_code.is_unsaved(value):
            saved[name] = None
        elif user_code.UNSAVED in repr(value):
            raise CheckpointError(
                f"The run behind {path} had {name}={value}, which a file cannot hold. Give {name} "
                "again."
            )
    return saved


def scores_differently(changes: Changes) -> bool:
    """Whether evaluations after these changes cannot be compared with those before."""
    return bool(_certain(changes, _SCORING_OPTIONS))


def check_resumable(
    own: Description, checkpoint: Checkpoint, path: PathLike, ranks: int
) -> Changes:
    """Returns the options that have changed."""
    section = checkpoint[SECTION]
    if "resume" not in section:
        raise CheckpointError(
            f"{path} holds only a policy, as best.ckpt does, so training cannot go on from it. "
            "Resume from last.ckpt, or start a new run from these weights with init_from."
        )
    check_algorithm(own.algorithm, checkpoint, path)
    _check_statistics(own, checkpoint, path)
    if (saved_ranks := len(section["resume"]["ranks"])) != ranks:
        raise CheckpointError(
            f"{path} was written by {saved_ranks} rank(s), each with environments of its own, so "
            f"{ranks} cannot resume it. Use the same number of devices, or start a new run from "
            "its weights with init_from."
        )
    changes = _differences(checkpoint["hyper_parameters"], own.options)
    was_cloned, _ = section["resume"]["ranks"][0]["stream"].get("normalizers", (False, True))
    if own.options["demonstrations"] is not None and not was_cloned:
        raise CheckpointError("A resumed run cannot take up demonstrations. Use init_from.")
    if None in changes.get("demonstrations", ()):  # The checkpoint has what it needs of them.
        del changes["demonstrations"]
    if fixed := _certain(changes, own.fixed_on_resume):
        raise CheckpointError(f"A resumed run cannot change {_listed(fixed)}.")
    saved_spec, spec = section["policy"]["spec"], own.policy.spec.to_data()
    if any(saved_spec[key] != spec[key] for key in ("observation_space", "action_space", "masked")):
        raise CheckpointError(f"The environment's spaces or masks have changed since {path}.")
    check_same_network(own, checkpoint, path)
    return changes


def check_same_network(own: Description, checkpoint: Checkpoint, path: PathLike) -> None:
    """Whether the saved policy's weights mean the same in this one."""
    saved_shapes, shapes = (
        {name: tensor.shape for name, tensor in weights.items() if not is_origin(name)}
        for weights in (policy_weights(checkpoint), own.policy.state_dict())
    )
    if saved_shapes.keys() != shapes.keys():
        check_algorithm(own.algorithm, checkpoint, path)
    _check_statistics(own, checkpoint, path)
    changes = _differences(checkpoint[SECTION]["policy"]["spec"], own.policy.spec.to_data())
    if changes := _certain(changes, [name for name in changes if name not in NOT_IN_THE_WEIGHTS]):
        raise CheckpointError(f"The weights in {path} do not allow a change of {_listed(changes)}.")
    if saved_shapes != shapes:
        raise CheckpointError(
            f"The weights in {path} are for other spaces or another encoder than this module's."
        )


def check_algorithm(name: str, checkpoint: Checkpoint, path: PathLike) -> None:
    if (saved := checkpoint[SECTION]["algorithm"]) != name:
        raise CheckpointError(f"{path} comes from a {saved}, not a {name}.")


def _check_statistics(own: Description, checkpoint: Checkpoint, path: PathLike) -> None:
    if (
        "normalize_observations" in own.normalizations
        and checkpoint[SECTION]["format_version"] == 1
    ):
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
