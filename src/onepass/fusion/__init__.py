"""The "onepass" backend of `torch.compile`: rules rewrite the captured graph, and Inductor compiles the rest.

A rule matches what is computed, in the graph's functional ATen form. It may leave out roundings between float32 and
the 16-bit types, as Inductor does. It changes nothing else, and leaves alone whatever only nearly matches.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import fx

from onepass.fusion import epilogues, norms, quantizers, rotary
from onepass.runtime.compat import compiler

# In this order: a norm and an epilogue each want a quantiser that is their result's only user.
_RULES = {
    "shared quantiser": quantizers.share,
    "epilogue": epilogues.fuse,
    "quantiser in an epilogue": quantizers.into_epilogues,
    "norm with its quantiser": norms.fuse,
    "complex rotation": rotary.make_real,
}


def rewrite(graph: fx.Graph) -> Counter[str]:
    """Apply every rule in place, and count how often each matched."""
    counts: Counter[str] = Counter()
    for name, rule in _RULES.items():
        counts[name] = rule(graph)
        graph.eliminate_dead_code()
    graph.lint()
    return counts


def backend(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """`options` are the `mode` and `options` of `torch.compile`, which go to Inductor for this graph alone."""
    return compiler.inductor(module, inputs, rewrite, Path(__file__).parent.glob("*.py"), **options)
