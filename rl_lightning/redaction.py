"""What stays out of a run's files: keys, tokens and passwords, and in `best.ckpt` local paths."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rl_lightning.errors import OptionError

SECRET = "<secret>"
LOCAL_PATH = "<local path>"

_SURE = re.compile(
    r"(^|_)(pass(word|wd|phrase|code)?|pwd?|secrets?|credentials?|auth(ori[sz]ation)?|bearer|jwt"
    r"|cookies?|login|(api|access|secret|private|licen[cs]e|auth)_?(keys?|token)|token)$|password"
)
_INSIDE_NAME = re.compile(r"(^|_)(secret|tokens?|(api|access|private)_?keys?)(_|$)")
_COUNT_OR_SYMBOL = re.compile(
    r"(^|_)(n|num|max|per|use|pad|eos|bos|unk|sep|cls|mask|start|end|stop|special)_(tokens?|pass|auth)"
    r"|_(ids?|file|path|name|env|type|mode)$"
)
_WORD = re.compile(r"[a-z_./]{1,24}")
_INSIDE_TEXT = re.compile(
    r"://[^/\s@]*:[^/\s@]+@|https?://[^/\s@]+@|://[^/\s@:]{16,}@|\bBearer \S"
    r"|(^|[?&; ])(--)?[\w-]*(key|token|password|pwd|secret|sig(nature)?)=[^&;\s]"
    r"|(api.?key|token|password|secret)(\"\s*:\s*\"|'\s*:\s*')|--[\w-]*(key|token|password) \S",
    re.IGNORECASE,
)


def is_secret(name: object, value: object) -> bool:
    """By its name, such as `api_key`, or because it is an address with a password inside."""
    if isinstance(value, str) and _INSIDE_TEXT.search(value):
        return True
    if isinstance(value, bool | float | None) or (isinstance(value, int) and value < 1000):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", str(name)).lower().rstrip("_0123456789")
    is_text = isinstance(value[0] if isinstance(value, list | tuple) and value else value, str)
    if _SURE.search(words) or (is_text and _INSIDE_NAME.search(words)):
        is_empty = isinstance(value, str | list | tuple | dict) and not value
        return not (is_empty or _COUNT_OR_SYMBOL.search(words))
    # Many a key, such as goal_key="desired_goal", only names an entry.
    is_key = words.rpartition("_")[2] == "key" and isinstance(value, str)
    return is_key and len(str(value)) > 5 and not _WORD.fullmatch(str(value))


def without_secrets(data: Any, name: object = "") -> Any:
    return _replaced(data, name, is_secret, SECRET)


def without_paths(data: Any) -> Any:
    return _replaced(data, "", _is_local_path, LOCAL_PATH)


def require_nothing_withheld(data: Any, section: str) -> None:
    """For settings that have come from a file. `section` begins their flags."""
    for name, mark in withheld(data):
        what = "a secret, which no file holds" if mark == SECRET else "a path on another machine"
        raise OptionError(f"{name} is {what}. Give it again, as with --{section}.{name} VALUE.")


def filled_in(data: Any, source: Any) -> Any:
    """With what `source` has in the same place, wherever a value was left out."""
    if isinstance(data, dict) and isinstance(source, dict):
        return {key: filled_in(item, source.get(key, item)) for key, item in data.items()}
    if isinstance(data, list | tuple) and type(source) is type(data) and len(source) == len(data):
        return type(data)(map(filled_in, data, source))
    return source if isinstance(data, str) and data in (SECRET, LOCAL_PATH) else data


def given_again(options: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Giving a secret again, in arguments such as `env_kwargs`, drops none of the others."""
    amended = dict(options)
    for name, value in options.items():
        if isinstance(value, dict) and any(withheld(earlier := saved.get(name))):
            rest = {
                key: item for key, item in dict(earlier or {}).items() if not any(withheld(item))
            }
            amended[name] = rest | value
    return amended


def withheld(data: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """The dotted name of each value that was left out, and the mark that stands in its place."""
    if isinstance(data, Mapping):
        for key, item in data.items():
            yield from withheld(item, f"{name}.{key}".lstrip("."))
    elif isinstance(data, list | tuple):
        yield from ((name, mark) for item in data for _, mark in withheld(item))
    elif isinstance(data, str) and data in (SECRET, LOCAL_PATH):
        yield name, data


def _is_local_path(_: object, value: object) -> bool:
    """A name such as ROS's `/cmd_vel` only looks like one."""
    if isinstance(value, dict):
        return any(_is_local_path("", key) for key in value)
    tops = (
        re.findall(r"(?:^|[=, ]|file://|sqlite:///)((?:\w:)?[/\\]+[^/\\]+)", value)
        if isinstance(value, str)
        else []
    )
    return any(map(os.path.exists, tops))


def _replaced(data: Any, name: object, applies: Callable[[object, Any], bool], mark: str) -> Any:
    if applies(name, data):
        return mark
    if isinstance(data, dict):
        return {key: _replaced(item, key, applies, mark) for key, item in data.items()}
    if isinstance(data, list | tuple):
        # In a pair, and after a flag, the item before is the name.
        names = [
            "",
            *(
                each if isinstance(each, str) and (len(data) == 2 or each[:2] == "--") else ""
                for each in data
            ),
        ]
        items = [_replaced(item, names[n], applies, mark) for n, item in enumerate(data)]
        return items if isinstance(data, list) else tuple(items)
    return data
