"""The "onepass" backend of `torch.compile`: rules rewrite the captured graph, and Inductor compiles the rest.

A rule matches what is computed, in the graph's functional ATen form. It may leave out roundings between float32 and
the 16-bit types, as Inductor does, and give an input finer scales. It leaves alone whatever only nearly matches.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from onepass.fusion import attention, complex, epilogues, gemms, masks, norms, quantizers, rotary
from onepass.fusion.leftovers import separate_quantizers
from onepass.fusion.nodes import aten
from onepass.nn import joined
from onepass.runtime.compat import compiler

__all__ = ["backend", "compiled", "rewrite", "separate_quantizers"]

# In this order: a norm and an epilogue each want a quantiser that is their result's only user.
_RULES = {
    "shared quantiser": quantizers.share,
    "GEMM split for an activation": gemms.split_outputs,
    "epilogue": epilogues.fuse,
    "GEMM split for two inputs": gemms.split_inputs,
    "quantiser in an epilogue": quantizers.into_epilogues,
    "norm with its quantiser": norms.fuse,
    "joined GEMM": gemms.join,
    "complex product": complex.make_real,
    "rotary kernel": rotary.fuse,
    "codes from the rotary kernel": attention.fuse,
}


def rewrite(graph: fx.Graph) -> Counter[str]:
    """Apply every rule in place, and count how often each matched."""
    counts: Counter[str] = Counter()
    if any("as_strided" in str(node.target) for node in graph.nodes):  # rules change where values lie in memory
        return counts
    for node in graph.nodes:
        if node.target is aten.view.default:
            node.target = aten.reshape.default
    for name, rule in _RULES.items():
        counts[name] = rule(graph)
        graph.eliminate_dead_code()
    quantizers.gather_rows(graph)
    graph.eliminate_dead_code()
    graph.lint()
    return counts


def compiled(module: fx.GraphModule, inputs: Sequence[Any], rules: Callable[[fx.Graph], object], **options: Any) -> Any:
    masks.make_dense(module.graph)
    module.recompile()
    return joined.joining(compiler.inductor(module, inputs, rules, **options))


def backend(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """`options` are the `mode` and `options` of `torch.compile`, which go to Inductor for this graph alone."""
    return compiled(module, inputs, rewrite, **options)
