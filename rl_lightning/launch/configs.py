"""Finding and reading YAML configs."""

import collections
import re
from pathlib import Path
from typing import Any

import yaml

from rl_lightning.errors import OptionError, did_you_mean

MAX_BYTES = 1_000_000
MAX_VALUES = 1_000_000
MAX_KEYS = 10_000

_PACKAGE = Path(__file__).parent.parent


class _Loader(yaml.SafeLoader):
    """Reads numbers as people write them, and refuses what YAML would silently misread."""

    def construct_number(self, node: yaml.ScalarNode) -> float:
        number = float(node.value)
        return int(number) if number.is_integer() and abs(number) < 2**53 else number

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """To YAML 1.1, 0100 is octal and 1:30 is base 60."""
        if ":" in node.value:
            return str(node.value)
        digits = node.value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else self.construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        counts = collections.Counter(key.value for key in keys)
        if len(keys) > MAX_KEYS:
            raise yaml.MarkedYAMLError(
                problem=f"a mapping has over {MAX_KEYS:,} keys", problem_mark=node.start_mark
            )
        for key in keys:
            if counts[key.value] > 1:
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' is set twice", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "!number", re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("!number", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: str(node.value))


def shipped_configs() -> dict[str, Path]:
    # A wheel holds them inside the package, and a checkout beside it.
    folder = _PACKAGE / "configs"
    if not folder.is_dir():
        folder = _PACKAGE.parent / "configs"
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(folder.glob("*/*.yaml"))}


def read_config(name: str) -> dict[str, Any]:
    """A YAML file, or a shipped config by its name."""
    path = Path(name).expanduser()
    if not path.exists() or path.is_dir():
        shipped = shipped_configs()
        key = name.removeprefix("configs/").removesuffix(".yaml").lower()
        if key not in shipped:
            hint = did_you_mean(key, shipped) or " The `configs` command lists the shipped ones."
            raise OptionError(f"'{name}' is neither a file nor a shipped config.{hint}")
        path = shipped[key]
    return read_mapping(path, "keys such as `model` and `trainer`")


def read_mapping(path: Path, keys: str) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # PyYAML itself reads a BOM, UTF-16 and CRLF.
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise OptionError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config.")
    mapping = parse_yaml(text, str(path))
    if not isinstance(mapping, dict):
        raise OptionError(f"{path} must be a mapping, with {keys}.")
    return mapping


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise OptionError(f"{source}{line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise OptionError(f"{source} is not text in UTF-8. Save it in that encoding.") from None
    except RecursionError:
        raise OptionError(f"{source} is nested too deeply.") from None
    pending = [value]
    for _ in range(MAX_VALUES):  # Aliases can make a small file endless.
        if not pending:
            return value
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
    raise OptionError(f"{source} expands to over {MAX_VALUES:,} values.")
