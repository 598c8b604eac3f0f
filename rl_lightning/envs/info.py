"""The chosen keys of `info`, gathered over each environment's episode."""

from collections.abc import Mapping
from typing import Any, Literal

from rl_lightning.envs.contract import BadOutput, as_reward

InfoKeys = Mapping[str, Literal["last", "sum", "mean", "max"]]
Report = dict[str, float]


class InfoTally:
    """A key counts in the steps whose `info` has it."""

    def __init__(self, keys: InfoKeys, size: int) -> None:
        self.gathered = {key: how for key, how in keys.items() if how != "last"}
        self._last = [key for key in keys if key not in self.gathered]
        self._tallies: list[dict[str, tuple[float, int]]] = [{} for _ in range(size)]

    def restart(self, index: int) -> None:
        self._tallies[index] = {}

    def add(self, index: int, info: Mapping[str, Any]) -> None:
        tallies = self._tallies[index]
        for key, how in self.gathered.items():
            if key in info:
                value = _number(index, info, key)
                so_far, count = tallies.get(key, (value if how == "max" else 0.0, 0))
                tallies[key] = max(so_far, value) if how == "max" else so_far + value, count + 1

    def report(self, index: int, last_info: Mapping[str, Any]) -> Report:
        report = {key: _number(index, last_info, key) for key in self._last if key in last_info}
        for key, (value, count) in self._tallies[index].items():
            report[key] = value / count if self.gathered[key] == "mean" else value
        return report

    def reports_so_far(self) -> list[Report]:
        return [self.report(index, {}) for index in range(len(self._tallies))]


def _number(index: int, info: Mapping[str, Any], key: str) -> float:
    try:
        return as_reward(index, info[key])
    except BadOutput:
        problem = f"{ {key: info[key]}!r:.200} in info, but info_keys must name numbers."
        raise BadOutput(index, problem) from None
