"""How far a run has come. Every rank holds the same figures."""

import dataclasses

RECENT_EPISODES = 100


@dataclasses.dataclass
class Progress:
    timesteps: int = 0
    """Steps of all environments on all ranks."""
    episodes: int = 0
    updates: int = 0
    epochs: int = 0
    recent_scores: list[float] = dataclasses.field(default_factory=list)

    # The value of `timesteps` when each thing last happened:
    logged_at: int = 0
    epoch_ended_at: int = 0
    evaluated_at: int = 0
    best_at: int = 0

    last_evaluation: float | None = None
    best_evaluation: float | None = None

    def count_episodes(self, scores: list[float]) -> None:
        self.episodes += len(scores)
        self.recent_scores = (self.recent_scores + scores)[-RECENT_EPISODES:]

    def count_evaluation(self, score: float) -> None:
        self.evaluated_at, self.last_evaluation = self.timesteps, score
        # Of equal scores the later wins: at a task's ceiling, it has had longer to settle.
        if self.best_evaluation is None or score >= self.best_evaluation:
            self.best_at, self.best_evaluation = self.timesteps, score

    def multiples_since(self, earlier: int, interval: int) -> int:
        """How many multiples of `interval` the step count has reached since it was `earlier`."""
        return self.timesteps // interval - earlier // interval
