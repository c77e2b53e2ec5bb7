"""The rule that has the rotary kernel write the codes of q and k for 8-bit attention."""

from typing import Any

from torch import fx
from torch.fx import Node

from onepass.attention.constants import padded_width
from onepass.attention.ops import quantized_attention
from onepass.attention.positioned import positioned_attention
from onepass.fusion import nodes
from onepass.fusion.nodes import calls, value
from onepass.fusion.rotary import is_swap
from onepass.rotary.segments import rotary


def _source(node: Any) -> Node | None:
    """The call of `rotary` whose result this is, with its heads before its tokens, if nothing else reads that."""
    swapped = False
    while len(node.users) == 1:
        if calls(node, rotary):
            return node if swapped else None
        if is_swap(node):
            swapped = not swapped
        elif nodes.cast_source(node) is None:
            return None
        node = node.args[0]
    return None


def fuse(graph: fx.Graph) -> int:
    count = 0
    for node in nodes.with_target(graph, quantized_attention.overload):
        (q, k), channels = map(_source, node.args[:2]), value(node).shape[-1]
        if q is None or k is None or type(channels) is not int or channels != padded_width(channels):
            continue
        (*queries, interleaved, _), (*keys, also_interleaved, _) = q.args, k.args
        if interleaved == also_interleaved and not nodes.reaches_output(node):
            pairs: Any = list(zip(queries, keys, strict=True))
            lists = [[*ours, *theirs] for ours, theirs in pairs]
            fused = nodes.add_call(node, positioned_attention, *lists, len(pairs[0][0]), interleaved, *node.args[2:])
            node.replace_all_uses_with(fused)
            graph.erase_node(node)
            count += 1
    return count
