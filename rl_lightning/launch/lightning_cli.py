"""The module and the Trainer, from settings, by way of LightningCLI."""

import contextlib
import logging
import re
import secrets
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import rl_lightning
from rl_lightning import user_code
from rl_lightning.algorithms.base import RLModule
from rl_lightning.errors import OptionError, did_you_mean
from rl_lightning.launch.settings import Settings
from rl_lightning.redaction import require_nothing_withheld


@contextlib.contextmanager
def quiet_lightning() -> Iterator[None]:
    """A run says for itself what Lightning's notices would."""
    with contextlib.ExitStack() as cleanup, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "GPU available but not used")
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            cleanup.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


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
    """Seeds the run and builds the module. The Trainer waits until it is asked for."""

    model: RLModule

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        super().__init__(
            module_class(settings.class_path),
            save_config_callback=None,  # The run writes its own, from Python too.
            parser_class=_Parser,
            parser_kwargs={"prog": "python -m rl_lightning"},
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
        require_nothing_withheld(chosen["trainer"], "trainer")
        user_code.check_call(self._model_class, "The options", **self._settings.options)
        self.model = module_class(self._settings.class_path)(**self._settings.options)
        self.model.run_state.settings = chosen

    def build_trainer(self, **defaults: Any) -> Trainer:
        self.config_init = self.parser.instantiate(self.config)
        given = self._get(self.config_init, "trainer", default={})
        # A small network trains fastest on the CPU.
        accelerator = "auto" if self.model.policy.encoder.is_deep else "cpu"
        self.trainer = _build_trainer(
            {"accelerator": accelerator, "devices": 1, **defaults, **given}
        )
        return self.trainer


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


def module_class(name: str | None) -> type[RLModule]:
    name = name or "PPOModule"
    ours = rl_lightning.classes_in("algorithms")
    if name in ours:
        found = getattr(rl_lightning, name)
    elif "." in name or ":" in name:
        found = user_code.import_object(name)
    else:
        hint = did_you_mean(name, ours) or did_you_mean(f"{name}Module", ours)
        raise OptionError(f"There is no model '{name}'.{hint} Write your own as module:Class.")
    if not (isinstance(found, type) and issubclass(found, RLModule)):
        raise OptionError(f"{name} is not a subclass of RLModule.")
    if missing := ", ".join(sorted(found.__abstractmethods__)):
        raise OptionError(f"{name} is no whole algorithm. It must define {missing}.")
    return found
