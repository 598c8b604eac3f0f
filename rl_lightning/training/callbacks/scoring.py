"""What every call of a Trainer needs: its ranks, and a way to play and report an evaluation."""

import statistics
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from rl_lightning import seeding
from rl_lightning.console import say
from rl_lightning.envs.layers import is_stock
from rl_lightning.experience.calls import CallLog
from rl_lightning.experience.collector import Episode, evaluation_limit
from rl_lightning.ranks import Ranks
from rl_lightning.training import host, lightning_internals, refusals
from rl_lightning.training.environments import EvaluationEnvs
from rl_lightning.training.evaluation import Evaluator, Score
from rl_lightning.training.means import episode_figures
from rl_lightning.training.session import SessionCallback


class Scoring(SessionCallback):
    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        refusals.check_trainer(trainer)  # Now with the module's own callbacks.
        run, session, options = self.run, self.session, self.options
        policy, source = self.algorithm.policy, self.algorithm.eval_source
        run.ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.num_devices)
        run.seed, policy.layout.origins = run.ranks.gather((run.seed, policy.layout.origins))[0]
        layers = [each for each in pl_module.modules() if not each.__module__.startswith("torch.")]
        run.watch.is_needed = not all(map(is_stock, [*layers, *trainer.callbacks]))

        is_fit = stage == TrainerFn.FITTING
        if not is_fit:
            session.cleanup.enter_context(host.suited_to(policy, options.n_eval_envs))
        share = 0 if is_fit and not session.pacing.evaluates else self._share()
        size = max(1, min(options.n_eval_envs, share))
        calls = run.evaluation_calls if is_fit else CallLog()  # A test scores the task as given.
        envs = EvaluationEnvs(source, policy.layout, size, calls, lambda: session.training_envs)
        session.cleanup.callback(envs.close)
        session.evaluator = Evaluator(
            policy,
            envs,
            run,
            share=share,
            greedy=options.eval_deterministic,
            step_limit=evaluation_limit(options.max_eval_episode_steps, source.time_limit),
            may_trace=options.compile is not False,
        )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lightning_internals.set_step_counters(trainer, self.progress)

    on_test_start = on_validation_start

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        *_: Any,
        **__: Any,
    ) -> None:
        _log(pl_module, "eval", batch)
        if trainer.state.fn == TrainerFn.FITTING:
            self.progress.count_evaluation(statistics.fmean(episode.score for episode in batch))
            trainer.should_stop |= self.session.pacing.finished

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        *_: Any,
        **__: Any,
    ) -> None:
        score = Score.of([episode.score for episode in batch])
        spread = {"episode_return_std": score.deviation, "episode_return_ci95": score.margin}
        _log(pl_module, "test", batch, **spread)
        say(str(score))
        for key, how in self.options.info_gatherings.items():
            values = [episode.report[key] for episode in batch if key in episode.report]
            found = values and f"mean {statistics.fmean(values):.6g} over {len(values)} episode(s)"
            say(f"{key} ({how} of each episode): {found or 'never in info'}")

    def _share(self) -> int:
        """Instances that run through one series of episodes would repeat it on every rank."""
        episodes, ranks = self.options.n_eval_episodes, self.run.ranks
        with seeding.globals_restored():
            if episodes > 1 and self.algorithm.eval_source.habits.carries_on:
                return 0 if ranks.index else episodes
        return len(range(ranks.index, episodes, ranks.count))


def _log(pl_module: LightningModule, prefix: str, episodes: list[Episode], **more: float) -> None:
    figures = {name: mean for name, mean, _ in episode_figures(episodes)} | more
    tagged = {f"{prefix}/{name}": value for name, value in figures.items()}
    pl_module.log_dict(tagged, batch_size=len(episodes), sync_dist=True)
