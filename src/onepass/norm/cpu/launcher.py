"""Binding the Numba norm kernels to the layout of a call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.norm import form
from onepass.norm.cpu import backward, forward
from onepass.quant.formats import CODE_TYPES, format_of
from onepass.runtime import layout
from onepass.runtime.cpu.pages import expect_writes
from onepass.runtime.cpu.rows import KINDS, MODELS
from onepass.runtime.cpu.threads import spreading

Fill = Callable[..., None]

# The parts of a weight gradient are set by the shape alone, so that the thread count cannot change the bits.
_MAX_PARTS, _PART_SIZE, _PART_ROWS = 64, 1 << 15, 64


# Few partial sums are added up by the thread that ends last, in memory that is kept for the next call.
_SMALL_PARTIALS = 1 << 14
_spare: list[Tensor] = []


def _places(tensors: Sequence[Tensor | None], M: int, N: int) -> tuple[tuple[int, int, int], ...]:
    return tuple(
        (0 if tensor is None else KINDS[tensor.dtype], stride, form.sharing(tensor, M, N).repeat)
        for tensor, stride in zip(tensors, layout.row_strides(tensors, N), strict=True)
    )


def norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, dims: int,
    centre: bool, offset: float, eps: float, dtype: torch.dtype, keep: bool, *results: Tensor | None,
    rotation: int = 1,
) -> Fill:  # fmt: skip
    if input.numel() == 0:
        return form.fill_empty
    (M, N), tensors = form.sizes(input, dims), (input, weight, bias, residual, gate)
    codes, places = (format_of(dtype).encoding, rotation) if dtype in CODE_TYPES else None, _places(tensors, M, N)
    written = layout.compute_type(input.dtype) if codes else dtype
    models = MODELS[(input if residual is None else residual).dtype], MODELS[written]
    fixed = models, places, N, centre, eps, offset or -0.0, codes
    fill = spreading(forward.norm_forward, M, N + 32, (*tensors, *results), fixed)
    return layout.reading_rows(expect_writes(fill, results), tensors, N)


rotated_norm, layer_norm_into = form.variants(norm)


def norm_backward(
    grad: Tensor, total_grad: Tensor | None, total: Tensor, weight: Tensor | None, bias: Tensor | None,
    gate: Tensor | None, input: Tensor | None, stats: Tensor, dims: int, centre: bool, offset: float, eps: float,
    wanted: Sequence[bool], input_dtype: torch.dtype | None, *results: Any,
) -> Fill:  # fmt: skip
    if total.numel() == 0:
        return form.fill_empty_gradients
    (M, N), tensors = form.sizes(total, dims), (grad, total_grad, total, weight, bias, gate, input)
    shares = [form.sharing(operand, M, N) for operand in (weight, bias, gate)]
    summed, group_rows = form.summed(shares, results[1:4]), form.group_rows(M, *shares)
    slots = form.slots(summed)
    part_rows = max(layout.cdiv(M, _MAX_PARTS), _PART_SIZE // N, min(_PART_ROWS, max(M // 8, 4)) if summed else 1)
    per_group, places = layout.cdiv(group_rows, part_rows), _places((*tensors, results[4]), M, N)
    parts, models = M // group_rows * per_group, (MODELS[total.dtype], MODELS[grad.dtype])
    each = tuple(max(share.repeat // group_rows, 1) * per_group for share in shares)
    size, like = backward.COUNTER + parts * len(summed) * N, (*tensors, stats, *results, stats)
    small, adding = size <= _SMALL_PARTIALS, (places, N, parts, slots, each)
    fixed = models, *adding, centre, offset or -0.0, group_rows, part_rows, small
    run = spreading(backward.norm_backward, parts, 2 * min(part_rows, group_rows) * (N + 32), like, fixed)
    strips, work = layout.cdiv(N, backward.STRIP), parts * min(N, backward.STRIP)
    finish = spreading(backward.norm_parameter_grads, strips, work, like, (MODELS[stats.dtype], *adding))

    def fill_small(*given: Tensor | None) -> None:
        try:
            partials = _spare.pop()
        except IndexError:
            partials = torch.zeros(_SMALL_PARTIALS, dtype=torch.float64, device="cpu")
        run(*given, partials)
        _spare.append(partials)

    def fill_large(*given: Tensor | None) -> None:
        partials = torch.empty(size, dtype=torch.float64, device="cpu")
        run(*given, partials)
        finish(*given, partials)

    fill = fill_small if small else fill_large
    return form.reading_gradient_rows(expect_writes(fill, results), (*tensors[:4], None, *tensors[5:]), stats, N)
