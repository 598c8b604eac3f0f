"""`fit` and `test`."""

from collections.abc import Sequence

import yaml

from rl_lightning.cli.help import describe_options
from rl_lightning.cli.main import COMMANDS, PROGRAM
from rl_lightning.errors import OptionError
from rl_lightning.launch.inheritance import inherit
from rl_lightning.launch.lightning_cli import RLCLI, module_class, quiet_lightning
from rl_lightning.launch.settings import gather_settings

_USAGE = """\
  --config NAME_OR_FILE   A shipped config, such as dqn/cartpole, or a YAML file. May be repeated.
  --model CLASS           PPOModule, SACModule, DQNModule, REINFORCEModule, or your module:Class.
  --ckpt_path FILE        The checkpoint to resume or to test. It supplies all other settings.
  --trust                 Let the checkpoint import the code of yours that it names.
  --seed_everything N     One seed gives one result. Without it, one is drawn and saved.
  --trainer.NAME VALUE    Any argument of Lightning's Trainer, such as accelerator, devices,
                          strategy, precision, default_root_dir or max_time. See --trainer.help.
  --print_config          Print the merged config, and exit.

Flags beat configs, which beat the checkpoint's settings."""


def run(command: str, arguments: Sequence[str]) -> None:
    settings = gather_settings(arguments, has_default=command == "fit")
    if settings.ckpt_path is not None:
        inherit(settings, settings.ckpt_path, resuming=command == "fit")
    if {"-h", "--help"} & set(settings.other_flags):
        print(f"usage: {PROGRAM} {command} [flags]\n\n{COMMANDS[command]}\n\n{_USAGE}\n")
        print(describe_options(module_class(settings.class_path)))
        return
    if command == "test" and settings.ckpt_path is None:
        raise OptionError("test needs a checkpoint: --ckpt_path RUN/checkpoints/best.ckpt")

    with quiet_lightning():
        cli = RLCLI(settings)
        if any(flag.startswith("--print_config") for flag in settings.other_flags):
            print(
                yaml.safe_dump(
                    cli.model.description.config(cli.model.run_state.settings),
                    sort_keys=False,
                    allow_unicode=True,
                ),
                end="",
            )
        elif command == "fit":
            cli.build_trainer().fit(cli.model, ckpt_path=settings.ckpt_path)
        else:
            trainer = cli.build_trainer(logger=False)
            trainer.test(cli.model, ckpt_path=settings.ckpt_path, verbose=False)
