"""What all figures share: their look, and how they are saved."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_lightning.errors import require_extra
from rl_lightning.reports.output import staged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURES = (".png", ".svg", ".pdf")

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
"""From Okabe and Ito's palette, which colour-blind readers can tell apart."""

_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "text.parse_math": False,  # A $ in a user's label is a $.
}


@contextlib.contextmanager
def new_figure(width: float, height: float) -> Iterator["Figure"]:
    """Without pyplot, so it needs no display and leaves the user's own figures alone."""
    require_extra("plot", "Plotting", "matplotlib")
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        yield Figure((width, height), layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    with staged(path) as draft:
        figure.savefig(draft, dpi=200)
