"""A command's settings from its config files and flags. Flags win, wherever they stand."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_lightning.errors import OptionError, did_you_mean
from rl_lightning.launch.configs import parse_yaml, read_config
from rl_lightning.redaction import without_secrets
from rl_lightning.user_code import PART_OPTIONS, describe_option

DEFAULT_CONFIG = "ppo/cartpole"

_SECTIONS = ("model", "trainer", "seed_everything", "ckpt_path")
_OWN_FLAGS = (
    "config", "model", "ckpt_path", "seed_everything",
    "trainer.max_steps", "trainer.min_steps",  # LightningCLI would refuse 1e6 for these.
)  # fmt: skip
_TASK_FLAGS = ("config", "model", "model.class_path", "model.env", "ckpt_path")
_TEXT_FLAGS = ("ckpt_path", "class_path", "env", "eval_env", "init_from", "demonstrations")


@dataclasses.dataclass
class Settings:
    """The module's options never reach LightningCLI's parser, which imports whatever looks like a
    class. The module checks them itself, with the same messages as in Python."""

    class_path: str | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    amended: set[str] = dataclasses.field(default_factory=set)
    """Options of which only some keys were given, as by `--model.env_kwargs.size`."""
    trainer: dict[str, Any] = dataclasses.field(default_factory=dict)
    seed: Any = None
    ckpt_path: str | None = None
    trusted: bool = False
    files: list[Path] = dataclasses.field(default_factory=list)
    other_flags: list[str] = dataclasses.field(default_factory=list)
    """For LightningCLI: the Trainer's flags, and such as `--print_config`."""

    @classmethod
    def of(cls, config: "Config", options: Mapping[str, Any] | None = None) -> "Settings":
        """`options` replace the module's. A name may reach inside one, as `env_kwargs.size`."""
        if isinstance(config, Settings):
            settings = dataclasses.replace(config, **_copied(vars(config)))
        elif isinstance(config, Mapping):
            settings = cls()
            settings.apply_config(_copied(dict(config)), "The config")
        else:
            settings = cls()
            settings.apply_file(os.fspath(config))
        for name, value in (options or {}).items():
            settings.apply(f"model.{name}", _copied(value))
        return settings

    def to_config(self) -> dict[str, Any]:
        """Only what somebody chose, without the seed, as plain data."""
        options = {name: describe_option(name, value) for name, value in self.options.items()}
        config = {"model": {"class_path": self.class_path or "PPOModule", "init_args": options}}
        return config | ({"trainer": without_secrets(self.trainer)} if self.trainer else {})

    def apply_file(self, name: str) -> None:
        self.files.append(Path(name).expanduser().resolve())
        self.apply_config(read_config(name), name)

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
            value = parse_yaml(value, key) if isinstance(value, str) else value
            self.seed = None if isinstance(value, bool) else value  # As in Lightning's configs.
        elif section == "ckpt_path":
            self.ckpt_path = os.path.expanduser(str(value))
        elif section == "trainer":
            self.trainer |= {rest: value} if rest else _mapping(value, key)
        elif rest in ("", "init_args"):
            entries = {"class_path": value} if isinstance(value, str) else value or {}
            for name, item in _mapping(entries, key).items():
                self.apply(f"model.{name}", item)
        elif rest == "class_path":
            self.class_path = str(value)
        else:
            self._set_option(rest.removeprefix("init_args.").split("."), value)

    def _set_option(self, path: list[str], value: Any) -> None:
        if len(path) == 1:
            self.amended.discard(path[0])
        elif path[0] not in self.options:
            self.amended.add(path[0])
        place = self.options
        for name in path[:-1]:
            place[name] = as_mapping(name, place.get(name))
            place = place[name]
        place[path[-1]] = value


Config = str | os.PathLike[str] | Mapping[str, Any] | Settings
"""The name of a shipped config, a YAML file, or what such a file holds."""


def as_mapping(name: str, value: Any) -> dict[str, Any]:
    """An option in its long form, so that a flag can change one key and keep the rest."""
    if isinstance(value, dict):
        return value
    if name == "info_keys" and value:
        return dict.fromkeys([value] if isinstance(value, str) else value, "last")
    if name in PART_OPTIONS and isinstance(value, str):
        return {"class_path": value}
    if value is not None and not name.endswith("_kwargs"):  # Any other is the start of a schedule.
        data = describe_option(name, value)
        start = data.removeprefix("lin_") if isinstance(data, str) else data
        return data if isinstance(data, dict) else {"start": start}
    return {}


def gather_settings(arguments: Sequence[str], *, has_default: bool) -> Settings:
    """With `has_default`, flags that name no task amend the default config."""
    settings = Settings()
    flags = list(_take_own_flags(arguments, settings))
    names = [value for key, value in flags if key == "config"]
    names_a_task = any(key.replace(".init_args", "") in _TASK_FLAGS for key, _ in flags)
    if has_default and not names_a_task:
        names = [DEFAULT_CONFIG]
    for name in names:
        settings.apply_file(name)
    for key, text in flags:
        if key != "config":
            is_data = text == "null" or (text.startswith("{") and "class_path" in text)
            is_text = key.rpartition(".")[2] in _TEXT_FLAGS and not is_data
            settings.apply(key, text if is_text else parse_yaml(text, f"--{key}"))
    return settings


def _take_own_flags(arguments: Sequence[str], settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields the flags that are merged here, and leaves the others in `settings`."""
    words = iter(arguments)
    for word in words:
        flag = "--config" if word == "-c" else word
        key, has_value, value = flag.removeprefix("--").partition("=")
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


def _copied(value: Any) -> Any:
    """Only the containers. A deep copy of an environment can be another task."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, set) else value


def _mapping(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise OptionError(f"`{key}` must be a mapping of names to values, not {value!r}.")
    return value
