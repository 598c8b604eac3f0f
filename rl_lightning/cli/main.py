"""The entry point. It imports nothing heavy until it knows that a command needs it."""

import argparse
import contextlib
import gc
import importlib
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence

import rl_lightning
from rl_lightning.errors import RLLightningError, UntrustedError, did_you_mean

PROGRAM = "python -m rl_lightning"
COMMANDS = {
    "fit": "Train an agent, or resume a run. With no arguments, PPO solves CartPole-v1.",
    "test": "Score a checkpoint on new episodes.",
    "plot": "Draw the curves of runs, or a heat map of a policy.",
    "record": "Record a policy as a GIF or MP4, or watch it live.",
    "export": "Write a policy as ONNX or for torch.export, to run without this package.",
    "seeds": "Train a config over many seeds, and report the interquartile mean.",
    "tune": "Search for better options with Optuna, and write a config that fit takes.",
    "configs": "List the shipped configs.",
}
_RUNNERS = {
    "fit": "trainer_commands",
    "test": "trainer_commands",
    "seeds": "study_commands",
    "tune": "study_commands",
}


def main(arguments: Sequence[str] | None = None) -> None:
    words = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    command, *flags = words
    if command not in COMMANDS:
        parser = _top_parser()
        if not command.startswith("-"):
            parser.error(f"There is no command '{command}'.{did_you_mean(command, COMMANDS)}")
        parser.parse_args([command])
        return
    with _without_collecting() if arguments is None else contextlib.nullcontext():
        runner = importlib.import_module(
            f"rl_lightning.cli.{_RUNNERS.get(command, 'report_commands')}"
        )
    try:
        runner.run(command, flags)
    except UntrustedError as error:
        cure = f"run:\n  {PROGRAM} {shlex.join(words)} --trust"
        sys.exit(f"Error: {UntrustedError(error.args[0], error.args[1], cure)}")
    except RLLightningError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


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
