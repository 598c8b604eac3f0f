"""The part of `--help` that lists a module's options."""

import inspect
import textwrap
from collections.abc import Iterator

import yaml

from rl_lightning.algorithms.base import RLModule
from rl_lightning.training.options import Options


def option_rows(options: type[Options]) -> Iterator[tuple[str, str, str]]:
    """Each option's name, its default as YAML, and its description."""
    defaults = options.parse({}).to_data()
    # An algorithm that only changes a default leaves the description to a base class.
    lineage = [kind.model_fields for kind in options.__mro__ if issubclass(kind, Options)]
    for name in options.model_fields:
        given = (fields[name].description for fields in lineage if name in fields)
        description = next(filter(None, given), "")
        default = yaml.safe_dump([defaults[name]], default_flow_style=True, sort_keys=False)
        yield name, default.strip()[1:-1], " ".join(description.split())


def describe_options(module_class: type[RLModule]) -> str:
    lines = [f"Options of {module_class.__name__}, with their defaults:"]
    for name, default, description in option_rows(module_class.options_class):
        lines.append(f"  --model.{name} {default}")
        lines += textwrap.wrap(description, 100, initial_indent=" " * 8, subsequent_indent=" " * 8)
    for parameter in inspect.signature(module_class).parameters.values():
        if parameter.name != "env" and parameter.kind is not parameter.VAR_KEYWORD:
            lines.append(f"  --model.{parameter.name}")
    return "\n".join(lines)
