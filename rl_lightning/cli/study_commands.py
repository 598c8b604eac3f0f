"""`seeds` and `tune`."""

import argparse
from collections.abc import Sequence

import rl_lightning
from rl_lightning.cli.arguments import CommandParser, whole_number
from rl_lightning.launch.settings import gather_settings
from rl_lightning.studies.parallel import BACKENDS, spread_by

_SHARED = """

--config, --model, --model.NAME and --trainer.NAME are as for fit. --seed_everything sets the first
seed (default: 0)."""


def run(command: str, arguments: Sequence[str]) -> None:
    parser = _seeds_parser() if command == "seeds" else _tune_parser()
    parser.add_count("--episodes", "new episodes on which each run is scored (default: 100)")
    parser.add_count("--jobs", "runs at a time (default: one for each core)")
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        default="loky",
        help="joblib's: this machine (loky, the default), or a cluster",
    )
    parser.add_argument("--seed", dest="seed_everything", type=whole_number, help=argparse.SUPPRESS)
    flags, rest = parser.parse_known_args(arguments)
    if rest and not rest[0].startswith("-"):
        parser.error(f"to name a config, write --config {rest[0]}")
    settings = gather_settings(rest, has_default=True)
    strangers = [word for word in settings.other_flags if word.startswith("--")]
    if strangers := [word for word in strangers if not word.startswith("--trainer")]:
        parser.error(f"unrecognized arguments: {strangers[0]}")
    function = rl_lightning.train_seeds if command == "seeds" else rl_lightning.tune
    with spread_by(vars(flags).pop("backend")):
        function(settings, **vars(flags))


def _seeds_parser() -> CommandParser:
    parser = CommandParser("seeds", f"$ --config ppo/cartpole --seeds 10{_SHARED}")
    parser.add_count("--seeds", "how many (default: 5)")
    parser.add_argument(
        "--output",
        metavar="FOLDER",
        help="for the runs; those in it are resumed (default: lightning_logs/seeds_N)",
    )
    return parser


def _tune_parser() -> CommandParser:
    parser = CommandParser(
        "tune",
        "$ --config ppo/cartpole --trials 30\n"
        "$ --config dqn/cartpole --space space.yaml --objective time\n\n"
        "A space gives each option a list of choices, or a range:\n"
        "  batch_size: [64, 128, 256]\n"
        f"  learning_rate: {{low: 1e-4, high: 1e-2, log: true}}{_SHARED}",
    )
    add = parser.add_argument
    add("--space", metavar="FILE", help="what to search (default: the algorithm's own space)")
    parser.add_count("--trials", "in all, counting those already done (default: 30)")
    add("--objective", choices=["score", "time"],
        help="the highest score (default), or the least time to reward_threshold")  # fmt: skip
    parser.add_count("--seeds", "seeds in each trial (default: 1)")
    parser.add_count("--confirm_seeds", "new seeds for each finalist; 0 skips that (default: 5)")
    add("--no_pruning", dest="pruning", action="store_false", help="run every trial to its end")
    add("--study", metavar="FOLDER", help="default: one under tuning/, named after the settings")
    add("--output", metavar="FILE", help="the tuned config (default: best.yaml in the study)")
    return parser
