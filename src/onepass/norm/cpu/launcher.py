"""Binding the Numba norm kernels to the layout of a call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.norm import form
from onepass.norm.cpu import kernels
from onepass.quant.constants import FORMATS
from onepass.runtime import layout
from onepass.runtime.cpu_pages import expect_writes
from onepass.runtime.cpu_rows import KINDS, MODELS, addresses
from onepass.runtime.cpu_threads import spreading

Fill = Callable[..., None]

# The parts of a weight gradient are set by the shape alone, so that the thread count cannot change the bits.
_MAX_PARTS, _PART_SIZE, _PART_ROWS = 64, 1 << 15, 8


def _places(tensors: Sequence[Tensor | None], M: int, N: int) -> tuple[tuple[int, int, int], ...]:
    return tuple(
        (0 if tensor is None else KINDS[tensor.dtype], stride, form.sharing(tensor, M, N).repeat)
        for tensor, stride in zip(tensors, layout.row_strides(tensors, N), strict=True)
    )


def norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None, dims: int,
    centre: bool, offset: float, eps: float, dtype: torch.dtype, keep: bool, *results: Tensor | None,
) -> Fill:  # fmt: skip
    if input.numel() == 0:
        return form.fill_empty
    (M, N), tensors = form.sizes(input, dims), (input, weight, bias, residual, gate)
    codes, places = FORMATS[dtype].numbers if dtype in FORMATS else None, _places(tensors, M, N)
    written = layout.compute_type(input.dtype) if codes else dtype
    models = MODELS[(input if residual is None else residual).dtype], MODELS[written]
    run = spreading(kernels.norm_forward, M, N + 32)

    def fill(*given: Tensor | None) -> None:
        run(models, addresses(given), places, N, centre, eps, offset or -0.0, codes)

    return layout.reading_rows(expect_writes(fill, results), tensors, N)


def layer_norm_into(input: Tensor, weight: Tensor, bias: Tensor, eps: float, output: Tensor) -> None:
    tensors = input, weight, bias, None, None
    norm(*tensors, 1, True, 0.0, eps, output.dtype, False)(*tensors, output, None, None, None)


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
    slots = tuple(summed.index(which) if which in summed else -1 for which in range(3))
    part_rows = max(layout.cdiv(M, _MAX_PARTS), _PART_SIZE // N, _PART_ROWS if summed else 1)
    per_group, places = layout.cdiv(group_rows, part_rows), _places((*tensors, results[4]), M, N)
    parts, models = M // group_rows * per_group, (MODELS[total.dtype], MODELS[grad.dtype])
    run, finishing = spreading(kernels.norm_backward, parts, 2 * min(part_rows, group_rows) * (N + 32)), []
    for which in summed:
        share, strips = shares[which].repeat // group_rows * per_group, layout.cdiv(N, kernels.STRIP)
        finish = spreading(kernels.norm_parameter_grads, parts // share * strips, share * min(N, kernels.STRIP))
        finishing.append((finish, MODELS[results[1 + which].dtype], share, 9 + which))

    def fill(*given: Tensor | None) -> None:
        at, partials = addresses(given), torch.empty(parts * len(summed) * N, dtype=torch.float64, device="cpu")
        run(models, at, places, N, centre, offset or -0.0, group_rows, part_rows, partials.data_ptr(), slots)
        for slot, (finish, model, share, position) in enumerate(finishing):
            finish(model, partials.data_ptr() + 8 * N * slot, len(summed) * N, share, N, at[position])

    return form.reading_gradient_rows(expect_writes(fill, results), (*tensors[:4], None, *tensors[5:]), stats, N)
