"""Training experience: collected, counted over all ranks, and shown to the normalisers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_lightning import seeding
from rl_lightning.envs.arrays import Device
from rl_lightning.envs.batch import EnvBatch
from rl_lightning.envs.layout import Arrays
from rl_lightning.errors import EnvError
from rl_lightning.experience.actor import Actor
from rl_lightning.experience.collector import Collector, Episode, Recovery, Step
from rl_lightning.experience.noise import Draw, NoiseSupply
from rl_lightning.experience.progress import Progress
from rl_lightning.experience.replay import ReplayBuffer
from rl_lightning.experience.statistics import PendingStatistics
from rl_lightning.memory import require_memory
from rl_lightning.policies.policy import Policy
from rl_lightning.ranks import Ranks


class LearningSignal(NamedTuple):
    """How what is learned from differs from what the curves report."""

    scale_rewards_at: float | None = None
    """If rewards are scaled, the discount of the returns that measure their size."""
    clip_rewards: bool = False
    terminal_on_life_loss: bool = False

    def clipped(self, rewards: Any) -> Any:
        return np.clip(rewards, -1.0, 1.0) if self.clip_rewards else rewards

    def as_learned(self, step: Step) -> Step:
        if step.lives_lost and not self.terminal_on_life_loss:
            step = step._replace(lives_lost=())
        if self.clip_rewards:
            step = step._replace(rewards=self.clipped(step.rewards))
        return step


class ExperienceStream:
    def __init__(
        self,
        policy: Policy,
        n_envs: int,
        seed: int,
        ranks: Ranks,
        progress: Progress,
        signal: LearningSignal,
        draw_noise: Draw,
    ) -> None:
        self.policy = policy
        self.ranks = ranks
        self.progress = progress
        self.episodes: list[Episode] = []
        """Episodes that have ended, on all ranks. Whoever reads them clears the list."""
        self.began_at = 0
        """The run's count of steps before the latest ones were collected."""
        self.idle_rows = 0
        """Among those steps, the rows that were no real ones, as during a vector env's resets."""
        seeds = seeding.stream(seed, seeding.Purpose.EPISODES, ranks.index)
        self.collector = Collector(policy.layout, n_envs, seeds, "training")
        self.shuffling = seeding.stream(seed, seeding.Purpose.BATCHES, ranks.index)
        exploration = seeding.stream(seed, seeding.Purpose.EXPLORATION, ranks.index)
        self._noise = NoiseSupply(exploration, draw_noise, (n_envs, *policy.noise_shape))
        self.statistics = PendingStatistics(policy, n_envs, signal.scale_rewards_at)
        self._normalizers_are_stale = self._may_skip_network = True
        self.signal = signal
        self.device: Device = None
        """Where the environment's tensors stay, if it has any and they can."""
        self.actor: Actor
        self.replay: ReplayBuffer | None = None
        self.demonstrations: ReplayBuffer | None = None
        self.is_cloned = False
        """The policy has learned from demonstrations, so the normalisers may only creep."""
        self.listeners: list[Callable[[list[Episode]], None]] = []
        """They hear of each collection, with the episodes that it ended."""
        self.block_is_full: Callable[[], bool] = bool
        """For a dataset whose blocks have no length of their own."""

    @property
    def replays(self) -> list[ReplayBuffer]:
        return [each for each in (self.replay, self.demonstrations) if each is not None]

    def attach(self, envs: EnvBatch) -> Recovery:
        self.began_at = self.progress.timesteps
        envs.device = self.device
        recovery = self.collector.attach(envs, with_calls=envs.is_new)
        envs.is_new = False
        self.statistics.restart(recovery.lost)
        if self.replay is not None:
            self.replay.cut(recovery.lost)
        return recovery

    def detach(self) -> None:
        """Lets go of all that belongs to one call of a Trainer."""
        vars(self).pop("actor", None)
        self.listeners, self.block_is_full = [], bool
        self.collector.detach()

    def take_steps(self, count: int, *, for_replay: bool = False) -> list[Step]:
        """`count` steps of each environment, as learning should see them."""
        return self._collect(self.collector.take_steps(count, self._act), for_replay)

    def play_episodes(self, count: int, limit: float) -> list[Step]:
        """`count` whole episodes. One that is still going after `limit` steps is an error."""
        steps = self.collector.play_episodes(count, self._act, limit)
        return self._collect(self._refuse_endless(steps), for_replay=False)

    def adopt(self, demonstrations: list[Step]) -> list[Step]:
        """They set the normalisers, and get a replay of their own if the run has one."""
        steps, policy = list(map(self.signal.as_learned, demonstrations)), self.policy
        statistics = PendingStatistics(policy, len(steps[0].rewards), self.signal.scale_rewards_at)
        statistics.add(steps)
        blank = [each for each in policy.encoder.normalizers.values() if not each.rows.any()]
        if summary := statistics.take_summary(may_wait=False):
            summary.show_to(policy)
        for normalizer in blank:
            normalizer.refresh(scale_of_a_constant=0.0)
        self.is_cloned = True
        if self.replay is not None:
            self.demonstrations = self.replay.sibling(len(steps))
            self.demonstrations.add(steps)
        return steps

    def state_dict(self) -> dict[str, Any]:
        return {
            "collector": self.collector.state_dict(),
            "noise": self._noise.state_dict(),
            "shuffling": self.shuffling.bit_generator.state,
            "statistics": self.statistics.state_dict(),
            "normalizers": (self.is_cloned, self._normalizers_are_stale),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.collector.load_state_dict(state["collector"])
        self._noise.load_state_dict(state["noise"])
        self.shuffling.bit_generator.state = state["shuffling"]
        self.statistics.load_state_dict(state["statistics"])
        self.is_cloned, self._normalizers_are_stale = state.get("normalizers", (False, True))

    def _act(self, inputs: Arrays) -> list[Any]:
        noise = self._noise.take()
        if self._may_skip_network and (choice := self.policy.choose_blindly(inputs, noise)):
            return [part if part is None else part.numpy() for part in choice]
        return self.actor(inputs, noise)

    def _collect(self, pending: Iterable[Step], for_replay: bool) -> list[Step]:
        progress, collector = self.progress, self.collector
        if self._normalizers_are_stale:
            self._refresh_normalizers()
        self.began_at = progress.timesteps
        if self.actor.quick is not None:
            self.actor.quick.watch.look()
        # Once it is compiled, a small network is quicker than the way around it.
        is_dear = self.actor.quick is None or self.actor.quick.method != "compiled"
        self._may_skip_network = is_dear and self.device is None
        self._noise.expect(progress.timesteps, collector.size * self.ranks.count)
        steps = list(map(self.signal.as_learned, pending))
        self.statistics.add(steps)

        rows = sum([len(step.stepped) for step in steps])
        self.idle_rows = len(steps) * collector.size - rows
        own = (rows, collector.finished, self.statistics.take_summary(may_wait=for_replay))
        collector.finished = []
        is_first, known = progress.timesteps == 0 and not self.is_cloned, len(self.episodes)
        for rows, episodes, summary in self.ranks.gather(own):
            progress.timesteps += rows
            if episodes:
                progress.count_episodes([episode.score for episode in episodes])
                self.episodes += episodes
            if summary is not None:
                summary.show_to(self.policy)
                self._normalizers_are_stale = True
        if is_first and not self.policy.layout.memory_size:
            # An untrained policy all but ignores its inputs, so the first rows can set their scale.
            # Not so with memory: the stored states would no longer fit.
            self._refresh_normalizers()
        for listener in self.listeners:
            listener(self.episodes[known:])
        return steps

    def _refresh_normalizers(self) -> None:
        self._normalizers_are_stale = False
        for normalizer in self.policy.encoder.normalizers.values():
            normalizer.creep() if self.is_cloned else normalizer.refresh()

    def _refuse_endless(self, steps: Iterable[Step]) -> Iterator[Step]:
        cure = "Set a time limit with env_kwargs={'max_episode_steps': N}, or use PPO."
        step_bytes = self.collector.size * self.policy.layout.row_bytes()
        for count, step in enumerate(steps, 1):
            yield step
            for episode in self.collector.finished[-len(step.endings) :] if step.endings else ():
                if episode.cut:
                    raise EnvError(
                        f"An episode has not ended after {episode.length:,} steps, and this run "
                        f"learns from whole episodes. {cure}"
                    )
            if count % 256 == 0 and count * step_bytes > 2**24:
                require_memory(4 * count * step_bytes, f"Learning from {count:,} steps", cure)
