"""A gradient step for plain Adam, in a few calls, and in a form to compile."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.adam import adam

from rl_lightning.compiling.programs import Uncompilable
from rl_lightning.compiling.vetting import has_hooks
from rl_lightning.updates.stock import weights_in

_SETTINGS = ("betas", "eps", "weight_decay", "maximize", "decoupled_weight_decay", "amsgrad")
_MOMENTS = ("exp_avg", "exp_avg_sq", "step")
_NEGLIGIBLE = 1e-26


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: group.get(name) for name in _SETTINGS}


def thawed_groups(optimizers: Sequence[Optimizer]) -> list[tuple[Optimizer, int, list[Tensor]]]:
    """Each group's optimiser, its place there, and the weights in it that learn."""
    is_plain = all(
        type(each) in (Adam, AdamW) and not any(group["amsgrad"] for group in each.param_groups)
        for each in optimizers
    )
    if not is_plain:
        raise Uncompilable("only plain Adam and AdamW compile")
    if has_hooks(weights_in(optimizers), "backward", "post_accumulate_grad") or has_hooks(
        optimizers, "optimizer_step_pre", "optimizer_step_post"
    ):
        raise Uncompilable("a hook on a weight or an optimiser must see every step")
    return [
        (optimizer, place, weights)
        for optimizer in optimizers
        for place, group in enumerate(optimizer.param_groups)
        if (weights := [weight for weight in group["params"] if weight.requires_grad])
    ]


