"""The rule that moves an activation, a gate and a residual into the GEMM before them."""

from typing import Any

from torch import fx
from torch.fx import Node

from onepass.activation.constants import GATED
from onepass.fusion import activations, nodes
from onepass.fusion.nodes import aten, value
from onepass.gemm.arguments import GemmArgs

_GATED_FORM = {plain: gated for gated, plain in GATED.items()}


def _halves(y: Node) -> tuple[Node, Node] | None:
    """The two halves of the last dimension, if `y` is only cut into those."""
    cut, last, width = nodes.only_user(y), value(y).dim() - 1, value(y).shape[-1]
    if cut is None or not nodes.calls(cut, aten.split.Tensor, aten.split_with_sizes.default) or len(cut.args) != 3:
        return None
    (_, _, dim), first, second = cut.args, nodes.results(cut, 0), nodes.results(cut, 1)
    halved = len(value(cut)) == 2 and all(nodes.same(2 * part.shape[-1], width) for part in value(cut))
    return (first[0], second[0]) if dim in (-1, last) and halved and len(first) == len(second) == 1 else None


def _gated_activation(y: Node) -> activations.Activation | None:
    if (halves := _halves(y)) is None:
        return None
    gate, up = halves
    if (found := activations.after(gate)) is None or found.name not in _GATED_FORM:
        return None
    (*_, activated), (*_, factor) = nodes.casts_after(found.result), nodes.casts_after(up)
    product = nodes.only_user(activated)
    if product is None or nodes.only_user(factor) is not product:
        return None
    multiplied = nodes.other_operand(product, nodes.MUL, activated) is factor
    return activations.Activation(_GATED_FORM[found.name], product) if multiplied else None


def _fuse(gemm: Node) -> bool:
    given: Any = gemm.args
    args, outputs = GemmArgs(*given), nodes.results(gemm, 0)
    if len(gemm.users) != 1 or len(outputs) != 1 or args.residual is not None or not nodes.is_float(*outputs):
        return False
    changes: dict[str, Any] = {}
    (end,) = outputs
    if args.activation is None and args.gate is None:
        if (found := activations.after(end) or _gated_activation(nodes.casts_after(end)[-1])) is not None:
            changes["activation"], end = found
    for name, targets in [("gate", nodes.MUL)] * (args.gate is None) + [("residual", nodes.ADD)]:
        *_, y = nodes.casts_after(end)
        user = nodes.only_user(y)
        if user is not None and (other := nodes.other_operand(user, targets, y)) is not None:
            if nodes.has_shared_rows(other, y) if name == "gate" else nodes.same_shape(other, y):
                changes[name], end = nodes.narrowest(other), user
    if not changes:
        return False
    end = min(nodes.casts_after(end), key=lambda node: value(node).itemsize)
    fused = nodes.add_call(end, nodes.GEMM, *args._replace(**changes, dtype=value(end).dtype))
    end.replace_all_uses_with(nodes.add_result(end, fused, 0))
    gemm.graph.eliminate_dead_code()  # so that the next GEMM counts only its live users
    return True


def fuse(graph: fx.Graph) -> int:
    return sum(_fuse(gemm) for gemm in nodes.with_target(graph, nodes.GEMM))
