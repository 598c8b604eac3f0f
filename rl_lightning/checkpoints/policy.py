"""A trained policy from a checkpoint, with no environment and no Lightning."""

import functools
from typing import Any

from rl_lightning import user_code
from rl_lightning.checkpoints import trust as trust_rules
from rl_lightning.checkpoints.file import SECTION, PathLike, read_with_paths
from rl_lightning.errors import CheckpointError
from rl_lightning.policies.policy import Policy, PolicySpec
from rl_lightning.redaction import withheld


def load_policy(
    path: PathLike,
    trust: bool = False,
    *,
    encoder: user_code.Part | None = None,
    policy_class: user_code.Part | None = None,
) -> Policy:
    """The policy in any checkpoint of a run, on the CPU and ready to act.

    Args:
        path: The checkpoint.
        trust: Allows importing the user's own encoder or policy class, if the checkpoint names one.
        encoder: That encoder class itself, in place of importing it by its saved name.
        policy_class: Likewise, that subclass of a policy.
    """
    return policy_in(read_with_paths(path), path, trust, encoder, policy_class)


def policy_in(
    checkpoint: dict[str, Any],
    path: PathLike,
    trust: bool,
    encoder: user_code.Part | None = None,
    policy_class: user_code.Part | None = None,
) -> Policy:
    saved = checkpoint[SECTION]["policy"]
    if isinstance(policy_class, functools.partial | dict):  # It has arguments of its own.
        saved["init_args"] = {}
    needed = {
        "encoder": None if encoder else saved["spec"]["encoder"],
        "policy_class": [None if policy_class else saved["class_path"], saved["init_args"]],
    }
    for name, part in needed.items():
        if user_code.UNSAVED in repr(part) or any(withheld(part)):
            raise CheckpointError(f"{path} does not hold all of its {name}. Pass it as {name}=.")
    if not trust:
        names = [] if policy_class else trust_rules.unsafe_class(saved["class_path"], "policies")
        trust_rules.refuse_untrusted(trust_rules.unsafe_parts(needed["encoder"]) + names, path)
    build = user_code.resolve(policy_class or saved["class_path"])
    build = functools.partial(build, **user_code.fit_arguments(build, saved["init_args"]))
    spec = PolicySpec.from_data({**saved["spec"], "encoder": encoder or needed["encoder"]})
    user_code.check_call(build, "The spec and the init_args of policy_class", spec)
    policy = build(spec)
    policy.load_state_dict(policy_weights(checkpoint))
    return policy.eval()


def describe_policy(policy: Policy) -> dict[str, Any]:
    """What `load_policy` needs beside the weights."""
    path = user_code.class_path(type(policy))
    return {"class_path": path, "init_args": policy.init_args, "spec": policy.spec.to_data()}


def policy_weights(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {
        name.removeprefix("policy."): tensor
        for name, tensor in checkpoint["state_dict"].items()
        if name.startswith("policy.")
    }