class FlatGroup:
    """Keeps a group's weights in one tensor, and Adam's moments likewise, so that Adam is one loop.

    The layers and the optimiser hold views of those tensors, so checkpoints look as they always do.
    """

    def __init__(self, optimizer: Optimizer, place: int, weights: list[Tensor]) -> None:
        self.weights = weights
        self._optimizer, self._place = optimizer, place
        total = sum(weight.numel() for weight in weights)
        self.tensors = list(
            map(weights[0].new_zeros, [[total], [total], [total], [len(weights)], []])
        )
        """The weights, both moments, the counts of steps, and the learning rate."""
        self._views = [*map(self.pieces_of, self.tensors[:3]), list(self.tensors[3])]
        self._addresses = [view.data_ptr() for view in self._views[0]]
        self._rate = 0.0

    def pieces_of(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([weight.numel() for weight in self.weights])
        return [each.view(weight.shape) for each, weight in zip(pieces, self.weights, strict=True)]

    def settings(self) -> dict[str, Any]:
        return settings_of(self._optimizer.param_groups[self._place])

    def take_weights(self) -> None:
        """`weight.data = ...` leaves a weight in memory of its own, where Adam would miss it."""
        if [weight.data_ptr() for weight in self.weights] != self._addresses:
            for weight, view in zip(self.weights, self._views[0], strict=True):
                weight.data = view.copy_(weight.detach())

    def take_moments(self) -> None:
        states = [self._optimizer.state[weight] for weight in self.weights]
        astray = [
            (state, key, view)
            for key, views in zip(_MOMENTS, self._views[1:], strict=True)
            for state, view in zip(states, views, strict=True)
            if state.get(key) is not view
        ]
        if astray and len({float(state.get("step", 0)) for state in states}) > 1:
            raise Uncompilable("some weights were frozen for part of the run")
        for state, key, view in astray:
            view[...], state[key] = state.get(key, 0), view

    def take_rate(self) -> None:
        if (rate := self._optimizer.param_groups[self._place]["lr"]) != self._rate:
            self._rate = float(rate)
            self.tensors[-1].fill_(self._rate)

    def tidy(self) -> None:
        """The moments of an idle weight fade into denormal numbers, which slow a CPU manyfold."""
        for moment in self.tensors[1:3]:
            moment.masked_fill_(moment.abs() < _NEGLIGIBLE, 0)

    def release(self) -> None:
        """Gives each weight its own memory again, aligned as in a policy that is loaded."""
        for weight in self.weights:
            weight.data = weight.data.clone()


class FlatStep:
    def __init__(self, groups: list[FlatGroup], limit: float | None) -> None:
        """`limit` is the gradients' largest norm."""
        self.groups = groups
        self.weights = [weight for group in groups for weight in group.weights]
        self.state = [tensor for group in groups for tensor in group.tensors]
        self._clips = limit is not None
        self.state.append(self.state[0].new_full((), limit or 0.0))

    def weights_over(self, state: Sequence[Tensor]) -> list[Tensor]:
        """Stand-ins for the weights, given stand-ins for `state`."""
        pieces = (each for group, own in self._shares(state) for each in group.pieces_of(own[0]))
        return [piece.detach().requires_grad_() for piece in pieces]

    @contextlib.contextmanager
    def lending(self, state: Sequence[Tensor], *, apart: bool) -> Iterator[list[Tensor]]:
        """Stand-ins that may be written to.

        In a build, each write to a view would be a slow pass over all the weights. So there they
        are copies `apart`, and go back together.
        """
        views = self.weights_over(state)
        weights = [each.detach().clone().requires_grad_() for each in views] if apart else views
        yield weights
        rest = iter(weights)
        for group, own in self._shares(state) if apart else ():
            own[0].copy_(torch.cat([next(rest).detach().reshape(-1) for _ in group.weights]))

    def gradients(self, loss: Tensor, weights: list[Tensor]) -> list[Tensor]:
        """One flat tensor for each group."""
        parts = iter(torch.autograd.grad(loss, weights, materialize_grads=True))
        return [
            torch.cat([next(parts).reshape(-1) for _ in group.weights]) for group in self.groups
        ]

    def apply(
        self, gradients: Sequence[Tensor], veto: Tensor | None, state: Sequence[Tensor], fused: bool
    ) -> None:
        """Adam is torch's `fused` kernel, or else plain operations, which Inductor fuses itself."""
        excess = None
        if self._clips:
            whole = gradients[0] if len(gradients) == 1 else torch.cat([*gradients])
            excess = ((torch.linalg.vector_norm(whole) + 1e-6) / state[-1]).clamp(min=1)
        step = _fused_step if fused else _plain_step
        for (group, own), gradient in zip(self._shares(state), gradients, strict=True):
            step(own, gradient, excess, veto, group.settings())

    def _shares(self, state: Sequence[Tensor]) -> Iterator[tuple[FlatGroup, list[Tensor]]]:
        rest = iter(state)
        return ((group, [next(rest) for _ in group.tensors]) for group in self.groups)


def _fused_step(
    state: list[Tensor], gradient: Tensor, excess: Tensor | None, veto: Tensor | None, settings: Any
) -> None:
    # The kernel's arguments for loss scaling serve to clip and to veto, in the same pass.
    found_inf = None if veto is None else veto.float()
    _adam(state, gradient, **settings, fused=True, grad_scale=excess, found_inf=found_inf)


def _plain_step(
    state: list[Tensor], gradient: Tensor, excess: Tensor | None, veto: Tensor | None, settings: Any
) -> None:
    *old, rate = state
    new = [tensor.clone() for tensor in old]
    gradient = gradient if excess is None else gradient * excess.reciprocal()
    # `differentiable` selects the branch that keeps the step count and the rate in tensors.
    _adam([*new, rate], gradient, **settings, differentiable=True)
    new[0] = torch.where(rate > 0, new[0], old[0])  # That branch divides by the rate.
    for target, value in zip(old, new, strict=True):
        target.copy_(value if veto is None else torch.where(veto, target, value))


def _adam(state: list[Tensor], gradient: Tensor, betas: Sequence[float], **settings: Any) -> None:
    weights, means, squares, steps, rate = state
    step = steps[0].clone()
    settings.update(lr=rate, beta1=betas[0], beta2=betas[1], foreach=False)
    adam([weights], [gradient], [means], [squares], [], [step], **settings)
    steps.copy_(step)
