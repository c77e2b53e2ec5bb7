"""The rule that writes a complex product in real numbers, for the rules after it. Inductor has no complex code."""

from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from onepass.fusion import nodes
from onepass.fusion.nodes import aten, calls, value


def _make_real(result: Node) -> bool:
    product: Any
    (product,) = result.args
    if not calls(product, aten.mul.Tensor) or len(product.users) > 1 or len(product.all_input_nodes) != 2:
        return False
    if any(getattr(value(each), "dtype", None) != value(product).dtype for each in product.args):
        return False
    if not any(calls(each, aten.view_as_complex.default) for each in product.args):
        return False
    if any(value(each).is_conj() or value(each).device != value(product).device for each in product.args):
        return False
    call = partial(nodes.add_call, result)

    def pairs(factor: Node) -> Any:
        viewed = calls(factor, aten.view_as_complex.default)
        return factor.args[0] if viewed else call(aten.view_as_real.default, factor)

    # (a + bi)(c + di), as (a, b) c + (b, a) (-d, d)
    x, turn = (
        pairs(each) for each in sorted(product.args, key=lambda each: each.target is not aten.view_as_complex.default)
    )
    c, d = (call(aten.slice.Tensor, turn, -1, part, part + 1) for part in (0, 1))
    signed = call(aten.cat.default, [call(aten.neg.default, d), d], -1)
    swapped = call(torch.ops.prims.rev.default, x, [value(x).dim() - 1])
    result.replace_all_uses_with(
        call(aten.add.Tensor, call(aten.mul.Tensor, x, c), call(aten.mul.Tensor, swapped, signed))
    )
    return True


def make_real(graph: fx.Graph) -> int:
    return sum(_make_real(result) for result in nodes.with_target(graph, aten.view_as_real.default))
