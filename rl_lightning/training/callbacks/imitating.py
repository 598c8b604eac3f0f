"""Starts a new run from its demonstrations."""

import statistics

from lightning import LightningModule, Trainer

from rl_lightning import seeding
from rl_lightning.console import say
from rl_lightning.experience import demonstrations
from rl_lightning.experience.transitions import join
from rl_lightning.seeding import Purpose
from rl_lightning.training import lightning_internals
from rl_lightning.training.session import SessionCallback
from rl_lightning.updates.cloning import clone


class Imitating(SessionCallback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """They are played now, while none of the run's own environments are open."""
        options, algorithm = self.options, self.algorithm
        self._source = seeding.stream(self.run.seed, Purpose.DEMONSTRATIONS, 0)
        with seeding.globals_restored():
            seeding.seed_host_globals(self._source)
            self._shown = demonstrations.gather(
                options.demonstrations,
                options.demonstration_episodes,
                algorithm.env_source,
                algorithm.policy,
                self._source,
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        options, policy, stream = self.options, self.algorithm.policy, self.session.dataset.stream
        steps, episodes = vars(self).pop("_shown")
        say(
            f"Learning from {len(episodes):,} demonstration(s) of {len(steps):,} steps in all, "
            f"with a mean return of {statistics.fmean(each.score for each in episodes):.1f}."
        )
        rows = join(stream.adopt(steps))
        clone(policy, rows, options.gamma, options.cloning_steps, self._source)
        if self.run.ranks.count > 1:  # A controller may have played differently on each.
            own = {name: tensor.cpu() for name, tensor in policy.state_dict().items()}
            policy.load_state_dict(self.run.ranks.gather(own)[0])

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The curve starts with the clone, and `best.ckpt` is never worse."""
        if self.session.pacing.evaluates:
            lightning_internals.validate_now(trainer)
            say(f"The clone scores {self.progress.last_evaluation:.1f}.")
