"""Saying why a rewritten graph still has passes of its own over an 8-bit layer's input."""

from collections import Counter
from typing import Any

from torch import fx
from torch.fx import Node

from onepass.fusion import nodes, norms, quantizers
from onepass.nn.joined import joined_gemm


def _reason(quantizer: Node) -> str:
    source: Any
    source, _, _, rotation = quantizers.arguments(quantizer)
    if norms.norm_of(source, shared=True) is not None:
        return "after a norm whose result has other users"
    origin = nodes.before_casts(source)
    while origin.target in nodes.VIEWS:
        origin = nodes.before_casts(origin.all_input_nodes[0])
    if origin.op == "placeholder":
        return "of an input of the block"
    if "attention" in str(origin.target):
        return "after attention"
    if origin.target in (nodes.GEMM, joined_gemm):
        return "after a GEMM, whose epilogue cannot rotate" if rotation > 1 else "after a GEMM with no activation"
    name = str(origin.target).split(".")[1] if "." in str(origin.target) else str(origin.target)
    return f"after {name}, which is no step of a rule"


def separate_quantizers(graph: fx.Graph) -> Counter[str]:
    return Counter(map(_reason, nodes.with_target(graph, nodes.QUANTIZE)))
