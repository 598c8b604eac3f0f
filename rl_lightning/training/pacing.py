"""When to log, evaluate and stop. None of it changes what is learned."""

import dataclasses

from rl_lightning.experience.progress import Progress


def default_eval_freq(total_timesteps: int, longest_evaluation: int) -> int:
    """Twenty evaluations, or as few as five where they could take more steps than half the run."""
    affordable = min(2 * longest_evaluation, total_timesteps // 5)
    return max(total_timesteps // 20, affordable, 5_000)


def default_log_freq(total_timesteps: int) -> int:
    return min(max(total_timesteps // 100, 100), 5_000)


@dataclasses.dataclass
class Pacing:
    progress: Progress
    total_timesteps: int
    total_episodes: int | None
    reward_threshold: float | None
    epoch_steps: int
    log_freq: int
    evaluates: bool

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

    def evaluation_due(self) -> bool:
        progress = self.progress
        is_at_epoch_end = progress.epoch_ended_at == progress.timesteps
        return self.evaluates and is_at_epoch_end and progress.evaluated_at < progress.timesteps
