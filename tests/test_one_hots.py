"""Products with one-hot codes become lookups, and nothing else does."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from rl_lightning.compiling.one_hots import replace_products

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


@pytest.mark.parametrize(
    ("blank", "places", "value", "products_left"),
    [
        (torch.zeros, [[4], [0], [4]], 1, 0),
        (torch.zeros, [[4], [0], [4]], 2, 2),
        (torch.ones, [[4], [0], [4]], 1, 2),
        (torch.zeros, [[4], [0]], 1, 2),
        (torch.zeros, [[4, 4], [0, 1], [2, 3]], 1, 2),
    ],
)
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_layer_keeps_its_outputs_and_gradients(blank, places, value, products_left, has_bias):
    def layer(places, weight, bias):
        codes = blank(3, 5).scatter(1, places, value)
        outputs = torch.nn.functional.linear(codes, weight, bias if has_bias else None)
        return outputs, *torch.autograd.grad(outputs.square().sum(), weight)

    torch.manual_seed(0)
    inputs = torch.tensor(places), torch.randn(2, 5, requires_grad=True), torch.randn(2)
    traced = make_fx(layer)(*inputs)
    replace_products(traced)
    assert sum(node.target in PRODUCTS for node in traced.graph.nodes) == products_left
    torch.testing.assert_close(traced(*inputs), layer(*inputs))
