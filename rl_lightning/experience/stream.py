"""Training experience: collected, counted over all ranks, and shown to the normalisers."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_lightning import seeding
from rl_lightning.envs.batch import EnvBatch
from rl_lightning.errors import EnvError, require_memory
from rl_lightning.experience.actor import Actor
from rl_lightning.experience.collector import Act, Collector, Episode, Step
from rl_lightning.experience.progress import Progress
from rl_lightning.experience.transitions import Transitions, map_columns
from rl_lightning.policies.normalizers import Moments, ReturnSummary
from rl_lightning.policies.policy import Policy
from rl_lightning.ranks import Ranks

Noise = Callable[[np.random.Generator, range], np.ndarray]
"""From a generator, and some of the steps of one call, to noise `[steps, environments, ...]`."""

_NOISE_STEPS = 32  # Drawn at once.


class _Tally(NamedTuple):
    """What one rank tells the others of the rows that it collected."""

    rows: int
    episodes: list[Episode]
    observations: dict[str, Moments]
    returns: ReturnSummary | None


class LearningSignal(NamedTuple):
    """How what is learned from differs from what the curves report."""

    scale_rewards_at: float | None = None
    """If rewards are scaled, the discount of the returns that measure their size."""
    clip_rewards: bool = False
    terminal_on_life_loss: bool = False


class ExperienceStream:
    def __init__(
        self,
        policy: Policy,
        n_envs: int,
        seed: int,
        ranks: Ranks,
        progress: Progress,
        signal: LearningSignal,
    ) -> None:
        self.policy = policy
        self.ranks = ranks
        self.progress = progress
        self.episodes: list[Episode] = []
        """Episodes that have ended, on all ranks. Whoever reads them clears the list."""
        seeds = seeding.stream(seed, seeding.Purpose.EPISODES, ranks.index)
        self.collector = Collector(policy.layout, n_envs, seeds, "training")
        self.exploration = seeding.stream(seed, seeding.Purpose.EXPLORATION, ranks.index)
        self.shuffling = seeding.stream(seed, seeding.Purpose.BATCHES, ranks.index)
        self._signal = signal
        self._returns = [0.0] * n_envs
        self.actor: Actor

    def attach(self, envs: EnvBatch) -> list[int]:
        """Takes over `envs`. Returns those whose episode in progress had to be given up."""
        self.actor = Actor(self.policy, self.collector.size)
        lost = self.collector.attach(envs)
        for index in lost:
            self._returns[index] = 0.0
        return lost

    def detach(self) -> None:
        del self.actor
        self.collector.detach()

    def take_steps(self, count: int, noise: Noise | None = None) -> Transitions[np.ndarray]:
        """`count` steps of each environment, sampled from the policy unless `noise` is given."""
        return self._collect(self.collector.take_steps(count, self._act_with(noise, count)))

    def play_episodes(self, count: int, limit: float) -> Transitions[np.ndarray]:
        """`count` whole episodes. One that is still going after `limit` steps is an error."""
        steps = self.collector.play_episodes(count, self._act_with(None, _NOISE_STEPS), limit)
        return self._collect(self._refuse_endless(steps))

    def state_dict(self) -> dict[str, Any]:
        return {
            "collector": self.collector.state_dict(),
            "exploration": self.exploration.bit_generator.state,
            "shuffling": self.shuffling.bit_generator.state,
            "returns": list(self._returns),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.collector.load_state_dict(state["collector"])
        self.exploration.bit_generator.state = state["exploration"]
        self.shuffling.bit_generator.state = state["shuffling"]
        self._returns = state["returns"]

    def _act_with(self, noise: Noise | None, expected_steps: int) -> Act:
        draw, chunk = noise or self._policy_noise, min(expected_steps, _NOISE_STEPS)
        chunks = (draw(self.exploration, range(at, at + chunk)) for at in itertools.count(0, chunk))
        actor, rows = self.actor, itertools.chain.from_iterable(chunks)
        return lambda inputs: actor(inputs, next(rows))

    def _policy_noise(self, source: np.random.Generator, steps: range) -> np.ndarray:
        return self.policy.draw_noise(source, (len(steps), self.collector.size))

    def _collect(self, pending: Iterable[Step]) -> Transitions[np.ndarray]:
        normalizers = self.policy.encoder.normalizers
        for normalizer in normalizers.values():
            normalizer.refresh()
        steps = list(map(_clipped, pending) if self._signal.clip_rewards else pending)
        transitions = _join(steps, self._signal.terminal_on_life_loss)

        frames = self.policy.layout.newest(transitions.observations)
        moments = {name: Moments.of(frames[name]) for name in normalizers}
        own = _Tally(
            len(transitions.rewards), self.collector.finished, moments, self._summary(steps)
        )
        self.collector.finished = []
        is_first = self.progress.timesteps == 0
        for tally in self.ranks.gather(own):
            self._count(tally)
        if is_first and not self.policy.layout.memory_size:
            # An untrained policy all but ignores its inputs, so the first rows can set their scale.
            # Not so with memory: the stored states would no longer fit.
            for normalizer in normalizers.values():
                normalizer.refresh()
        return transitions

    def _count(self, tally: _Tally) -> None:
        self.progress.timesteps += tally.rows
        if tally.episodes:
            self.progress.count_episodes([episode.score for episode in tally.episodes])
            self.episodes += tally.episodes
        for name, moments in tally.observations.items():
            self.policy.encoder.normalizers[name].observe(moments)
        if tally.returns is not None:
            self.policy.reward_scale.observe(tally.returns)

    def _summary(self, steps: Sequence[Step]) -> ReturnSummary | None:
        gamma = self._signal.scale_rewards_at
        if gamma is None:
            return None
        running, returns = self._returns, []
        for step in steps:
            for index in step.stepped:
                running[index] = gamma * running[index] + step.rewards[index]
                returns.append(running[index])
            for index in step.endings:
                running[index] = 0.0
        return ReturnSummary.of(np.array(returns))

    def _refuse_endless(self, steps: Iterable[Step]) -> Iterator[Step]:
        cure = "Set a time limit with env_kwargs={'max_episode_steps': N}, or use PPO."
        step_bytes = self.collector.size * self.policy.layout.row_bytes()
        seen = 0
        for count, step in enumerate(steps, 1):
            yield step
            if len(self.collector.finished) > seen:
                for episode in self.collector.finished[seen:]:
                    if episode.cut:
                        raise EnvError(
                            f"An episode has not ended after {episode.length:,} steps, and "
                            f"REINFORCE learns from whole episodes. {cure}"
                        )
                seen = len(self.collector.finished)
            if count % 256 == 0:
                require_memory(4 * count * step_bytes, f"Learning from {count:,} steps", cure)


def blank_transitions(policy: Policy, rows: int) -> Transitions[torch.Tensor]:
    """Rows of the shapes and types that a stream gives, to allocate or compile against."""
    inputs = policy.layout.blank_inputs(rows)
    actions = Actor(policy, rows)(inputs, 0.0)[0]
    flags = np.ones(rows, bool)
    rewards, envs = np.zeros(rows, np.float32), np.arange(rows)
    blank = Transitions(inputs, actions, rewards, inputs, flags, flags, flags, envs)
    return map_columns(lambda column: torch.tensor(column, device=policy.device), blank)


def _clipped(step: Step) -> Step:
    return step._replace(rewards=[min(max(reward, -1.0), 1.0) for reward in step.rewards])


def _join(steps: Sequence[Step], terminal_on_life_loss: bool) -> Transitions[np.ndarray]:
    """The real steps as rows, environment by environment."""
    observations, actions, rewards, next_observations, endings, stepped, lives_lost = zip(
        *steps, strict=True
    )
    count, size = len(steps), len(rewards[0])

    def rows(per_step: Sequence[np.ndarray]) -> np.ndarray:
        if size == 1:
            return np.concatenate(per_step)
        return np.array(per_step).swapaxes(0, 1).reshape(size * count, *per_step[0].shape[1:])

    terminated, resets = np.zeros(size * count, bool), np.zeros(size * count, bool)
    for time, ended in enumerate(endings):
        for index, ending in ended.items():
            terminated[index * count + time], resets[index * count + time] = ending.terminated, True
    for time, losers in enumerate(lives_lost if terminal_on_life_loss else ()):
        for index in losers:  # The game plays on.
            terminated[index * count + time] = True
    ends = resets | terminated
    ends[count - 1 :: count] = True
    grid = Transitions(
        {name: rows([arrays[name] for arrays in observations]) for name in observations[0]},
        rows(actions),
        np.array(rewards, np.float32).ravel("F"),
        {name: rows([arrays[name] for arrays in next_observations]) for name in observations[0]},
        terminated,
        ends,
        resets,
        np.arange(size).repeat(count),
    )
    if sum(map(len, stepped)) == size * count:
        return grid
    real = np.sort([index * count + time for time, each in enumerate(stepped) for index in each])
    return map_columns(lambda column: column[real], grid)
