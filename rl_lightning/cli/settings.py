"""One config from its layers: flags beat config files, which beat a checkpoint's settings."""

import dataclasses
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rl_lightning import user_code
from rl_lightning.checkpoints import trust
from rl_lightning.checkpoints.file import SECTION, read_checkpoint
from rl_lightning.cli.configs import parse_yaml, read_config
from rl_lightning.errors import CheckpointError, OptionError, did_you_mean
from rl_lightning.training.resume import arguments_not_given

DEFAULT_CONFIG = "ppo/cartpole"

_SECTIONS = ("model", "trainer", "seed_everything", "ckpt_path")
_OWN_FLAGS = (
    "config", "model", "ckpt_path", "seed_everything",
    "trainer.max_steps", "trainer.min_steps",  # LightningCLI would refuse 1e6 for these.
)  # fmt: skip
_TEXT_OPTIONS = ("env", "eval_env", "init_from")
_LIMITS = ("max_time", "max_steps", "max_epochs")
"""Trainer settings that a resumed run does not inherit: they are why it stopped."""


@dataclasses.dataclass
class Settings:
    """The module's options never reach LightningCLI's parser, which imports whatever looks like a
    class. The module checks them itself, with the same messages as in Python."""

    class_path: str | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    trainer: dict[str, Any] = dataclasses.field(default_factory=dict)
    seed: Any = None
    ckpt_path: str | None = None
    trusted: bool = False
    other_flags: list[str] = dataclasses.field(default_factory=list)
    """For LightningCLI: the Trainer's flags, and such as `--print_config`."""

    def apply_config(self, config: dict[str, Any], source: str) -> None:
        for key, value in config.items():
            section = str(key).partition(".")[0]
            if section not in _SECTIONS:
                hint = did_you_mean(section, _SECTIONS) or " A module's options go under `model`."
                raise OptionError(f"{source} has an unknown key '{key}'.{hint}")
            if value is not None or section != key:
                self.apply(key, value)

    def apply(self, key: str, value: Any) -> None:
        section, _, rest = key.partition(".")
        if section == "seed_everything":
            self.seed = value
        elif section == "ckpt_path":
            self.ckpt_path = str(value)
        elif section == "trainer":
            self.trainer |= {rest: value} if rest else _mapping(value, key)
        elif rest in ("", "init_args"):
            entries = (
                {"class_path": value} if isinstance(value, str) else _mapping(value or {}, key)
            )
            for name, item in entries.items():
                self.apply(f"model.{name}", item)
        elif rest == "class_path":
            self.class_path = str(value)
        else:
            self._set_option(rest.removeprefix("init_args.").split("."), value)

    def _set_option(self, path: list[str], value: Any) -> None:
        place = self.options
        for name in path[:-1]:
            if not isinstance(place.get(name), dict):
                place[name] = {}
            place = place[name]
        place[path[-1]] = value


def gather_settings(command: str, arguments: Sequence[str]) -> Settings:
    settings = Settings()
    flags = list(_take_own_flags(arguments, settings))
    names = [value for key, value in flags if key == "config"]
    given = {key.replace(".init_args", "") for key, _ in flags}
    if (
        command == "fit"
        and not names
        and not given & {"model", "model.class_path", "model.env", "ckpt_path"}
    ):
        names = [DEFAULT_CONFIG]
    for name in names:
        settings.apply_config(read_config(name), name)
    for key, text in flags:
        if key != "config":
            is_text = (
                key in ("ckpt_path", "model.class_path") or key.rpartition(".")[2] in _TEXT_OPTIONS
            )
            settings.apply(
                key, text if is_text and text != "null" else parse_yaml(text, f"--{key}")
            )
    if settings.ckpt_path is not None:
        settings.ckpt_path = str(Path(settings.ckpt_path).expanduser())
        _fill_from_checkpoint(settings, settings.ckpt_path, command, arguments)
    return settings


def _take_own_flags(arguments: Sequence[str], settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields the flags that are merged here, and leaves the others in `settings`."""
    words = iter(arguments)
    for word in words:
        key, has_value, value = (
            ("--config" if word == "-c" else word).removeprefix("--").partition("=")
        )
        if word == "--trust":
            settings.trusted = True
        elif key == "model.help":
            settings.other_flags.append("--help")
            if name := value or next(words, ""):
                yield "model", name
        elif word.startswith("-") and (key.partition(".")[0] in _OWN_FLAGS or key in _OWN_FLAGS):
            if not has_value and (value := next(words, "--")).startswith("--"):
                raise OptionError(f"--{key} needs a value.")
            yield key, value
        else:
            settings.other_flags.append(word)


def _fill_from_checkpoint(
    settings: Settings, path: str, command: str, arguments: Sequence[str]
) -> None:
    checkpoint = read_checkpoint(path)
    section = checkpoint[SECTION]
    model: dict[str, Any] = {"init_args": arguments_not_given(checkpoint, settings.options, path)}
    if (
        name := (settings.class_path or "").rpartition(".")[2]
    ) in trust.ALGORITHMS and name != section["algorithm"]:
        raise CheckpointError(f"{path} comes from a {section['algorithm']}, not a {name}.")
    if settings.class_path is None:
        model["class_path"] = section["class_path"]
    trainer = (
        _inherited_trainer(settings, section["settings"].get("trainer", {}), path)
        if command == "fit"
        else {}
    )

    inherited = {"model": model, "trainer": trainer}
    if user_code.is_unsaved(inherited):
        raise CheckpointError(
            f"{path} names code that only the script which trained it has "
            f"({', '.join(trust.code_in_config(inherited))}). Use it from that script, or name the "
            "code with flags such as --model.env my_module:make_env."
        )
    if not settings.trusted:
        again = shlex.join(["python", "-m", "rl_lightning", command, *arguments, "--trust"])
        trust.refuse_untrusted(trust.code_in_config(inherited), path, f"run:\n  {again}")

    saved_seed = section["settings"].get("seed_everything")
    if (
        command == "fit"
        and settings.seed not in (None, saved_seed)
        and not isinstance(settings.seed, bool)
    ):
        raise CheckpointError(
            f"A resumed run cannot change seed_everything (from {saved_seed} to {settings.seed}): "
            "it goes on with its saved random streams."
        )
    settings.seed = (
        settings.seed if settings.seed is not None or saved_seed is None else int(saved_seed)
    )
    settings.class_path = model.get("class_path", settings.class_path)
    settings.options = model["init_args"] | settings.options
    settings.trainer = trainer | settings.trainer


def _inherited_trainer(settings: Settings, saved: dict[str, Any], path: str) -> dict[str, Any]:
    flagged = [word.removeprefix("--trainer.").partition("=")[0] for word in settings.other_flags]
    dropped = {*_LIMITS, *settings.trainer, *flagged}
    root = saved.get("default_root_dir")
    if not (root and Path(path).resolve().is_relative_to(Path(root).resolve())):
        dropped.add("default_root_dir")  # The checkpoint has moved.
    return {key: value for key, value in saved.items() if key not in dropped}


def _mapping(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise OptionError(f"`{key}` must be a mapping of names to values, not {value!r}.")
    return value
