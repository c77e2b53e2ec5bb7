"""Running a call of 8-bit attention: its codes, and then the kernel that attends."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from onepass.attention import constants
from onepass.attention.arguments import AttentionArgs, Segment
from onepass.attention.gpu.codes import Strides
from onepass.attention.gpu.launches import Call, Codes, Launches, Stretch, launches, positioning
from onepass.attention.plan import Form, HopperTile, Tile, Work
from onepass.runtime import control, layout


def call_of(args: AttentionArgs, out: Tensor, positioned: bool = False) -> Call:
    q, k, v, mask, causal, scale, values = args
    (B, heads, L, D), (_, key_heads, S, _), controlled = out.shape, v.shape, control.current.get()
    width, tokens_first = constants.padded_width(D), not out.is_contiguous()
    return Call(
        v.get_device(),
        Form(heads, key_heads, D, width, causal, mask is not None, values != torch.int8, tokens_first),
        Work(B * heads, B * key_heads, L, S, causal),
        v.dtype,
        scale,
        None if positioned else Strides(*q.stride()),
        None if positioned else Strides(*k.stride()),
        Strides(*v.stride()),
        (0, 0) if mask is None else mask.stride(),
        controlled.plan if controlled and isinstance(controlled.plan, (Tile, HopperTile)) else None,
    )


def allocated(planned: Launches, like: Tensor) -> Codes:
    pairs = zip(planned.sizes, planned.dtypes, strict=True)
    return Codes(*[dtype and like.new_empty(size, dtype=dtype) for size, dtype in pairs])


def attention(args: AttentionArgs, out: Tensor) -> None:
    q, k, v, mask, *_ = args
    if not (q.numel() and k.numel()):
        out.zero_()
        return
    planned, mask = launches(call_of(args, out)), None if mask is None else mask.view(torch.uint8)
    codes = allocated(planned, v)
    planned.queries(q, k, v, mask, codes.q, codes.q_scales, codes.channels, codes.ranges)
    planned.keys(k, v, mask, codes.channels, codes.k, codes.v, codes.v_starts, codes.records)
    planned.attend(*codes, out)


def _stretches(segments: Sequence[Segment], interleaved: bool) -> Iterator[tuple[Stretch, tuple[Tensor | None, ...]]]:
    """With the kernel's first tensors."""
    start = 0
    for x, weight, cos, sin, eps in segments:
        norm = None if eps < 0 else "token" if weight is not None and weight.dim() == 2 else "head"
        cos, sin = (layout.packed(each.float()) for each in torch.broadcast_tensors(cos, sin))
        strides, stop = Strides(*x.transpose(1, 2).stride()), start + x.shape[1]
        if stop > start:
            stretch = Stretch(start, stop, strides, cos.stride(0) * (len(cos) > 1), norm, eps, interleaved)
            yield stretch, (x, layout.packed(weight), cos, sin)
        start = stop


def positioned_attention(
    queries: Sequence[Segment], keys: Sequence[Segment], interleaved: bool, args: AttentionArgs, out: Tensor
) -> None:
    """The q and k of `args` are not read."""
    call, v, mask = call_of(args, out, True), args.v, None if args.mask is None else args.mask.view(torch.uint8)
    planned, of_keys = launches(call), list(_stretches(keys, interleaved))
    codes = allocated(planned, v)
    planned.queries(None, None, v, mask, None, None, codes.channels, codes.ranges)
    longest, tensors = max(of_keys, key=lambda each: each[0].stop - each[0].start)
    positioning(call, "mean", longest)(*tensors, mask, codes.channels, None, None)
    for stretch, tensors in _stretches(queries, interleaved):
        positioning(call, "queries", stretch)(*tensors, None, None, codes.q, codes.q_scales)
    for stretch, tensors in of_keys:
        positioning(call, "keys", stretch)(*tensors, mask, codes.channels, codes.k, codes.records)
    planned.keys(None, v, mask, codes.channels, None, codes.v, codes.v_starts, codes.records)
    planned.attend(*codes, out)
