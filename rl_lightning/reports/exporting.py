"""`export`: a saved policy as a file that runs without this package."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning import user_code
from rl_lightning.checkpoints.policy import load_policy
from rl_lightning.envs.actions import cut_into_parts
from rl_lightning.envs.layers import is_stock
from rl_lightning.envs.layout import MEMORY
from rl_lightning.envs.masks import MASK
from rl_lightning.envs.spaces import NESTED_SPACES, dotted, nest, part_at, parts_of
from rl_lightning.errors import OptionError, require_extra
from rl_lightning.policies.policy import Policy
from rl_lightning.reports.output import PathLike, checked_path, staged

Signature = dict[str, dict[str, str]]
"""Under "inputs" and "outputs", each name in order, with its type and shape."""

_EXAMPLE_ROWS = 3


class GreedyPolicy(nn.Module):
    """Raw observations in, and the environment's actions out, each nested like its space."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self.origins = {name: torch.tensor(each) for name, each in policy.layout.origins.items()}

    def forward(
        self, observation: Any, action_mask: Tensor | None = None, memory: Tensor | None = None
    ) -> tuple[Any, ...]:
        policy = self.policy
        inputs = {leaf.name: leaf.pick(observation) for leaf in policy.layout.leaves}
        for name, origin in self.origins.items():
            inputs[name] = (inputs[name] - origin).float()
        rows = next(iter(inputs.values())).shape[0]
        if action_mask is not None:
            inputs[MASK] = action_mask
        if memory is not None:
            inputs[MEMORY] = memory
        _, actions, next_memory, _ = policy(inputs, torch.zeros(rows, *policy.noise_shape))
        space = policy.spec.action_space
        is_nested = isinstance(space, NESTED_SPACES)
        parts = [
            own if np.issubdtype(part.dtype, np.floating) else own.long()
            for part, own in (cut_into_parts(actions, space) if is_nested else [(space, actions)])
        ]
        return (nest(space, parts),) if next_memory is None else (nest(space, parts), next_memory)


def export(
    ckpt_path: PathLike,
    output: PathLike,
    *,
    trust: bool = False,
    encoder: user_code.Part | None = None,
    policy_class: user_code.Part | None = None,
) -> Signature:
    """Writes the greedy policy, with its normaliser and action mapping, for any batch size.

    Args:
        ckpt_path: Any checkpoint of a run.
        output: An .onnx file, or a .pt2 file for `torch.export.load`.
        trust: Allows importing the user's own encoder or policy class, if the checkpoint names one.
        encoder: That encoder class itself, in place of importing it by its saved name.
        policy_class: Likewise, that subclass of a policy.
    """
    path = checked_path(output, (".onnx", ".pt2"), [ckpt_path])
    if path.suffix.lower() == ".onnx":
        require_extra("export", "Exporting to ONNX", "onnxscript")
    policy = load_policy(ckpt_path, trust, encoder=encoder, policy_class=policy_class)
    policy.require_plain_act("An export")
    layout, greedy = policy.layout, GreedyPolicy(policy).requires_grad_(False).eval()
    inputs = {name: torch.tensor(rows) for name, rows in layout.blank_inputs(_EXAMPLE_ROWS).items()}
    inputs |= {name: inputs[name].to(each.dtype) + each for name, each in greedy.origins.items()}
    observation = layout.nest([inputs[leaf.name] for leaf in layout.leaves])
    named = {name: inputs[name] for name in (MASK, MEMORY) if name in inputs}
    actions, *memory = greedy(observation, **named)
    outputs = {
        dotted("action", path): part_at(path, actions)
        for path, _ in parts_of(policy.spec.action_space)
    } | dict(zip(["next_memory"], memory, strict=False))

    rows = {0: torch.export.Dim("batch")}
    shapes = {"observation": layout.nest([rows] * len(layout.leaves))} | dict.fromkeys(named, rows)
    with staged(path) as draft, warnings.catch_warnings(action="ignore"):
        try:
            program = torch.export.export(greedy, (observation,), named, dynamic_shapes=shapes)
        except Exception as error:
            if policy.encoder.custom is None and is_stock(policy):
                raise
            reason = str(error).strip().partition("\n")[0]
            raise OptionError(
                f"torch.export cannot trace the encoder or policy: {reason}"
            ) from error
        for node in program.graph.nodes:  # They hold this machine's paths.
            node.meta.pop("stack_trace", None)
        if draft.suffix == ".pt2":
            torch.export.save(program, draft)
        else:
            _save_onnx(program, list(inputs), list(outputs), draft)
    return {"inputs": _describe(inputs), "outputs": _describe(outputs)}


def _save_onnx(program: Any, inputs: list[str], outputs: list[str], path: Path) -> None:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # It warns of each of torchvision's operators that it lacks.
    try:
        model = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
    finally:
        logger.setLevel(level)
    assert model is not None
    model.rename_axes({model.model.graph.inputs[0].shape[0]: "batch"})  # type: ignore[index, dict-item]
    model.save(path, external_data=False)


def _describe(tensors: dict[str, Tensor]) -> dict[str, str]:
    return {
        name: f"{str(tensor.dtype).removeprefix('torch.')} "
        f"[{', '.join(['batch', *map(str, tensor.shape[1:])])}]"
        for name, tensor in tensors.items()
    }
