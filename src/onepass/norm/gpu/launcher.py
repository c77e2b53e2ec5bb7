"""Binding the norm kernels to the layout of a call."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from onepass.norm import form, plan
from onepass.norm.form import GROUPED, OWN, Form, Sharing
from onepass.norm.gpu import backward
from onepass.norm.gpu.forward import norm_forward
from onepass.norm.gpu.split import norm_split
from onepass.quant.constants import ROW
from onepass.quant.formats import Format, format_or_none
from onepass.quant.gpu import quantize
from onepass.quant.plan import native_encode
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared

Fill = Callable[..., None]


def _form(centre: bool, offset: float, shares: Sequence[Sharing], codes: Format | None, M: int) -> Form:
    return Form(centre, offset != 0, shares[0].kind, shares[1].kind, shares[2].kind, codes, M >= 2**31)


def _divisor(share: Sharing, F: Form) -> int:
    """`share.repeat` as `rows.shared_start` takes it. Below 2**31 rows, a multiplier and a shift stand for it."""
    if F.many_rows or share.kind != GROUPED:
        return share.repeat if share.kind == GROUPED else 0
    shift = 31 + (share.repeat - 1).bit_length()
    return layout.cdiv(1 << shift, share.repeat) << 6 | shift


@prepared
def _forward(
    index: int, itemsize: int, F: Form, M: int, N: int, eps: float, offset: float, strides: tuple[int, ...],
    shares: tuple[Sharing, ...],
) -> tuple[Launch, ...]:  # fmt: skip
    gpu, align = device.facts(index), layout.alignment(N, *strides)
    scalars = M, N, 1 / N, eps, offset, strides, *(_divisor(share, F) for share in shares)
    if chosen := plan.forward(M, N, itemsize, F.rotation):
        tile, grid = chosen.tile, (layout.cdiv(M, chosen.tile.rows),)
        options = {
            "F": F,
            "T": tile,
            "ALIGN": align,
            "NATIVE": native_encode(gpu),
            "num_warps": tile.threads // gpu.warp,
        }
        return (Launch(norm_forward, index, grid, chosen.reason, *scalars, **options),)
    segments, reason = M * layout.cdiv(N, plan.SEGMENT), "the row is too long for one program"
    options = {
        "F": replace(F, codes=None, rotation=1),
        "SEGMENT": plan.SEGMENT,
        "ALIGN": align,
        "num_warps": 256 // gpu.warp,
    }
    return tuple(
        Launch(norm_split, index, (programs,), reason, *scalars, **options, STEP=step)
        for step, programs in (("measure", segments), ("combine", M), ("normalise", segments))
    )


def _in_segments(steps: Sequence[Fill], M: int, N: int, rotation: int) -> Fill:
    def fill(*tensors: Tensor) -> None:
        *inputs, y, total, stats, scale = tensors
        wide = layout.compute_type(inputs[0].dtype)
        parts = y.new_empty((M, layout.cdiv(N, plan.SEGMENT) + 1, 3), dtype=wide)
        values = y if scale is None else torch.empty_like(y, dtype=wide)
        for step in steps:
            step(*inputs, values, total, stats, None, parts)
        if scale is not None:
            quantize(values, y.dtype, ROW, rotation)(values, y, scale)

    return fill


def norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, dims: int,
    centre: bool, offset: float, eps: float, dtype: torch.dtype, keep: bool, *results: Tensor | None,
    rotation: int = 1,
) -> Fill:  # fmt: skip
    if input.numel() == 0:
        return form.fill_empty
    (M, N), tensors = form.sizes(input, dims), (input, weight, bias, residual, gate)
    shares = tuple(form.sharing(operand, M, N) for operand in (weight, bias, gate))
    F, strides = _form(centre, offset, shares, format_or_none(dtype), M), tuple(layout.row_strides(tensors, N))
    itemsize = max(tensor.element_size() for tensor in (input, *results[:2]) if tensor is not None)
    launches = _forward(input.get_device(), itemsize, replace(F, rotation=rotation), M, N, eps, offset, strides, shares)
    steps = [launch.for_one_signature() for launch in launches]
    return layout.reading_rows(steps[0] if len(steps) == 1 else _in_segments(steps, M, N, rotation), tensors, N)


rotated_norm, layer_norm_into = form.variants(norm)


@prepared
def _backward(
    index: int, load: plan.Load, F: Form, M: int, N: int, offset: float, strides: tuple[int, ...],
    shares: tuple[Sharing, ...], summed: tuple[int, ...],
) -> tuple[Launch | None, Launch, Launch | None, int]:  # fmt: skip
    gpu, align, group_rows = device.facts(index), layout.alignment(N, *strides), form.group_rows(M, *shares)
    chosen = plan.backward(M // group_rows, group_rows, N, load, gpu)
    tile, parts = chosen.tile, M // group_rows * chosen.walkers
    summing = finish = None
    if tile.segment:
        summing = Launch(
            backward.norm_row_sums, index, (M * layout.cdiv(N, tile.segment),), chosen.reason, N, offset, strides,
            _divisor(shares[0], F), F=F, SEGMENT=tile.segment, ALIGN=align, num_warps=256 // gpu.warp,
        )  # fmt: skip
    main = Launch(
        backward.norm_backward, index, (parts * layout.cdiv(N, tile.block * tile.chunks),), chosen.reason, group_rows,
        chosen.walkers, N, 1 / N, offset, strides, _divisor(shares[0], F), _divisor(shares[2], F), F=F, T=tile,
        SLOTS=form.slots(summed),
        ALIGN=align, num_warps=tile.threads // gpu.warp,
        maxnreg=min(65536 // chosen.resident & -8, 255),
    )  # fmt: skip
    each = [shares[which].repeat // group_rows * chosen.walkers for which in summed]
    if max(each, default=1) > 1:
        adding = plan.parameter_grads(min(each))
        grid = (parts // min(each) * layout.cdiv(N, adding.block), len(summed))
        finish = Launch(
            backward.norm_parameter_grads, index, grid, adding.reason, parts, N, *(each * 3)[:3], **adding.constants
        )
    return summing, main, finish, parts


def norm_backward(
    grad: Tensor, total_grad: Tensor | None, total: Tensor, weight: Tensor | None, bias: Tensor | None,
    gate: Tensor | None, input: Tensor | None, stats: Tensor, dims: int, centre: bool, offset: float, eps: float,
    wanted: Sequence[bool], input_dtype: torch.dtype | None, *results: Tensor | None,
) -> Fill:  # fmt: skip
    if total.numel() == 0:
        return form.fill_empty_gradients
    (M, N), tensors = form.sizes(total, dims), (grad, total_grad, total, weight, gate, input)
    shares = tuple(form.sharing(operand, M, N) for operand in (weight, bias, gate))
    summed = form.summed(shares, results[1:4])
    F, strides = _form(centre, offset, shares, None, M), tuple(layout.row_strides(tensors, N))
    sizes = [0 if tensor is None else tensor.element_size() for tensor in tensors]
    load = plan.Load(max(sizes[:3]), sum(sizes) - sizes[3], sizes[3], F.weight == OWN, len(summed))
    *launches, parts = _backward(total.get_device(), load, F, M, N, offset, strides, shares, summed)
    summing, main, finish = (launch and launch.for_one_signature() for launch in launches)
    segments, unused = launches[0].grid[0] if launches[0] else 0, (None,) * (3 - len(summed))

    def fill(
        dy: Tensor, d_later: Tensor, x: Tensor, weight: Tensor, _: Tensor, gate: Tensor, source: Tensor, stats: Tensor,
        dx: Tensor, *gradients: Tensor | None,
    ) -> None:  # fmt: skip
        sums = partials = None
        if summing is not None:
            sums = stats.new_empty(2 * segments)
            summing(dy, x, weight, stats, sums)
        if finish is not None:
            partials = stats.new_empty(parts * len(summed) * N)
        main(dy, d_later, x, weight, gate, source, stats, sums, dx, *gradients, partials)
        if finish is not None:
            finish(partials, *[gradients[slot] for slot in summed], *unused)

    return form.reading_gradient_rows(fill, (grad, total_grad, total, weight, None, gate, input), stats, N)
