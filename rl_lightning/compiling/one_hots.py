"""In a traced program, turns products with one-hot codes into lookups.

With hundreds of discrete observations, those products would be most of an update's arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, fx

_aten = torch.ops.aten


def replace_products(module: fx.GraphModule) -> None:
    graph = module.graph
    scatters: list[Any] = graph.find_nodes(op="call_function", target=_aten.scatter.value)
    for codes in filter(_is_one_hot, scatters):
        places, size = codes.args[2], codes.meta["val"].shape[1]
        for product in list(codes.users):
            if product.target not in (_aten.mm.default, _aten.addmm.default) or product.kwargs:
                continue
            *bias, left, right = product.args
            if left is codes:
                product.target, product.args = _pick_rows, (right, places, *bias)
            elif right is codes and not bias:  # The gradient of the weights.
                product.target, product.args = _sum_columns, (left, places, size)
    graph.eliminate_dead_code()
    module.recompile()


def _is_one_hot(scatter: Any) -> bool:
    blank, axis, places, value = scatter.args
    has_one_each = places.meta["val"].shape == (blank.meta["val"].shape[0], 1)
    return blank.target is _aten.zeros.default and (axis, value) == (1, 1) and has_one_each


def _pick_rows(table: Tensor, places: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = table.index_select(0, places[:, 0])
    return rows if bias is None else rows + bias


def _sum_columns(values: Tensor, places: Tensor, size: int) -> Tensor:
    return values.new_zeros(values.shape[0], size).index_add(1, places[:, 0], values)
