"""A search space: for each option, a list of choices or a range."""

import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from rl_lightning.algorithms.base import RLModule
from rl_lightning.errors import OptionError
from rl_lightning.launch.configs import read_mapping
from rl_lightning.launch.lightning_cli import RLCLI, quiet_lightning
from rl_lightning.launch.settings import Settings
from rl_lightning.updates.schedules import Schedule

_FORMS = "a list of choices, or {low: ..., high: ...} with perhaps log or step"


class Range(pydantic.BaseModel, extra="forbid", allow_inf_nan=False, defer_build=True):
    low: int | float
    high: int | float
    log: bool = False
    step: pydantic.PositiveInt | pydantic.PositiveFloat | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> "Range":
        if self.low >= self.high:
            raise ValueError("low must be below high")
        if self.log and (self.low <= 0 or self.step is not None):
            raise ValueError("log needs a low above 0, and takes no step")
        return self


class Space:
    def __init__(
        self,
        given: str | os.PathLike[str] | Mapping[str, Any] | None,
        settings: Settings,
        module: RLModule,
    ) -> None:
        """Tries every choice and end of a range on the options, so a bad one fails at once."""
        if given is None:
            given = module.options.search_space
        elif not isinstance(given, Mapping):
            given = read_mapping(Path(given).expanduser(), "the names of options as keys")
        if not given:
            raise OptionError("The space is empty.")
        self.entries = {
            str(name).removeprefix("model.").removeprefix("init_args."): _parse(name, entry)
            for name, entry in given.items()
        }
        fields = type(module.options).model_fields
        self._whole = set()
        for name, entry in self.entries.items():
            for value in entry if isinstance(entry, list) else (entry.low, entry.high):
                amended = Settings.of(settings, {name: value})
                if name.partition(".")[0] not in fields.keys() - {"env_kwargs"}:
                    with quiet_lightning():
                        RLCLI(amended)  # Only building the module can tell.
                options = type(module.options).parse(
                    {key: item for key, item in amended.options.items() if key in fields}
                )
            if isinstance(entry, Range) and _takes_whole_numbers(
                name, entry, options, type(module)
            ):
                if entry.step is not None and entry.step % 1:
                    raise OptionError(f"In the space, {name} needs a whole step, not {entry.step}.")
                self._whole.add(name)

    def to_data(self) -> dict[str, Any]:
        return {
            name: entry if isinstance(entry, list) else entry.model_dump(exclude_defaults=True)
            for name, entry in self.entries.items()
        }

    def suggest(self, trial: Any) -> dict[str, Any]:
        values = {}
        for name, entry in self.entries.items():
            if isinstance(entry, list):  # As text, since Optuna stores no lists or mappings.
                texts = list(dict.fromkeys(json.dumps(choice) for choice in entry))
                values[name] = json.loads(trial.suggest_categorical(name, texts))
            elif name in self._whole:
                low, high, step = int(entry.low), int(entry.high), int(entry.step or 1)
                values[name] = trial.suggest_int(name, low, high, step=step, log=entry.log)
            else:
                value = trial.suggest_float(
                    name, entry.low, entry.high, step=entry.step, log=entry.log
                )
                digits = 10 if entry.step else 3 + _shared_digits(entry)
                values[name] = min(max(float(f"{value:.{digits}g}"), entry.low), entry.high)
        return values


def _parse(name: Any, entry: Any) -> list[Any] | Range:
    if isinstance(entry, Mapping) and entry.keys() == {"choices"}:
        entry = entry["choices"]
    if isinstance(entry, list | tuple) and entry:
        try:
            return json.loads(json.dumps(entry))
        except TypeError:
            raise OptionError(f"The choices for {name} must be data, as in a config.") from None
    if not isinstance(entry, Mapping):
        raise OptionError(f"In the space, {name} must be {_FORMS}, not {entry!r}.")
    try:
        return Range.model_validate(entry)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        reason = ": ".join(
            [*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")]
        )
        raise OptionError(f"In the space, {name} must be {_FORMS} ({reason}).") from None


def _takes_whole_numbers(name: str, entry: Range, options: Any, module_class: type) -> bool:
    """The option's own type decides, so that 0 to 1 means any share. Else, how it is written."""
    if isinstance(getattr(options, name.partition(".")[0], None), Schedule):
        return False
    if name in type(options).model_fields:
        return isinstance(getattr(options, name), int)
    parameter = inspect.signature(module_class).parameters.get(name)
    if parameter and (parameter.annotation in (float, "float") or type(parameter.default) is float):
        return False
    return all(isinstance(number, int) for number in (entry.low, entry.high, entry.step or 1))


def _shared_digits(entry: Range) -> int:
    """The leading digits that say nothing in a range as narrow as 0.99 to 0.999."""
    size = max(abs(entry.low), abs(entry.high))
    return len(str(int(size / (entry.high - entry.low)))) - 1
