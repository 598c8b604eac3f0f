"""Sets up the stream of experience, and tells other callbacks of its steps and episodes."""

from typing import Any

from lightning import LightningModule, Trainer

from rl_lightning import seeding
from rl_lightning.errors import OptionError
from rl_lightning.experience.actor import Actor
from rl_lightning.experience.collector import Episode
from rl_lightning.experience.datasets import EpisodeDataset, ExperienceDataset
from rl_lightning.experience.stream import ExperienceStream, LearningSignal
from rl_lightning.memory import require_memory
from rl_lightning.policies.networks import TRAINING_BYTES_PER_UNIT
from rl_lightning.training import host
from rl_lightning.training.callbacks.hooks import listeners
from rl_lightning.training.environments import TrainingEnvs
from rl_lightning.training.session import Session, SessionCallback


def check_task(session: Session, world_size: int) -> None:
    """Environments are tried now, while none of the run's own are open."""
    algorithm, evaluates = session.algorithm, session.pacing.evaluates
    options, source = algorithm.options, algorithm.env_source
    with seeding.globals_restored():
        source.require_instances(algorithm.n_envs)
        if evaluates or options.video_freq or world_size > 1:
            session.alone = source.habits.alone
        if evaluates and (session.alone or options.n_eval_episodes > 1):
            _ = algorithm.eval_source.habits
        if evaluates and not session.alone and algorithm.eval_source is not source:
            algorithm.eval_source.disturbs_training = source.is_changed_by(algorithm.eval_source)
    if session.alone and options.video_freq:
        raise OptionError(f"video_freq needs an environment of its own, but {session.alone}.")


class Experience(SessionCallback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run, session, options, policy = self.run, self.session, self.options, self.algorithm.policy
        run.folder = run.ranks.gather(run.folder)[0]
        if run.stream is None or session.ckpt_path:
            gamma = options.gamma if options.normalize_rewards else None
            signal = LearningSignal(gamma, options.clip_rewards, options.terminal_on_life_loss)
            size, noise = self.algorithm.n_envs, self.algorithm.exploration_noise
            run.stream = ExperienceStream(
                policy, size, run.seed, run.ranks, self.progress, signal, noise
            )
        run.stream.ranks = run.ranks
        device = self.algorithm.env_source.device
        stays = device == trainer.strategy.root_device and policy.layout.needs_no_host
        run.stream.device = device if stays else None
        with seeding.globals_restored():
            session.dataset = self.algorithm.train_dataloader()
        if not isinstance(session.dataset, ExperienceDataset):
            raise OptionError(
                "train_dataloader must return a RolloutDataset, EpisodeDataset or ReplayDataset, "
                f"not a {type(session.dataset).__name__}."
            )
        session.workload = session.dataset.workload(options.total_timesteps, options.total_episodes)
        rows = session.workload.rows
        needed = TRAINING_BYTES_PER_UNIT * rows * sum(policy.hidden_sizes)
        require_memory(needed, f"An update of {rows:,} rows", "Lower batch_size or net_arch.")
        session.cleanup.enter_context(host.suited_to(policy, rows))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, session, stream = self.run, self.session, self.session.dataset.stream
        if not session.ckpt_path and (run.ranks.index or not self.progress.timesteps):
            # Each rank gets its own, and nothing that was drawn since the module was built counts.
            own = seeding.stream(run.seed, seeding.Purpose.GLOBAL, run.ranks.index)
            seeding.seed_host_globals(own)
        stream.actor = Actor(self.algorithm.policy, stream.collector.size, stream.device)
        is_whole = isinstance(session.dataset, EpisodeDataset)
        session.training_envs = TrainingEnvs(self.algorithm.env_source, stream, is_whole)
        session.cleanup.callback(stream.detach)

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        session = self.session
        session.recoveries = self.run.ranks.gather(session.open_envs().open())
        self._of_episodes = listeners("on_episode_end", trainer, pl_module, self.run.watch)
        self._of_steps = listeners("on_steps_collected", trainer, pl_module, self.run.watch)
        self._untold: list[list[Episode]] | None = []
        """Collections from before the batch began, where `self.log` would not work."""
        session.dataset.stream.listeners = (
            [self._tell] if self._of_episodes or self._of_steps else []
        )

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        untold, self._untold = self._untold or [], None
        for episodes in untold:
            self._tell(episodes)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._untold = []

    def _tell(self, episodes: list[Episode]) -> None:
        if self._untold is not None:
            self._untold.append(episodes)
            return
        for episode in episodes if self._of_episodes else ():
            for listener in self._of_episodes:
                listener(episode)
        for listener in self._of_steps:
            listener()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.session.dataset.stream.collector.remember()  # For a later save, or a second Trainer.
