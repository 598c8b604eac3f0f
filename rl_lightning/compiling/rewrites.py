"""Quicker spellings of some operations."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

SMALL_PRODUCT = 2**15
"""Up to this many multiplications, a plain loop beats a call into the matrix library."""
_NARROW = 16
"""With fewer columns than this, MKL is several times quicker at the transposed product."""
LARGE_PRODUCT = 2**25
"""From this many multiplications, oneDNN is quicker than MKL."""


def tanh_by_sigmoid(values: Tensor) -> Tensor:
    """Within 2e-7 of tanh, and several times quicker for each value on a CPU."""
    return 2 * torch.sigmoid(2 * values) - 1


def _mm(left: Tensor, right: Tensor) -> Any:
    rows, depth, columns = *left.shape, right.shape[1]
    if all(isinstance(size, int) for size in (rows, depth, columns)):
        if rows * depth * columns <= SMALL_PRODUCT:
            return (left[:, :, None] * right[None]).sum(1)
        if columns < _NARROW <= rows and right.stride(1) == 1:
            return (right.T @ left.T).T.contiguous()
    return NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    product = NotImplemented if scales else _mm(left, right)
    return product if product is NotImplemented else bias + product


def _power(base: float, exponent: Tensor) -> Any:
    """Adam's `beta ** step`. Inductor would repeat a `pow` for every weight, but not an `exp`."""
    return (exponent * math.log(base)).exp() if base > 0 else NotImplemented


def _divide(values: Tensor, divisor: Any) -> Any:
    """Multiplying is several times quicker, and Adam's loop is bound by its divisions."""
    is_scalar = isinstance(divisor, Tensor) and not divisor.ndim and divisor.is_floating_point()
    return values * divisor.reciprocal() if is_scalar and values.ndim else NotImplemented


def _reciprocal(divisor: Tensor) -> Any:
    """Inductor would work out a scalar, such as Adam's step size, again for every weight, unless a
    strided view makes it store the scalar."""
    return NotImplemented if divisor.ndim else divisor.pow(-1).as_strided((), ())


FOR_BUILDS: Any = {
    torch.ops.aten.reciprocal.default: _reciprocal,
    torch.ops.aten.div.Tensor: _divide,
    torch.ops.aten.mm.default: _mm,
    torch.ops.aten.addmm.default: _addmm,
    torch.ops.aten.pow.Scalar: _power,
    torch.ops.aten.tanh.default: tanh_by_sigmoid,
}


def _large_addmm(bias: Tensor | None, left: Tensor, right: Tensor, **scales: float) -> Any:
    is_linear = not scales and (bias is None or bias.shape == right.shape[1:])
    if is_linear and left.dtype == torch.float32 and left.numel() * right.shape[1] >= LARGE_PRODUCT:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return NotImplemented


FOR_LARGE_PRODUCTS: Any = {
    torch.ops.aten.mm.default: functools.partial(_large_addmm, None),
    torch.ops.aten.addmm.default: _large_addmm,
}
