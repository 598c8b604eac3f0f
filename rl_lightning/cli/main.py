"""The entry point. It imports nothing heavy until it knows that a command needs it."""

import argparse
import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence

import rl_lightning
from rl_lightning.cli.configs import shipped_configs
from rl_lightning.errors import RLLightningError, did_you_mean

PROGRAM = "python -m rl_lightning"
COMMANDS = {
    "fit": "Train an agent, or resume a run. With no arguments, PPO solves CartPole-v1.",
    "test": "Score a checkpoint on new episodes.",
    "configs": "List the shipped configs.",
}


def main(arguments: Sequence[str] | None = None) -> None:
    command, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command not in COMMANDS:
        parser = _top_parser()
        if not command.startswith("-"):
            parser.error(f"There is no command '{command}'.{did_you_mean(command, COMMANDS)}")
        parser.parse_args([command])
    elif command == "configs":
        for name, path in shipped_configs().items():
            print(f"{name:32}{path.read_text().splitlines()[0].removeprefix('# ')}")
    else:
        with _without_collecting() if arguments is None else contextlib.nullcontext():
            from rl_lightning.cli.trainer_commands import run
        try:
            run(command, flags)
        except RLLightningError as error:
            sys.exit(f"Error: {error}")


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Importing makes objects that last as long as the program, and looking them over is slow."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        PROGRAM,
        description=rl_lightning.__doc__,
        epilog="Each command has a --help of its own.",
    )
    parser.add_argument("--version", action="version", version=rl_lightning.__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, description in COMMANDS.items():
        commands.add_parser(name, help=description)
    return parser
