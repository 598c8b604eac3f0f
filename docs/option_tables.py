"""Rewrites the manual's tables of options from the code: `python docs/option_tables.py`."""

import re
from pathlib import Path

from rl_lightning import DQNModule, PPOModule, REINFORCEModule, SACModule
from rl_lightning.cli.help import option_rows
from rl_lightning.training.options import Options

PAGES = {
    "configuration.md": Options,
    "dqn.md": DQNModule.options_class,
    "ppo.md": PPOModule.options_class,
    "reinforce.md": REINFORCEModule.options_class,
    "sac.md": SACModule.options_class,
}
HEADER = "| Option | Default | Meaning |\n|---|---|---|\n"


def updated(page: Path) -> str:
    """An algorithm's page leaves out the shared options whose default it keeps."""
    options = PAGES[page.name]
    shared = set() if options is Options else set(option_rows(Options))
    rows = [row for row in option_rows(options) if row not in shared]
    table = HEADER + "".join("| `{}` | `{}` | {} |\n".format(*row) for row in rows)
    return re.sub(rf"{re.escape(HEADER)}(\|.*\n)*", lambda _: table, page.read_text("utf-8"))


if __name__ == "__main__":
    for page in map(Path(__file__).with_name, PAGES):
        page.write_text(updated(page), "utf-8")
