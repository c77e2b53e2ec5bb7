"""The rule that moves an activation, a gate and a residual into the GEMM before them."""

from typing import Any

from torch import fx
from torch.fx import Node

from onepass.activation.constants import GATED_FORM
from onepass.fusion import activations, nodes
from onepass.fusion.nodes import value
from onepass.gemm.arguments import PackedArgs
from onepass.gemm.packed import packed_gemm


def _halves(y: Node) -> list[Node] | None:
    """The two halves of the last dimension, if `y` is only cut into those."""
    if (parts := nodes.column_parts(y)) is None or len(parts) != 2:
        return None
    return parts if nodes.same_shape(*parts) else None


def activation_after(y: Node) -> activations.Activation | None:
    """The activation of an epilogue that is all that is done with `y`, if there is one."""
    return activations.after(y) or _gated_activation(nodes.casts_after(y)[-1])


def _gated_activation(y: Node) -> activations.Activation | None:
    if (halves := _halves(y)) is None:
        return None
    gate, up = halves
    if (found := activations.after(gate)) is None or found.name not in GATED_FORM:
        return None
    (*_, activated), (*_, factor) = nodes.casts_after(found.result), nodes.casts_after(up)
    product = nodes.only_user(activated)
    if product is None or nodes.only_user(factor) is not product:
        return None
    multiplied = nodes.other_operand(product, nodes.MUL, activated) is factor
    return activations.Activation(GATED_FORM[found.name], product) if multiplied else None


def _fuse(gemm: Node) -> bool:
    args: Any = PackedArgs._make(gemm.args) if gemm.target is packed_gemm.overload else nodes.gemm_arguments(gemm)
    outputs = nodes.results(gemm, 0)
    if getattr(args, "offsets", None) is not None:  # whose rows in no group must stay zeros
        return False
    if len(gemm.users) != 1 or len(outputs) != 1 or args.residual is not None or not nodes.is_float(*outputs):
        return False
    changes: dict[str, Any] = {}
    (end,) = outputs
    if args.activation is None and args.gate is None:
        if (found := activation_after(end)) is not None:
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
    fused = nodes.add_call(end, gemm.target, *args._replace(**changes, dtype=value(end).dtype))
    end.replace_all_uses_with(nodes.add_result(end, fused, 0))
    gemm.graph.eliminate_dead_code()  # so that the next GEMM counts only its live users
    return True


def fuse(graph: fx.Graph) -> int:
    return sum(
        _fuse(gemm) for target in (nodes.GEMM, packed_gemm.overload) for gemm in nodes.with_target(graph, target)
    )
