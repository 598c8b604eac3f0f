"""A trained policy from a checkpoint, with no environment and no Lightning."""

from typing import Any

from rl_lightning import user_code
from rl_lightning.checkpoints import trust as trust_rules
from rl_lightning.checkpoints.file import SECTION, PathLike, read_checkpoint
from rl_lightning.errors import CheckpointError
from rl_lightning.policies.actor_critic import ActorCritic
from rl_lightning.policies.policy import Policy, PolicySpec
from rl_lightning.policies.q_policy import QPolicy

_KINDS: dict[str, type[Policy]] = {"q": QPolicy, "actor_critic": ActorCritic}


def load_policy(
    path: PathLike, trust: bool = False, *, encoder: user_code.Part | None = None
) -> Policy:
    """The policy in any checkpoint of a run, on the CPU and ready to act.

    Args:
        path: The checkpoint.
        trust: Allows importing the user's own encoder class, if the checkpoint names one.
        encoder: That class itself, in place of importing it by its saved name.
    """
    return policy_in(read_checkpoint(path), path, trust, encoder)


def policy_in(
    checkpoint: dict[str, Any], path: PathLike, trust: bool, encoder: user_code.Part | None = None
) -> Policy:
    saved = checkpoint[SECTION]["policy"]
    spec = dict(saved["spec"])
    if encoder is not None:
        spec["encoder"] = encoder
    elif user_code.UNSAVED in repr(spec["encoder"]):
        raise CheckpointError(f"The encoder of {path} has no name to import. Pass it as encoder=.")
    elif not trust:
        names = trust_rules.code_in_options({"encoder": spec["encoder"]})
        trust_rules.refuse_untrusted(names, path)
    policy = _KINDS[saved["kind"]](PolicySpec.from_data(spec))
    policy.load_state_dict(policy_weights(checkpoint))
    return policy.eval()


def describe_policy(policy: Policy) -> dict[str, Any]:
    """What `load_policy` needs beside the weights."""
    kind = next(name for name, base in _KINDS.items() if isinstance(policy, base))
    return {"kind": kind, "spec": policy.spec.to_data()}


def policy_weights(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {
        name.removeprefix("policy."): tensor
        for name, tensor in checkpoint["state_dict"].items()
        if name.startswith("policy.")
    }
