"""Checkpoints of earlier formats, brought to the present form as they are read."""

import re
from typing import Any

import torch

_NORMALIZER = re.compile(r"(.*encoder\.preparations\.\d+\.normalizer\.)variance")
_REWARD_SCALE = re.compile(r"(.*reward_scale\.)mean_square")


def from_format_1(checkpoint: dict[str, Any], section: dict[str, Any]) -> None:
    for key in checkpoint.keys() & {"state_dict", "current_model_state"}:  # Weight averaging's.
        _add_recent_statistics(checkpoint[key])
    checkpoint["hyper_parameters"].setdefault("eval_env_kwargs", {})
    section["folder"] = None
    section["progress"].pop("setup_changes", None)
    name = "QPolicy" if section["policy"].pop("kind") == "q" else "ActorCritic"
    section["policy"].update(class_path=f"rl_lightning.{name}", init_args={})
    for optimizer in checkpoint.get("optimizer_states", ()):
        for group in optimizer["param_groups"]:
            group.update(lr_share=1.0, scheduled_lr=group["lr"])

    for rank in section.get("resume", {}).get("ranks", ()):
        rank.update(evaluation_calls=_no_calls(), programs={})
        statistics, collector = rank["stream"]["statistics"], rank["stream"]["collector"]
        statistics["usual"] = {}
        size = len(statistics["running"])
        blank = {name: [0] * size for name in ("seeds", "scores", "lengths", "earlier")}
        log = collector.setdefault("log", blank | {"actions": torch.zeros(0)})
        log.update(calls=_no_calls(), calls_before=[0] * size)
        collector["snapshots"] = []


def _no_calls() -> dict[str, Any]:
    return {"count": 0, "unsaved": [], "entries": []}


def _add_recent_statistics(weights: dict[str, Any]) -> None:
    for key in list(weights):
        if match := _NORMALIZER.fullmatch(key):
            whole = [weights.pop(f"{match[1]}mean"), weights.pop(key).sqrt()]
        elif match := _REWARD_SCALE.fullmatch(key):
            whole = [weights.pop(key).sqrt(), weights.pop(f"{match[1]}largest")]
            weights[f"{match[1]}bound"] = torch.tensor(torch.finfo().max)
        else:
            continue
        figures, rows = torch.stack(whole), int(weights[f"{match[1]}rows"])
        weights[f"{match[1]}figures"] = torch.stack([figures, torch.zeros_like(figures)])
        weights[f"{match[1]}rows"] = torch.tensor([rows, 0])
