"""`fit` and `test`, on LightningCLI."""

import logging
import re
import secrets
import shlex
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import yaml
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import rl_lightning
from rl_lightning import user_code
from rl_lightning.algorithms.base import RLModule
from rl_lightning.checkpoints.trust import ALGORITHMS
from rl_lightning.cli.help import describe_options
from rl_lightning.cli.inheritance import inherit
from rl_lightning.cli.main import COMMANDS, PROGRAM
from rl_lightning.cli.settings import Settings, gather_settings
from rl_lightning.errors import OptionError, did_you_mean
from rl_lightning.training.resume import run_config

_USAGE = """\
  --config NAME_OR_FILE   A shipped config, such as dqn/cartpole, or a YAML file. May be repeated.
  --model CLASS           PPOModule, DQNModule, REINFORCEModule, or your subclass as module:Class.
  --ckpt_path FILE        The checkpoint to resume or to test. It supplies all other settings.
  --trust                 Let the checkpoint import the code of yours that it names.
  --seed_everything N     One seed gives one result. Without it, one is drawn and saved.
  --trainer.NAME VALUE    Any argument of Lightning's Trainer, such as accelerator, devices,
                          strategy, precision, default_root_dir or max_time. See --trainer.help.
  --print_config          Print the merged config, and exit.

Flags beat configs, which beat the checkpoint's settings."""


def run(command: str, arguments: Sequence[str]) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "GPU available but not used")

    settings = gather_settings(command, arguments)
    if settings.ckpt_path is not None:
        typed = f"{PROGRAM} {shlex.join([command, *arguments])}"
        inherit(settings, settings.ckpt_path, resuming=command == "fit", command_line=typed)
    module_class = _module_class(settings.class_path or "PPOModule")
    if {"-h", "--help"} & set(settings.other_flags):
        print(f"usage: {PROGRAM} {command} [flags]\n\n{COMMANDS[command]}\n\n{_USAGE}\n")
        print(describe_options(module_class))
        return
    if command == "test" and settings.ckpt_path is None:
        raise OptionError("test needs a checkpoint: --ckpt_path RUN/checkpoints/best.ckpt")
    cli = RLCLI(module_class, settings, command)
    if cli.prints_config:
        return
    if command == "fit":
        cli.trainer.fit(cli.model, ckpt_path=settings.ckpt_path)
    else:
        cli.trainer.test(cli.model, ckpt_path=settings.ckpt_path, verbose=False)


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        unknown = re.search(
            r"(?:[Uu]nrecognized arguments: |(?:key|option) ')(\S+?)(?:[ =']|$)", message
        )
        names = [action.dest for action in self._actions] + [
            "config",
            "model",
            "ckpt_path",
            "trust",
        ]
        hint = did_you_mean(unknown[1].lstrip("-"), names) if unknown else ""
        if unknown and not hint and "trainer" not in message:
            hint = f" A module's option is written --model.{unknown[1].lstrip('-')}."
        raise OptionError(f"{message.strip().rstrip('.')}.{hint}")


class RLCLI(LightningCLI):
    """Seeds the run, and builds the Trainer and the module."""

    def __init__(self, module_class: type[RLModule], settings: Settings, command: str) -> None:
        self._settings = settings
        self._command = command
        self.prints_config = any(flag.startswith("--print_config") for flag in settings.other_flags)
        super().__init__(
            module_class,
            save_config_callback=None,  # The run writes its own, from Python too.
            parser_class=_Parser,
            parser_kwargs={"prog": f"{PROGRAM} {command}"},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        settings = self._settings
        if "--trainer.help" in settings.other_flags:
            parser.print_help()
            sys.exit()
        seed = secrets.randbelow(2**32) if settings.seed is None else settings.seed
        if not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise OptionError(
                f"seed_everything must be a whole number from 0 to 2**32 - 1, not {seed}."
            )
        layers = parser.parse_object(
            {"seed_everything": seed, "trainer": settings.trainer}, defaults=False
        )
        flags = [flag for flag in settings.other_flags if not flag.startswith("--print_config")]
        # Without defaults, so that the run's config holds only what somebody chose.
        self.config = parser.parse_args(flags, layers, defaults=False)

    def instantiate_classes(self) -> None:
        chosen = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        chosen = {
            "seed_everything": chosen["seed_everything"],
            "trainer": chosen.get("trainer", {}),
        }
        user_code.check_call(self._model_class, "The options", **self._settings.options)
        self.model = self._model_class(**self._settings.options)
        self.model.run_state.settings = chosen
        if self.prints_config:
            print(yaml.safe_dump(run_config(self.model), sort_keys=False), end="")
            return
        self.config_init = self.parser.instantiate(self.config)
        given = self._get(self.config_init, "trainer", default={})
        # A small network trains fastest on the CPU.
        defaults: dict[str, Any] = {
            "accelerator": "auto" if self.model.policy.encoder.is_deep else "cpu",
            "devices": 1,
        }
        if self._command == "test":
            defaults["logger"] = False
        self.trainer = _build_trainer({**defaults, **given})


def _build_trainer(arguments: dict[str, Any]) -> Trainer:
    available = {"cuda": CUDAAccelerator.is_available, "mps": MPSAccelerator.is_available}
    wanted = [name for name in available if arguments["accelerator"] in (name, "gpu")]
    if wanted and not any(available[name]() for name in wanted):
        raise OptionError(
            f"The accelerator is '{arguments['accelerator']}', but torch finds no such GPU here. "
            "Use --trainer.accelerator cpu."
        )
    try:
        return Trainer(**arguments)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise OptionError(str(error)) from None


def _module_class(name: str) -> type[RLModule]:
    if name in ALGORITHMS:
        found = getattr(rl_lightning, name)
    elif "." in name or ":" in name:
        found = user_code.import_object(name)
    else:
        hint = did_you_mean(name, ALGORITHMS) or did_you_mean(f"{name}Module", ALGORITHMS)
        raise OptionError(f"There is no model '{name}'.{hint} Write your own as module:Class.")
    if not (isinstance(found, type) and issubclass(found, RLModule)):
        raise OptionError(f"{name} is not a subclass of {', '.join(ALGORITHMS)}.")
    return found
