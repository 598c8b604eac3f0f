"""Scoring a policy on environments of its own, without a trace on the training."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from torch.utils.data import IterableDataset

from rl_lightning import seeding
from rl_lightning.console import say
from rl_lightning.envs.batch import EnvBatch
from rl_lightning.experience.actor import Actor, evaluating
from rl_lightning.experience.collector import Collector, Episode
from rl_lightning.policies.policy import Policy
from rl_lightning.training.environments import EvaluationEnvs
from rl_lightning.training.run import RunState

_CALLS_WORTH_A_TRACE = 400  # Of an actor. Tracing it costs about what it then saves on this many.


class Episodes(list[Episode]):
    """Those of one evaluation, from all ranks."""


class Evaluator:
    def __init__(
        self,
        policy: Policy,
        envs: EvaluationEnvs,
        run: RunState,
        *,
        share: int,
        greedy: bool,
        step_limit: float,
        may_trace: bool,
    ) -> None:
        """`share` is how many of the episodes this rank plays."""
        self._policy = policy
        self.envs = envs
        self._run = run
        self._share = share
        self._greedy = greedy
        self._step_limit = step_limit
        self._may_trace = may_trace
        self._actor: Actor | None = None
        self._has_reported_cut = False
        self._steps = 0

    def play(self, purpose: seeding.Purpose) -> Episodes:
        """A run's evaluations all start alike, so that lucky starts cannot decide the best."""
        own, ranks = [], self._run.ranks
        source = seeding.stream(self._run.seed, purpose, ranks.index)
        if self._share:
            with self.envs.held() as envs:
                own = self._play_share(envs, source)
        episodes = Episodes(episode for share in ranks.gather(own) for episode in share)
        if not self._has_reported_cut and any(episode.cut for episode in episodes):
            self._has_reported_cut = True
            say(
                f"An evaluation episode had not ended after {self._step_limit:,} steps, the limit "
                "set by max_eval_episode_steps. Such episodes are scored as they stand."
            )
        return episodes

    def _play_share(self, envs: EnvBatch, source: np.random.Generator) -> list[Episode]:
        seeding.seed_host_globals(source)
        actor = self._actor = self._actor or Actor(self._policy, envs.size)
        collector = Collector(self._policy.layout, envs.size, source, "evaluation")
        collector.attach(envs)
        before = envs.snapshots(with_attributes=False)
        (noise,) = source.spawn(1)  # Or the length of one episode would change the next one's seed.
        act = evaluating(actor, None if self._greedy else noise)
        for _ in collector.play_episodes(self._share, act, self._step_limit):
            self._steps += 1
            if self._steps == _CALLS_WORTH_A_TRACE and self._may_trace:
                actor.quicken(self._run.watch)
        envs.restore(before, "now")  # The next evaluation plays the same episodes.
        return collector.finished


class EvaluationDataset(IterableDataset[Episodes]):
    """One batch: all the episodes of one evaluation."""

    def __init__(self, evaluator: Callable[[], Evaluator], purpose: seeding.Purpose) -> None:
        self._evaluator, self._purpose = evaluator, purpose

    def __iter__(self) -> Iterator[Episodes]:
        yield self._evaluator().play(self._purpose)

    def __len__(self) -> int:
        return 1


class Score(NamedTuple):
    mean: float
    deviation: float
    """Of one episode's return, with Bessel's correction."""
    margin: float
    """Half the width of a 95% confidence interval for the mean. NaN for one episode."""
    episodes: int

    @classmethod
    def of(cls, returns: Sequence[float]) -> Self:
        count = len(returns)
        if count == 1:
            return cls(returns[0], math.nan, math.nan, 1)
        deviation = float(np.std(returns, ddof=1))
        margin = _student_t_95(count - 1) * deviation / math.sqrt(count)
        return cls(float(np.mean(returns)), deviation, margin, count)

    def __str__(self) -> str:
        if self.episodes == 1:
            return f"Return of one episode: {self.mean:.2f}"
        return (
            f"Return over {self.episodes} episodes: mean {self.mean:.2f}, standard deviation "
            f"{self.deviation:.2f}, 95% confidence interval {self.mean - self.margin:.2f} to "
            f"{self.mean + self.margin:.2f}"
        )


def _student_t_95(degrees: int) -> float:
    """With t = √ν tan θ, Student's density is proportional to cos(θ)^(ν-1) on a finite range."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)
    angle = np.interp(0.95, density.cumsum() / density.sum(), angles[1:])
    return math.sqrt(degrees) * math.tan(angle)
