"""`export`: a saved policy as a file that runs without this package."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import user_code
from rl_lightning.checkpoints.policy import load_policy
from rl_lightning.envs.layout import MASK, MEMORY
from rl_lightning.errors import OptionError, require_extra
from rl_lightning.policies.policy import Policy
from rl_lightning.reports.output import PathLike, checked_path, staged

Signature = dict[str, dict[str, str]]
"""Under "inputs" and "outputs", each name in order, with its type and shape."""

_EXAMPLE_ROWS = 3


class GreedyPolicy(nn.Module):
    """Raw observations in, nested like their space; the environment's actions out."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(
        self, observation: Any, action_mask: Tensor | None = None, memory: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        policy = self.policy
        inputs = {leaf.name: leaf.pick(observation) for leaf in policy.layout.leaves}
        rows = next(iter(inputs.values())).shape[0]
        if action_mask is not None:
            inputs[MASK] = action_mask
        if memory is not None:
            inputs[MEMORY] = memory
        _, actions, next_memory, _ = policy(inputs, torch.zeros(rows, *policy.noise_shape))
        space = policy.spec.action_space
        if isinstance(space, spaces.Box) and not np.issubdtype(space.dtype, np.floating):
            actions = actions.long()
        return (actions,) if next_memory is None else (actions, next_memory)


def export(
    ckpt_path: PathLike,
    output: PathLike,
    *,
    trust: bool = False,
    encoder: user_code.Part | None = None,
) -> Signature:
    """Writes the greedy policy, with its normaliser and action mapping, for any batch size.

    Args:
        ckpt_path: Any checkpoint of a run.
        output: An .onnx file, or a .pt2 file for `torch.export.load`.
        trust: Allows importing the user's own encoder class, if the checkpoint names one.
        encoder: That class itself, in place of importing it by its saved name.
    """
    path = checked_path(output, (".onnx", ".pt2"))
    if path.suffix.lower() == ".onnx":
        require_extra("export", "Exporting to ONNX", "onnxscript")
    policy = load_policy(ckpt_path, trust, encoder=encoder).requires_grad_(False)
    layout, greedy = policy.layout, GreedyPolicy(policy).eval()
    inputs = {name: torch.tensor(rows) for name, rows in layout.blank_inputs(_EXAMPLE_ROWS).items()}
    observation = layout.nest([inputs[leaf.name] for leaf in layout.leaves])
    named = {name: inputs[name] for name in (MASK, MEMORY) if name in inputs}
    outputs = dict(zip(("action", "next_memory"), greedy(observation, **named), strict=False))

    rows = {0: torch.export.Dim("batch")}
    shapes = {"observation": layout.nest([rows] * len(layout.leaves))} | dict.fromkeys(named, rows)
    with staged(path) as draft, warnings.catch_warnings(action="ignore"):
        try:
            program = torch.export.export(greedy, (observation,), named, dynamic_shapes=shapes)
        except Exception as error:
            if policy.encoder.custom is None:
                raise
            reason = str(error).strip().partition("\n")[0]
            raise OptionError(f"torch.export cannot trace the encoder: {reason}") from error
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
