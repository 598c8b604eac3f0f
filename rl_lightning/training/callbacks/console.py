"""What a run says when it begins and ends."""

import shlex
import signal
import time
from pathlib import Path

from lightning import LightningModule, Trainer

from rl_lightning import user_code
from rl_lightning.checkpoints import trust
from rl_lightning.checkpoints.run_folder import BEST, LAST
from rl_lightning.console import say, shown
from rl_lightning.reports.events import EVENT_FILES
from rl_lightning.training.session import SessionCallback

_MOST_NAMES = 30


class Console(SessionCallback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._began = time.monotonic()

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        algorithm, session, count = self.algorithm, self.session, self.run.ranks.count
        ranks = f" on each of {count} ranks" if count > 1 else ""
        where = f"{algorithm.n_envs} environment(s){ranks}, {pl_module.device.type}"
        say(f"{type(pl_module).__name__} on {algorithm.description.options['env']}: {where}.")
        if session.alone:
            say(f"Training and evaluation take turns on one instance, because {session.alone}.")
        if options := " and ".join(sorted(algorithm.env_source.normalizations)):
            say(f"The policy does the work of the normalising wrappers, by {options}.")
        if self.progress.timesteps:
            changed = "".join(f", {name}={new}" for name, (_, new) in session.changes.items())
            say(f"Resuming at step {self.progress.timesteps:,}{changed}.")
        if "total_timesteps" in session.changes and (values := algorithm.scheduled_values()):
            now = ", ".join(f"{name} to {value:.3g}" for name, value in values.items())
            say(f"Schedules now run over the new total_timesteps, which sets {now}.")
        if lost := sum(len(each.lost) for each in session.recoveries):
            say(
                f"{lost} environment(s) could not replay the episode in progress, and start a new "
                "one. All else is restored, but the run will differ from an unbroken one."
            )
        names = {name for each in session.recoveries for name in each.changed}
        if names := names.union(self.run.evaluation_calls.unsaved):
            say(
                f"Not restored in the environments: {', '.join(sorted(names)[:_MOST_NAMES])}. If "
                "that matters, give the class state_dict() and load_state_dict(state)."
            )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress, pacing, number = self.progress, self.session.pacing, self.session.signal
        if pacing.solved:
            outcome = f"Reached the reward threshold of {pacing.reward_threshold:g} after"
        elif pacing.finished:
            outcome = "Finished after"
        else:
            outcome = f"Stopped by {signal.Signals(number).name} at" if number else "Stopped at"
        say(
            f"{outcome} {progress.timesteps:,} steps, {progress.episodes:,} episodes and "
            f"{progress.updates:,} updates ({time.monotonic() - self._began:.1f} s)."
        )
        if progress.best_evaluation is not None:
            say(f"Best evaluation: {progress.best_evaluation:.1f}, at step {progress.best_at:,}.")
        if (folder := self.run.folder) is not None:
            say(f"Run folder: {shown(folder)}")
            for label, text in self._next_commands(folder).items():
                say(f"  {label + ':':8}{text}")

    def _next_commands(self, folder: Path) -> dict[str, str]:
        config, pacing = self.algorithm.description.config(self.run.settings), self.session.pacing
        needs_trust = bool(trust.code_in_config(config))

        def command(name: str, checkpoint: Path, *flags: str) -> str:
            words = [name, "--ckpt_path", shown(folder / checkpoint), *flags]
            return f"python -m rl_lightning {shlex.join(words + ['--trust'] * needs_trust)}"

        commands = {}
        if user_code.is_unsaved(config):  # Only the user's own program can build this run.
            if (folder / LAST).exists() and not pacing.finished:
                commands["Resume"] = f"trainer.fit(model, ckpt_path={shown(folder / LAST)!r})"
            if (folder / BEST).exists():
                commands["Load"] = f"load_policy({shown(folder / BEST)!r})"
        elif (folder / LAST).exists():
            if not pacing.finished:
                commands["Resume"] = command("fit", LAST)
            scored = BEST if (folder / BEST).exists() else LAST
            commands["Score"] = command("test", scored, "--model.n_eval_episodes", "100")
        if any(folder.glob(EVENT_FILES)):
            commands["Curves"] = f"tensorboard --logdir {shlex.quote(shown(folder))}"
        return commands
