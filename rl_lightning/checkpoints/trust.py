"""Which code a checkpoint's settings would import, beyond a short list that is known to be safe.

Anything that is not recognised counts as the user's own code, and needs their consent.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import rl_lightning
from rl_lightning.errors import UntrustedError
from rl_lightning.user_code import PART_OPTIONS

_SAFE = {
    r"torch\.optim(\.(adam|adamw|rmsprop|sgd))?": ("Adam", "AdamW", "RMSprop", "SGD"),
    r"gymnasium\.wrappers(\.(common|(stateful|transform)_(action|observation|reward)))?": (
        "ClipAction", "ClipReward", "FilterObservation", "FlattenObservation",
        "FrameStackObservation", "GrayscaleObservation", "MaxAndSkipObservation",
        "NormalizeObservation", "NormalizeReward", "RescaleAction", "RescaleObservation",
        "ReshapeObservation", "ResizeObservation", "StickyAction", "TimeAwareObservation",
        "TimeLimit",
    ),
    r"minigrid\.wrappers": ("FullyObsWrapper", "ImgObsWrapper"),
    r"lightning\.pytorch\.callbacks": ("EarlyStopping", "LearningRateMonitor", "ModelCheckpoint"),
    r"lightning\.pytorch\.loggers": ("CSVLogger", "TensorBoardLogger"),
}  # fmt: skip

_TRAINER_TEXT_SETTINGS = ("default_root_dir", "max_time")


def code_in_options(options: Mapping[str, Any]) -> list[str]:
    """The user's code that a module's options name."""
    names = [name for key in PART_OPTIONS for name in unsafe_parts(options.get(key))]
    for key, value in options.items():
        if key in (*PART_OPTIONS, "init_from") or key.endswith("_kwargs"):
            continue
        if isinstance(value, str) and ":" in value:
            names.append(value)
        elif isinstance(value, Mapping) and "class_path" in value:
            names.append(str(value["class_path"]))
    return names


def code_in_config(config: Mapping[str, Any]) -> list[str]:
    """The user's code that any part of a config names."""
    model = config.get("model", {})
    return [
        *unsafe_class(model.get("class_path"), "algorithms"),
        *code_in_options(model.get("init_args", {})),
        *code_in_trainer(config.get("trainer", {})),
    ]


def code_in_trainer(settings: Mapping[str, Any]) -> list[str]:
    """The user's code that Trainer settings name. LightningCLI imports any dotted text there."""
    names = []
    for key, value in settings.items():
        if "." in key:  # It would reach inside another setting.
            names.append(f"{key}={value}")
        elif not (key in _TRAINER_TEXT_SETTINGS and isinstance(value, str)):
            for item in value if isinstance(value, list) else [value]:
                if not _is_plain(item):
                    names += unsafe_parts([item]) or _nested_code(item)
    return names


def refuse_untrusted(names: list[str], path: object) -> None:
    if names:
        raise UntrustedError(path, list(dict.fromkeys(names)))


def unsafe_class(path: str | None, package: str) -> list[str]:
    """Of our own classes, only those of the `package` that is asked for count as safe."""
    ours = {f"rl_lightning.{name}" for name in rl_lightning.classes_in(package)}
    return [] if path is None or path in ours else [str(path)]


def unsafe_parts(value: Any) -> list[str]:
    parts = [] if value is None else value if isinstance(value, list | tuple) else [value]
    names = [
        str(part.get("class_path", part) if isinstance(part, dict) else part) for part in parts
    ]
    return [name for name in names if not _is_safe(name)]


def _is_safe(reference: str) -> bool:
    module, _, name = reference.replace(":", ".").rpartition(".")
    return any(re.fullmatch(pattern, module) and name in names for pattern, names in _SAFE.items())


def _is_plain(value: Any) -> bool:
    """A number, or a word such as `ddp`: no class, and no file that could name one."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"[a-z0-9_, -]*", value)) and not os.path.isfile(value)
    return value is None or isinstance(value, int | float)


def _nested_code(part: Any) -> Iterator[str]:
    """LightningCLI also builds a `class_path` among the arguments, even one written inside text."""
    if isinstance(part, dict):
        arguments = {key: value for key, value in part.items() if key != "class_path"}
        may_name_a_class = re.search(r"class_path|\\[xuU]|://|::", repr(arguments))
        if may_name_a_class or arguments.keys() - {"init_args"}:
            yield repr(arguments)
