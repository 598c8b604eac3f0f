"""What a run says when it begins and ends."""

import os
import shlex
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_lightning import user_code
from rl_lightning.checkpoints import trust
from rl_lightning.experience.collector import Recovery
from rl_lightning.reports.events import EVENT_FILES
from rl_lightning.training import resume
from rl_lightning.training.pacing import Pacing
from rl_lightning.training.run_folder import BEST, LAST

if TYPE_CHECKING:
    from rl_lightning.algorithms.base import RLModule

_MOST_NAMES = 30


def opening(
    module: "RLModule", changes: Mapping[str, Any], recoveries: Sequence[Recovery], alone: str
) -> str:
    """`changes` are the options that differ from a resumed checkpoint's. `alone` is why the task
    allows only one instance, if so."""
    env = module.plain_options["env"]
    ranks = f" on each of {module.ranks.count} ranks" if module.ranks.count > 1 else ""
    where = f"{module.n_envs} environment(s){ranks}, {module.device.type}"
    lines = [f"{type(module).__name__} on {env}: {where}."]
    if alone:
        lines.append(f"Training and evaluation take turns on one instance, because {alone}.")
    if options := " and ".join(sorted(module.env_source.normalizations)):
        lines.append(f"The policy does the work of the normalising wrappers, by {options}.")
    if module.num_timesteps:
        changed = "".join(f", {name}={new}" for name, (_, new) in changes.items())
        lines.append(f"Resuming at step {module.num_timesteps:,}{changed}.")
    if "total_timesteps" in changes and (values := module.scheduled_values()):
        now = ", ".join(f"{name} to {value:.3g}" for name, value in values.items())
        lines.append(f"Schedules now run over the new total_timesteps, which sets {now}.")
    if lost := sum(len(each.lost) for each in recoveries):
        lines.append(
            f"{lost} environment(s) could not replay the episode in progress, and start a new one. "
            "All else is restored, but the run will differ from an unbroken one."
        )
    names = {name for each in recoveries for name in each.changed}
    if names := names.union(module.run_state.evaluation_calls.unsaved):
        lines.append(
            f"Not restored in the environments: {', '.join(sorted(names)[:_MOST_NAMES])}. If that "
            "matters, give the class state_dict() and load_state_dict(state)."
        )
    return "\n".join(lines)


def closing(module: "RLModule", pacing: Pacing, seconds: float, stopped_by: int | None) -> str:
    progress, folder = pacing.progress, module.run_folder
    if pacing.solved:
        outcome = f"Reached the reward threshold of {pacing.reward_threshold:g} after"
    elif pacing.finished:
        outcome = "Finished after"
    else:
        outcome = f"Stopped by {signal.Signals(stopped_by).name} at" if stopped_by else "Stopped at"
    lines = [
        f"{outcome} {progress.timesteps:,} steps, {progress.episodes:,} episodes and "
        f"{progress.updates:,} updates ({seconds:.1f} s)."
    ]
    if progress.best_evaluation is not None:
        lines.append(
            f"Best evaluation: {progress.best_evaluation:.1f}, at step {progress.best_at:,}."
        )
    if folder is not None:
        lines += [f"Run folder: {shown(folder)}", *_next_commands(module, pacing, folder)]
    return "\n".join(lines)


def shown(path: Path) -> str:
    """The path as a user would type it here."""
    return str(path.relative_to(os.getcwd()) if path.is_relative_to(os.getcwd()) else path)


def _next_commands(module: "RLModule", pacing: Pacing, folder: Path) -> list[str]:
    config = resume.run_config(module)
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
    return [f"  {label + ':':8}{text}" for label, text in commands.items()]
