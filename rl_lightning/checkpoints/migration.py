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
    section["policy"]["class_path"] = section["folder"] = None
    optimizers = checkpoint.get("optimizer_states") or [{"param_groups": []}]
    section["progress"]["scheduled_rates"] = [each["lr"] for each in optimizers[0]["param_groups"]]

    for rank in section.get("resume", {}).get("ranks", ()):
        rank["evaluation_calls"] = _no_calls()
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
