"""The lowest layer of a command's settings: those that its checkpoint holds."""

from pathlib import Path
from typing import Any

import rl_lightning
from rl_lightning import user_code
from rl_lightning.checkpoints import trust
from rl_lightning.checkpoints.description import arguments_not_given, check_algorithm
from rl_lightning.checkpoints.file import SECTION, read_with_paths
from rl_lightning.errors import CheckpointError
from rl_lightning.launch.settings import Settings, as_mapping
from rl_lightning.redaction import withheld

_LIMITS = ("max_time", "max_steps", "max_epochs")
"""Trainer settings that a resumed run does not inherit: they are why it stopped."""


def inherit(settings: Settings, path: str, *, resuming: bool) -> None:
    """Fills in what `settings` leaves open, unless that would import code without consent."""
    checkpoint = read_with_paths(path)
    section = checkpoint[SECTION]
    name = (settings.class_path or "").rpartition(".")[2]
    if name in rl_lightning.classes_in("algorithms"):
        check_algorithm(name, checkpoint, path)

    replaced = settings.options.keys() - settings.amended
    if not resuming and "env" in replaced:
        replaced.add("eval_env")  # Or the test would not run on the environment that was named.
    model: dict[str, Any] = {"init_args": arguments_not_given(checkpoint, replaced, path)}
    if settings.class_path is None:
        model["class_path"] = section["class_path"]
    trainer = _trainer_settings(settings, section["settings"], path) if resuming else {}
    _check_code({"model": model, "trainer": trainer}, settings.trusted, path)

    seed = section["settings"].get("seed_everything")
    if settings.seed is None:
        settings.seed = seed
    elif resuming and settings.seed != seed:
        raise CheckpointError(
            f"A resumed run cannot change seed_everything (from {seed} to {settings.seed}): it "
            "goes on with its saved random streams."
        )
    settings.class_path = model.get("class_path", settings.class_path)
    if not resuming:
        _carry_to_evaluation(settings, checkpoint["hyper_parameters"], model["init_args"])
    settings.options = _merge(model["init_args"], settings.options)
    settings.trainer = trainer | settings.trainer


def _carry_to_evaluation(settings: Settings, saved: dict[str, Any], kept: dict[str, Any]) -> None:
    """A test plays only the evaluation's task, so a change to `env_kwargs` must reach that."""
    given = settings.options.get("env_kwargs")
    if isinstance(given, dict) and (kept.get("eval_env") or kept.get("eval_env_kwargs")):
        before, own = saved["env_kwargs"], saved["eval_env_kwargs"]
        changed = {
            key: value
            for key, value in given.items()
            if before.get(key) != value and not any(withheld(before.get(key)))
        }
        kept["eval_env_kwargs"] = own | changed


def _check_code(inherited: dict[str, Any], trusted: bool, path: str) -> None:
    names = trust.code_in_config(inherited)
    if user_code.is_unsaved(inherited):
        raise CheckpointError(
            f"{path} names code that only the script which trained it has ({', '.join(names)}). "
            "Use it from that script, or name the code with flags such as --model.env module:name."
        )
    if not trusted:
        trust.refuse_untrusted(names, path)


def _trainer_settings(settings: Settings, saved: dict[str, Any], path: str) -> dict[str, Any]:
    trainer = saved.get("trainer", {})
    flagged = [word.removeprefix("--trainer.").partition("=")[0] for word in settings.other_flags]
    dropped = {*_LIMITS, *settings.trainer, *flagged}
    root = trainer.get("default_root_dir")
    if not (root and Path(path).resolve().is_relative_to(Path(root).resolve())):
        dropped.add("default_root_dir")  # The checkpoint has moved.
    return {key: value for key, value in trainer.items() if key not in dropped}


def _merge(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    return saved | {
        key: _merge(as_mapping(key, saved.get(key)), value) if isinstance(value, dict) else value
        for key, value in given.items()
    }
