"""The rules that quantise an input once for all its GEMMs, and in the epilogue of the GEMM that makes it."""

import operator
from itertools import pairwise
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from onepass.fusion import nodes
from onepass.gemm.arguments import GemmArgs
from onepass.quant.arguments import QuantizeArgs
from onepass.quant.constants import ROW, STRIP


def arguments(quantizer: Node) -> QuantizeArgs:
    given: Any = quantizer.args
    return QuantizeArgs(*given)


def readers(quantizer: Node) -> set[Node]:
    return {reader for result in quantizer.users for reader in result.users}


def replace(quantizer: Node, codes: Node, scale: Node) -> None:
    for index, new in enumerate((codes, scale)):
        for result in nodes.results(quantizer, index):
            result.replace_all_uses_with(new)


def _has_even_rows(tensor: Any) -> bool:
    """Whether its rows are dense, and one stride apart."""
    leading = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    steps = [(size, stride) for size, stride in leading if not nodes.same(size, 1)]
    spans = (nodes.same(outer, size * stride) for (_, outer), (size, stride) in pairwise(steps))
    return nodes.same(tensor.stride(-1), 1) and all(spans)


def gather_rows(graph: fx.Graph) -> None:
    """A quantiser would copy any other rows. Inductor copies faster, and can join that to the pass before."""
    for quantizer in nodes.with_target(graph, nodes.QUANTIZE):
        input: Any = arguments(quantizer).input
        if nodes.value(input).dim() > 1 and not _has_even_rows(nodes.value(input)):
            dense = nodes.add_call(quantizer, nodes.aten.clone.default, input, memory_format=torch.contiguous_format)
            quantizer.replace_all_uses_with(nodes.add_call(quantizer, nodes.QUANTIZE, dense, *quantizer.args[1:]))


def share(graph: fx.Graph) -> int:
    first: dict[tuple[Any, ...], Node] = {}
    count = 0
    for quantizer in nodes.with_target(graph, nodes.QUANTIZE):
        if any(reader.op == "output" for reader in readers(quantizer)):  # results must not come to share memory
            continue
        input, dtype, group, rotation = arguments(quantizer)
        earlier = first.setdefault((nodes.narrowest(input), dtype, tuple(group), rotation), quantizer)
        if earlier is not quantizer:
            quantizer.replace_all_uses_with(earlier)
            count += 1
    return count


def takes_as_input(reader: Node, quantizer: Node) -> bool:
    if not nodes.calls(reader, nodes.GEMM):
        return False
    args, mine = nodes.gemm_arguments(reader), [each for each in reader.all_input_nodes if each in quantizer.users]
    return mine == [args.a, args.a_scale] and args.dtype.is_floating_point


def _into_epilogue(quantizer: Node) -> bool:
    input, dtype, group, rotation = arguments(quantizer)
    y: Any = nodes.before_casts(input)  # type: ignore[arg-type]
    if tuple(group) != ROW or rotation != 1 or y.target is not operator.getitem:
        return False
    (gemm, _), gemms = y.args, readers(quantizer)
    if not nodes.calls(gemm, nodes.GEMM) or nodes.only_user(nodes.casts_after(y)[-1]) is not quantizer:
        return False
    args = nodes.gemm_arguments(gemm)
    if args.activation is None or len(gemm.users) > 1 or not all(takes_as_input(each, quantizer) for each in gemms):
        return False
    fused = nodes.add_call(quantizer, nodes.GEMM, *args._replace(dtype=dtype))
    replace(quantizer, nodes.add_result(quantizer, fused, 0), nodes.add_result(quantizer, fused, 1))
    for reader in gemms:
        reader.update_arg(GemmArgs._fields.index("a_group"), list(STRIP))
    return True


def into_epilogues(graph: fx.Graph) -> int:
    """An epilogue sees only a block of each row, so scales by row become finer ones. It cannot rotate."""
    return sum(_into_epilogue(quantizer) for quantizer in nodes.with_target(graph, nodes.QUANTIZE))
