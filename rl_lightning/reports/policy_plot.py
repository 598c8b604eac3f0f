"""`plot_policy`: a heat map of a saved policy over two numbers of its observation."""

import contextlib
import typing
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from gymnasium import spaces

from rl_lightning import seeding
from rl_lightning.envs.layout import Arrays
from rl_lightning.envs.spaces import NESTED_SPACES, choice_counts
from rl_lightning.errors import OptionError, did_you_mean, require_count
from rl_lightning.policies.q_policy import QPolicy
from rl_lightning.reports.figures import COLOURS, PICTURES, new_figure, save_figure
from rl_lightning.reports.names import KNOWN, Names
from rl_lightning.reports.output import PathLike, checked_path, listed
from rl_lightning.reports.playback import Playback
from rl_lightning.reports.policy_map import Answers, Dimension, answers_over, dimensions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Quantity = Literal["probability", "action", "value"]

_MAX_EPISODES = 500
_ENOUGH_STATES = 5_000
_MAX_DOTS = 1_500


def plot_policy(
    ckpt_path: PathLike,
    output: PathLike | Sequence[PathLike] | None = None,
    *,
    dims: Sequence[int | str] | None = None,
    show: Quantity | None = None,
    action: int | None = None,
    title: str | None = None,
    seed: int = 0,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> "Figure":
    """Draws a policy, and its decision boundary, over the range of states that it visits.

    Args:
        ckpt_path: Any checkpoint of a run.
        output: Files to write: .png, .svg or .pdf.
        dims: Two numbers of the observation, by their place or by a name such as `goal[1]`. The
            others stay at their median.
        show: probability, action (the greedy one) or value. By default the probability if there
            are two actions to have one, and else the action.
        action: Whose probability to draw. Of an action with several components, which component.
        title: By default the environment.
        seed: For the episodes that find the ranges.
        env: An environment in place of the run's.
        env_kwargs: Arguments that add to the run's, or replace some.
        trust: Allows importing the user's own code that the checkpoint names.
    """
    paths = [checked_path(each, PICTURES, [ckpt_path]) for each in listed(output)]
    require_count("seed", seed, least=0)
    with seeding.globals_restored():
        playback = Playback.of_checkpoint(ckpt_path, trust, env, env_kwargs, render=False)
        with contextlib.closing(playback):
            policy, names = playback.policy, _names_of(playback)
            every = dimensions(policy)
            places = _find_dims(names.dims if dims is None else dims, every)
            layer = _Layer(policy, show, action, names.actions)
            visited = _visit(playback, seed)

    chosen = [every[place] for place in places]
    spans = [dim.span(visited) for dim in chosen]
    answers = answers_over(policy, visited, chosen, spans)
    with new_figure(5.4, 4.3) as figure:
        axes = figure.add_subplot()
        handles = layer.draw(figure, axes, spans, answers, [dim.is_whole for dim in chosen])
        corners = axes.collections[0].get_coordinates()  # type: ignore[attr-defined]
        axes.set(xlim=corners[0, [0, -1], 0], ylim=corners[[0, -1], 0, 1])
        if not all(dim.is_whole for dim in chosen):
            every_nth = slice(None, None, len(chosen[0].of(visited)) // _MAX_DOTS + 1)
            x, y = (dim.of(visited)[every_nth] for dim in chosen)
            dots = axes.scatter(x, y, 3, "0.1", alpha=0.3, linewidths=0, label="Visited states")
            handles.append(dots)
        for axis, place, dim in zip((axes.xaxis, axes.yaxis), places, chosen, strict=True):
            name = names.observations[place] if names.observations else dim.name
            origins = policy.layout.origins.get(dim.leaf.name)
            origin = 0 if origins is None else origins.flat[dim.place]
            axis.set_label_text(f"{name} − {origin}" if origin else name)
            axis.get_major_locator().set_params(integer=dim.is_whole, nbins=7)  # type: ignore[call-arg]
        axes.set_title(getattr(playback.env.spec, "id", "") if title is None else title)
        if handles:
            columns = min(len(handles), 3)
            figure.legend(handles=handles, loc="outside lower center", ncols=columns, markerscale=2)
    for path in paths:
        save_figure(figure, path)
    return figure


class _Layer:
    """The colours and the boundary."""

    def __init__(
        self, policy: Any, show: Quantity | None, action: int | None, names: Sequence[str]
    ) -> None:
        space = self._space = policy.spec.action_space
        if isinstance(space, NESTED_SPACES):
            raise OptionError(
                "A map cannot show Dict or Tuple actions. Use record for this policy."
            )
        counts = choice_counts(space)
        has_probabilities = bool(counts) and not isinstance(policy, QPolicy)
        self._show = show or ("probability" if has_probabilities and counts == [2] else "action")
        if self._show not in typing.get_args(Quantity):
            raise OptionError(f"show must be probability, action or value, not {show!r}.")
        if self._show == "probability" and not has_probabilities:
            raise OptionError("This policy has no probabilities. Show its action or its value.")
        if self._show == "value" and getattr(policy, "critic", True) is None:
            raise OptionError("REINFORCE learns a value only with baseline=True.")

        is_single = isinstance(space, spaces.Discrete)
        first, count = (
            (int(space.start), counts[0]) if is_single else (0, int(np.prod(space.shape)))
        )
        if action is not None:
            require_count("action", action, least=first, most=first + count - 1)
        self._component = 0 if is_single else action or 0
        if not counts:
            self._name = names[self._component] if names else f"action[{self._component}]"
            return
        start = np.broadcast_to(getattr(space, "start", 0), space.shape).flat[self._component]
        prefix = "action" if is_single else f"action[{self._component}] ="
        self._choices = names or [f"{prefix} {start + n}" for n in range(counts[self._component])]
        self._choice = (
            action - first if is_single and action is not None else len(self._choices) - 1
        )

    def draw(
        self,
        figure: "Figure",
        axes: "Axes",
        spans: list[np.ndarray],
        answers: Answers,
        whole: list[bool],
    ) -> list[Any]:
        """Returns the legend's entries. `whole` marks the axes of whole numbers."""
        from matplotlib import colormaps
        from matplotlib.colors import ListedColormap, to_rgba
        from matplotlib.lines import Line2D
        from matplotlib.patches import Patch

        def on_plane(rows: np.ndarray) -> np.ndarray:
            return rows.reshape(len(spans[1]), len(spans[0]))

        def paint(rows: np.ndarray, label: str | None, **colours: Any) -> None:
            mesh = axes.pcolormesh(*spans, on_plane(rows), rasterized=True, **colours)
            if label is not None:
                figure.colorbar(mesh, label=label)

        # Without its darkest ends, so that the boundary and the dots show.
        two_sided = ListedColormap(colormaps["RdBu_r"](np.linspace(0.17, 0.83, 256)))
        handles: list[Any] = []
        actions = answers.actions[:, self._component]
        if answers.scores is None:
            low, high = (
                bound.flat[self._component] for bound in (self._space.low, self._space.high)
            )
            if max(abs(low), abs(high)) > 1e9:
                low, high = actions.min(), actions.max()
            leads = [actions - (low + high) / 2]
            boundary = f"{self._name.capitalize()} = {(low + high) / 2:.3g}"
            if self._show == "action":
                paint(actions, f"Greedy {self._name}", cmap=two_sided, vmin=low, vmax=high)
        else:
            scores = answers.scores[:, self._component]
            taken, ranks = np.unique(scores.argmax(1), return_inverse=True)
            leads = [scores[:, n] - np.delete(scores, n, 1).max(1) for n in taken if len(taken) > 1]
            boundary = "Decision boundary"
            if self._show == "probability":
                label = f"Probability of “{self._choices[self._choice]}”"
                paint(np.exp(scores[:, self._choice]), label, cmap=two_sided, vmin=0, vmax=1)
            elif self._show == "action":
                tints = [to_rgba(COLOURS[n % len(COLOURS)], 0.45) for n in taken]
                paint(ranks, None, cmap=ListedColormap(tints), vmin=-0.5, vmax=len(taken) - 0.5)
                labels = [self._choices[n].capitalize() for n in taken]
                handles += [
                    Patch(color=c, lw=0, label=t) for c, t in zip(tints, labels, strict=True)
                ]
        if self._show == "value":
            assert answers.values is not None
            paint(answers.values, "Value", cmap="viridis")

        crossing = [lead for lead in leads if lead.min() < 0 < lead.max()]
        if crossing and min(map(len, spans)) > 1:
            # Between whole numbers there is nothing to interpolate, so it follows the cells' edges.
            x, y = (
                np.add.outer(span, [-0.499, 0.499]).ravel() if is_whole else span
                for span, is_whole in zip(spans, whole, strict=True)
            )
            for lead in crossing:
                plane = on_plane(lead).repeat(1 + whole[0], 1).repeat(1 + whole[1], 0)
                axes.contour(x, y, plane, [0], colors="black", linewidths=1.2)
            handles.append(Line2D([], [], color="black", linewidth=1.2, label=boundary))
        return handles


def _names_of(playback: Playback) -> Names:
    """Only for Gymnasium's own environment, with its own spaces."""
    env, policy = playback.env, playback.policy
    is_plain = not playback.options["wrappers"] and type(env.unwrapped).__module__.startswith("gym")
    name = env.spec.name if is_plain and env.spec else ""
    if name == "LunarLander" and isinstance(policy.spec.action_space, spaces.Box):
        name += "Continuous"
    return KNOWN.get(name, Names())


def _find_dims(dims: Sequence[int | str], every: Sequence[Dimension]) -> list[int]:
    by_name = {dim.name: place for place, dim in enumerate(every)}
    by_name |= {str(place): place for place in range(len(every))}
    for dim in map(str, dims):
        if dim not in by_name:
            hint = "" if dim.lstrip("-").isdigit() else did_you_mean(dim, by_name)
            raise OptionError(
                f"The observation has no dimension '{dim}'.{hint} They run from 0 "
                f"({every[0].name}) to {len(every) - 1} ({every[-1].name})."
            )
    places = [by_name[str(dim)] for dim in dims]
    if len(places) != 2 or places[0] == places[1]:
        raise OptionError(f"dims must be two different dimensions, not {list(dims)}.")
    return places


def _visit(playback: Playback, seed: int) -> Arrays:
    """States of the policy as it explores, which range wider than those of the greedy one."""
    layout, states = playback.policy.layout, list[Arrays]()

    def look(inputs: Arrays) -> None:
        states.append(layout.newest(inputs))

    source = seeding.stream(seed, seeding.Purpose.PLAYBACK, 0)
    for _ in range(_MAX_EPISODES):
        playback.play(1, source, look, greedy=False, max_steps=_ENOUGH_STATES)
        if len(states) >= _ENOUGH_STATES:
            break
    return {name: np.concatenate([state[name] for state in states]) for name in states[0]}
