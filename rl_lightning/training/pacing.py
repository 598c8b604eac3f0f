"""When to log, evaluate and stop. None of it changes what is learned."""

import dataclasses
from typing import Self

from rl_lightning.experience.progress import Progress
from rl_lightning.training.options import Options


def default_eval_freq(total_timesteps: int, longest_evaluation: int) -> int:
    """Twenty evaluations, or as few as five where they could take more steps than half the run."""
    affordable = min(2 * longest_evaluation, total_timesteps // 5)
    return max(total_timesteps // 20, affordable, 5_000)


@dataclasses.dataclass
class Pacing:
    progress: Progress
    total_timesteps: int
    total_episodes: int | None
    reward_threshold: float | None
    epoch_steps: int
    log_freq: int
    evaluates: bool

    @classmethod
    def of(
        cls, options: Options, progress: Progress, time_limit: int | None, may_evaluate: bool
    ) -> Self:
        total, longest = options.total_timesteps, options.n_eval_episodes * (time_limit or 0)
        return cls(
            progress,
            total,
            options.total_episodes,
            options.reward_threshold,
            epoch_steps=options.eval_freq or default_eval_freq(total, longest),
            log_freq=options.log_freq or min(max(total // 100, 100), 5_000),
            evaluates=options.eval_freq != 0 and may_evaluate,
        )

    @property
    def budget_spent(self) -> bool:
        if self.total_episodes is not None and self.progress.episodes >= self.total_episodes:
            return True
        return self.progress.timesteps >= self.total_timesteps

    @property
    def solved(self) -> bool:
        score, threshold = self.progress.last_evaluation, self.reward_threshold
        return score is not None and threshold is not None and score >= threshold

    @property
    def finished(self) -> bool:
        return self.solved or self.budget_spent

    @property
    def epoch_over(self) -> bool:
        crossed = self.progress.multiples_since(self.progress.epoch_ended_at, self.epoch_steps)
        return crossed > 0 or self.budget_spent

    @property
    def log_due(self) -> bool:
        crossed = self.progress.multiples_since(self.progress.logged_at, self.log_freq)
        return crossed > 0 or self.epoch_over

    @property
    def is_at_epoch_end(self) -> bool:
        return self.progress.epoch_ended_at == self.progress.timesteps

    def evaluation_due(self) -> bool:
        is_new = self.progress.evaluated_at < self.progress.timesteps
        return self.evaluates and self.is_at_epoch_end and is_new
