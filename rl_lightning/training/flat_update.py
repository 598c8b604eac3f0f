"""The same gradient step for plain Adam on one device, in far fewer calls or in one."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from rl_lightning.experience.batches import columns, with_columns
from rl_lightning.objectives.losses import Loss
from rl_lightning.training.constants import Constants
from rl_lightning.training.programs import (
    Program,
    Runner,
    Uncompilable,
    call_with_state,
    named_state,
)
from rl_lightning.training.update import loss_of, report_of

_ADAM_SETTINGS = ("betas", "eps", "weight_decay", "maximize", "decoupled_weight_decay", "amsgrad")

# The moments of a weight with no gradient fade into denormal numbers, which slow a CPU manyfold.
_NEGLIGIBLE = 1e-26
_TIDY_INTERVAL = 256


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    groups = optimizer.param_groups
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not is_adam or len(groups) > 1 or groups[0]["amsgrad"]:
        raise Uncompilable("only plain Adam and AdamW compile, with one group of parameters")
    thawed = [weight for weight in groups[0]["params"] if weight.requires_grad]
    if len({float(optimizer.state.get(weight, {}).get("step", 0)) for weight in thawed}) > 1:
        raise Uncompilable("some weights were frozen for part of the run")


class FlatUpdate:
    """Keeps all weights in one tensor, and Adam's moments likewise, so that Adam is one loop.

    The module and the optimiser hold views of those tensors, so checkpoints look as they always do.
    `program` is this same step in a form to compile.
    """

    def __init__(self, module: Any, optimizer: torch.optim.Optimizer) -> None:
        self.names: list[str] = []
        """What the entries of a report are."""
        self.runner: Runner | None = None
        self._module = module
        self._group = optimizer.param_groups[0]
        self._thawed = [weight.requires_grad for weight in self._group["params"]]
        self._pieces: list[Tensor] = list(itertools.compress(self._group["params"], self._thawed))
        self._flat = _flatten(self._pieces, optimizer)
        self.weights = self._flat[:1]
        self._rate = torch.zeros((), device=module.device)
        self._rate_value = 0.0
        self._rows: int | None = None
        self._views = [weight.detach() for weight in self._pieces]
        self._addresses = [view.data_ptr() for view in self._views]
        self._optimizer = optimizer
        self._first_state = optimizer.state[self._pieces[0]]

    def __call__(self, batch: Any) -> Sequence[Tensor]:
        if [weight.data_ptr() for weight in self._pieces] != self._addresses:
            self._take_back_weights()
        if self._module.num_updates % _TIDY_INTERVAL == 0:
            for moment in self._flat[1:3]:
                moment.masked_fill_(moment.abs() < _NEGLIGIBLE, 0)
        if self._group["lr"] != self._rate_value:
            self._rate_value = self._group["lr"]
            self._rate.fill_(self._rate_value)
        rows = batch.actions.shape[0]
        if self.runner is not None and (rows > 1 if self._rows is None else rows == self._rows):
            return self.runner([column.contiguous() for column in columns(batch)])

        loss = loss_of(self._module, batch)
        self._fused_step(self._flat, self._gradients(loss, self._pieces), self._rate, loss.veto)
        return self._report(loss)

    def program(
        self, example: Any, constants: Constants, *, any_rows: bool, fused: bool
    ) -> Program:
        """Batches with other rows than `example`, or with one if `any_rows`, stay eager.

        Adam is torch's `fused` kernel, or else plain operations, which Inductor fuses itself.
        """
        state = named_state(self._module)
        name_of = {id(tensor): name for name, tensor in state.items()}
        shapes = {name_of[id(weight)]: weight.shape for weight in self._pieces}
        others = {name: tensor for name, tensor in state.items() if name not in shapes}
        self._rows = None if any_rows else len(example.actions)

        def step(*tensors: Tensor) -> Sequence[Tensor]:
            old, rate, rest = tensors[:4], tensors[4], tensors[5:]
            pieces = old[0].split([shape.numel() for shape in shapes.values()])
            weights = {
                name: piece.view(shape).detach().requires_grad_()
                for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
            }
            batch = with_columns(example, rest[len(others) :])

            def learn() -> Loss:
                with constants.noting_reads(self._module):
                    loss = loss_of(self._module, batch)
                gradients = self._gradients(loss, list(weights.values()))
                (self._fused_step if fused else self._plain_step)(old, gradients, rate, loss.veto)
                return loss

            stand_ins = weights | dict(zip(others, rest, strict=False))
            return self._report(call_with_state(self._module, stand_ins, learn))

        kept = [*self._flat, self._rate, *others.values()]
        return Program(step, kept, columns(example), any_rows, exact=False)

    def release(self) -> None:
        """Gives each weight its own memory again, aligned as in a policy that is loaded."""
        for weight in self._pieces:
            weight.data = weight.data.clone()

    def change(self) -> str | None:
        """Something that this step took to be constant, and that no longer is."""
        if [weight.requires_grad for weight in self._group["params"]] != self._thawed:
            return "weights were frozen or thawed"
        if self._optimizer.state.get(self._pieces[0]) is not self._first_state:
            return "the optimiser's state was replaced"
        return None

    def _take_back_weights(self) -> None:
        """`weight.data = ...` leaves a weight in memory of its own, where Adam would miss it."""
        for weight, view in zip(self._pieces, self._views, strict=True):
            weight.data = view.copy_(weight.detach())

    def _gradients(self, loss: Loss, weights: list[Tensor]) -> Tensor:
        parts = torch.autograd.grad(loss.value, weights, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])

    def _excess(self, gradients: Tensor) -> Tensor | None:
        """What clipping divides the gradients by."""
        if self._module.options.max_grad_norm is None:
            return None
        norm = torch.linalg.vector_norm(gradients)
        return ((norm + 1e-6) / self._module.coefficients.max_grad_norm).clamp(min=1)

    def _fused_step(
        self, flat: Sequence[Tensor], gradients: Tensor, rate: Tensor, veto: Tensor | None
    ) -> None:
        # The kernel's arguments for loss scaling serve to clip and to veto, in the same pass.
        scaling = {
            "grad_scale": self._excess(gradients),
            "found_inf": None if veto is None else veto.float(),
        }
        self._adam(flat, gradients, lr=rate, fused=True, **scaling)

    def _plain_step(
        self, flat: Sequence[Tensor], gradients: Tensor, rate: Tensor, veto: Tensor | None
    ) -> None:
        if (excess := self._excess(gradients)) is not None:
            gradients = gradients * excess.reciprocal()
        new = [tensor.clone() for tensor in flat]
        # `differentiable` selects the branch that keeps the step count and the rate in tensors.
        self._adam(new, gradients, lr=rate, differentiable=True)
        new[0] = torch.where(rate > 0, new[0], flat[0])  # That branch divides by the rate.
        for target, value in zip(flat, new, strict=True):
            target.copy_(value if veto is None else torch.where(veto, target, value))

    def _adam(self, flat: Sequence[Tensor], gradients: Tensor, **mode: Any) -> None:
        weights, means, squares, steps = flat
        settings = {name: self._group[name] for name in _ADAM_SETTINGS}
        settings["beta1"], settings["beta2"] = settings.pop("betas")
        step = steps[0].clone()
        adam(
            [weights],
            [gradients],
            [means],
            [squares],
            [],
            [step],
            foreach=False,
            **settings,
            **mode,
        )
        steps.copy_(step)

    def _report(self, loss: Loss) -> list[Tensor]:
        self.names, report = report_of(loss)
        return report


def _flatten(weights: list[Tensor], optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Moves weights, both moments and step counts into one tensor each, and leaves views behind."""
    states = [optimizer.state[weight] for weight in weights]
    for weight, state in zip(weights, states, strict=True):
        state["step"] = state.get("step", torch.zeros(())).to(weight.device)
        for moment in ("exp_avg", "exp_avg_sq"):
            state.setdefault(moment, torch.zeros_like(weight))

    def merge(tensors: list[Tensor]) -> Tensor:
        whole = torch.cat([tensor.detach().flatten() for tensor in tensors])
        for tensor, piece in zip(tensors, whole.split([t.numel() for t in tensors]), strict=True):
            tensor.data = piece.view(tensor.shape)
        return whole

    moments = [merge([state[key] for state in states]) for key in ("exp_avg", "exp_avg_sq", "step")]
    return [merge(weights), *moments]
