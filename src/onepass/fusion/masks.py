"""The one rule on Dynamo's own graph, as PyTorch has chosen an attention kernel by the time of the functional one."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from onepass.fusion.nodes import same


def make_dense(graph: fx.Graph) -> None:
    """With a mask whose rows are strided, as a relative position bias's often are, attention stores all its scores."""
    for node in [node for node in graph.nodes if node.target is F.scaled_dot_product_attention]:
        mask: Any = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        value = mask.meta.get("example_value") if isinstance(mask, fx.Node) else None
        if isinstance(value, Tensor) and value.dim() and not (same(value.stride(-1), 1) or same(value.shape[-1], 1)):
            with graph.inserting_before(node):
                node.replace_input_with(mask, graph.call_method("contiguous", (mask,)))
