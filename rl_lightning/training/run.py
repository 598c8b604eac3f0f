"""All of a run that is not weights. It outlives a Trainer, and `last.ckpt` holds it."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from rl_lightning.compiling.quick import History, Watch
from rl_lightning.experience.calls import CallLog
from rl_lightning.experience.progress import Progress
from rl_lightning.experience.stream import ExperienceStream
from rl_lightning.ranks import Ranks
from rl_lightning.training.means import TagMeans


@dataclasses.dataclass
class RunState:
    seed: int
    settings: dict[str, Any]
    """The parts of `config.yaml` beside the module's options."""
    progress: Progress = dataclasses.field(default_factory=Progress)
    curves: TagMeans = dataclasses.field(default_factory=TagMeans)
    ranks: Ranks = dataclasses.field(default_factory=Ranks)
    stream: ExperienceStream | None = None
    evaluation_calls: CallLog = dataclasses.field(default_factory=CallLog)
    optimizers: list[torch.optim.Optimizer] = dataclasses.field(default_factory=list)
    watch: Watch = dataclasses.field(default_factory=Watch)
    programs: dict[str, History] = dataclasses.field(default_factory=dict)
    folder: Path | None = None
    run_id: str = ""
    """Ties checkpoints to their folder."""
    settled_at: int = 0
    """The collector's step count at the end of the last whole block."""

    @property
    def is_resumable(self) -> bool:
        """False in the middle of a block, where steps have been taken but not learned from."""
        return self.stream is not None and self.stream.collector.total_steps == self.settled_at

    def own_state(self) -> dict[str, Any]:
        """What differs from rank to rank, without the replay's arrays."""
        assert self.stream is not None
        return {
            "stream": self.stream.state_dict(),
            "replay": None if self.stream.replay is None else self.stream.replay.state_dict(),
            "demonstrations": (shown := self.stream.demonstrations) and shown.state_dict(),
            "evaluation_calls": self.evaluation_calls.state_dict(),
            "programs": {name: dict(vars(history)) for name, history in self.programs.items()},
        }

    def load_own_state(self, state: dict[str, Any]) -> None:
        """All but the replay."""
        assert self.stream is not None
        self.stream.load_state_dict(state["stream"])
        self.evaluation_calls.load_state_dict(state["evaluation_calls"])
        self.programs = {name: History(**saved) for name, saved in state["programs"].items()}
        self.settled_at = self.stream.collector.total_steps
