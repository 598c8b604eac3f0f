"""What the parsers of the commands without a Trainer share."""

import argparse
from typing import Any, NoReturn

from rl_lightning.cli.main import COMMANDS, PROGRAM
from rl_lightning.errors import OptionError, did_you_mean


class CommandParser(argparse.ArgumentParser):
    """Flags that are not given stay out of the result, so the function's own defaults apply."""

    def __init__(self, command: str, examples: str) -> None:
        super().__init__(
            f"{PROGRAM} {command}",
            usage="%(prog)s [flags]" if command != "plot" else "%(prog)s RUN [RUN ...] [flags]",
            description=COMMANDS[command],
            epilog=f"examples:\n{examples}".replace("$", f"  {PROGRAM} {command}"),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )

    def add_count(self, flag: str, help: str, **more: Any) -> None:
        self.add_argument(flag, type=whole_number, metavar="N", help=help, **more)

    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: ")[2].split()
        flags = [flag for action in self._actions for flag in action.option_strings]
        hint = did_you_mean(unknown[0].partition("=")[0], flags) if unknown else ""
        raise OptionError(f"{message[0].upper()}{message[1:]}.{hint or ' See --help.'}")


def whole_number(text: str) -> int:
    """Takes `1e3` too."""
    try:
        if float(text).is_integer():
            return int(float(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a whole number")
