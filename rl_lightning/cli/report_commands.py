"""`plot`, `record`, `export` and `configs`. Each parses its flags before it imports anything."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

import rl_lightning
from rl_lightning.cli.arguments import CommandParser, whole_number
from rl_lightning.errors import OptionError
from rl_lightning.launch.configs import shipped_configs
from rl_lightning.launch.settings import gather_settings

_CURVE_FLAGS = ("runs", "tags", "x", "window", "labels", "separate")
_POLICY_FLAGS = ("dims", "show", "action", "seed", "trust", "env", "env_kwargs")


def run(command: str, arguments: Sequence[str]) -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    {"plot": plot, "record": record, "export": export, "configs": configs}[command](arguments)


def plot(arguments: Sequence[str]) -> None:
    parser = CommandParser(
        "plot",
        "$ lightning_logs --output curves.png\n"
        "$ RUN --tags eval/episode_return train/loss --x time --output curves.svg\n"
        "$ --policy RUN/checkpoints/best.ckpt --dims 2 3 --output policy.png",
    )
    parser.add_argument(
        "runs",
        nargs="*",
        metavar="RUN",
        help="a run, or a folder of runs (default: lightning_logs)",
    )
    parser.add_argument(
        "-o", "--output", action="append", metavar="FILE",
        help=".png, .svg, .pdf, or .csv for the curves' numbers; may be repeated (default: "
        "curves.png or policy.png)",
    )  # fmt: skip
    parser.add_argument("--title", metavar="TEXT", help="default: the environment")
    add = parser.add_argument_group("curves").add_argument
    add("--tags", "--tag", nargs="+", action="extend", metavar="TAG",
        help="a panel for each (default: train/episode_return)")  # fmt: skip
    add("--x", choices=["steps", "episodes", "time"], help="the x axis (default: steps)")
    add("--window", type=whole_number, metavar="N",
        help="points in the moving average (default: 4%% of them; 1 turns it off)")  # fmt: skip
    add("--labels", nargs="+", metavar="TEXT", help="a name for each line")
    add("--separate", action="store_true", help="do not merge seeds into a median and quartiles")
    group = parser.add_argument_group("a policy")
    add = group.add_argument
    add("--policy", metavar="CKPT", help="draw this checkpoint's policy instead of curves")
    add("--dims", nargs=2, metavar=("X", "Y"), help="two observation dimensions, by place or name")
    add("--show", choices=["probability", "action", "value"], help="what the colours mean")
    add("--action", type=int, metavar="N", help="whose probability, or which action component")
    _add_playback_flags(group)

    flags = _parse(parser, arguments)
    checkpoint = flags.pop("policy", None)
    if not flags.get("runs"):
        flags.pop("runs", None)
    foreign = [name for name in (_CURVE_FLAGS if checkpoint else _POLICY_FLAGS) if name in flags]
    if foreign:
        name = "A run folder" if foreign[0] == "runs" else f"--{foreign[0]}"
        raise OptionError(f"{name} {'cannot go with' if checkpoint else 'needs'} --policy.")
    runs = flags.pop("runs", ["lightning_logs"])
    outputs = flags.pop("output", ["policy.png" if checkpoint else "curves.png"])
    if checkpoint:
        rl_lightning.plot_policy(checkpoint, outputs, **flags)
    else:
        rl_lightning.plot(runs, outputs, **flags)
    print(f"Wrote {' and '.join(outputs)}.")


def record(arguments: Sequence[str]) -> None:
    parser = CommandParser(
        "record",
        "$ --ckpt_path RUN/checkpoints/best.ckpt --output episode.gif\n"
        "$ --ckpt_path RUN/checkpoints/best.ckpt --live --episodes 5",
    )
    add = parser.add_argument
    add("--ckpt_path", required=True, metavar="CKPT", help="any checkpoint of a run")
    add("-o", "--output", metavar="FILE", help=".gif or .mp4 (default: episode.gif, unless --live)")
    add("--live", action="store_true", help="show the episodes in a window")
    parser.add_count("--episodes", "how many, one after another (default: 1)")
    parser.add_count("--max_steps", "where an episode is cut (default: as in evaluation)")
    add("--fps", type=float, metavar="RATE", help="frames a second (default: the environment's)")
    add("--deterministic", action=argparse.BooleanOptionalAction,
        help="act greedily, or sample (default: as in evaluation)")  # fmt: skip
    _add_playback_flags(parser)

    flags = _parse(parser, arguments)
    if not flags.get("live"):
        flags.setdefault("output", "episode.gif")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or pygame looks for a display, noisily.
    for number, episode in enumerate(rl_lightning.record(**flags), 1):
        cut = ", then cut" if episode.cut else ""
        print(f"Episode {number}: return {episode.score:.1f} in {episode.length:,} steps{cut}.")
    if "output" in flags:
        print(f"Wrote {flags['output']}.")


def export(arguments: Sequence[str]) -> None:
    parser = CommandParser("export", "$ --ckpt_path RUN/checkpoints/best.ckpt --output policy.onnx")
    add = parser.add_argument
    add("--ckpt_path", required=True, metavar="CKPT", help="any checkpoint of a run")
    add("-o", "--output", default="policy.onnx", metavar="FILE",
        help=".onnx or .pt2 (default: policy.onnx)")  # fmt: skip
    add("--trust", action="store_true", help="let the checkpoint import the code that it names")

    flags = vars(parser.parse_args(arguments))
    signature = rl_lightning.export(**flags)
    print(f"Wrote {flags['output']}.")
    for side, tensors in signature.items():
        print(
            f"{side.capitalize()}:",
            *(f"  {name}: {kind}" for name, kind in tensors.items()),
            sep="\n",
        )


def configs(arguments: Sequence[str]) -> None:
    CommandParser("configs", "$").parse_args(arguments)
    for name, path in shipped_configs().items():
        print(f"{name:32}{path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")


def _add_playback_flags(parser: Any) -> None:
    add = parser.add_argument
    add("--seed", "--seed_everything", type=whole_number, metavar="N",
        help="of the episodes (default: 0)")  # fmt: skip
    add("--model.env", metavar="ID", help="an environment in place of the run's")
    add(
        "--model.env_kwargs", metavar="YAML", help="its arguments; or --model.env_kwargs.NAME VALUE"
    )
    add("--trust", action="store_true", help="let the checkpoint import the code that it names")


def _parse(parser: CommandParser, arguments: Sequence[str]) -> dict[str, Any]:
    """The environment's flags are read as `fit` reads them."""
    own, of_env, words = [], [], iter(arguments)
    for word in words:
        if word.partition("=")[0] == "--model.env" or word.startswith("--model.env_kwargs"):
            of_env += [word] if "=" in word else [word, next(words, "--")]
        else:
            own.append(word)
    flags = vars(parser.parse_intermixed_args(own))
    return flags | gather_settings(of_env, has_default=False).options
