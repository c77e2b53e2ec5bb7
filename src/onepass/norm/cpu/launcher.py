"""Binding the Numba norm kernels to the layout of a call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onepass.norm import form
from onepass.norm.arguments import BackwardArgs, ForwardArgs, Gradients, NormResults, operands
from onepass.norm.cpu import backward, forward
from onepass.norm.cpu.rows import NO_OFFSET, Place
from onepass.norm.form import Fill
from onepass.quant.formats import format_or_none
from onepass.runtime import layout
from onepass.runtime.cpu.pages import expect_writes
from onepass.runtime.cpu.rows import KINDS, MODELS
from onepass.runtime.cpu.threads import spreading

# The parts of a weight gradient are set by the shape alone, so that the thread count cannot change the bits.
_MAX_PARTS, _PART_SIZE, _PART_ROWS = 64, 1 << 15, 64


# Few partial sums are added up by the thread that ends last, in memory that is kept for the next call.
_SMALL_PARTIALS = 1 << 14
_spare: list[Tensor] = []


def _places(tensors: Sequence[Tensor | None], M: int, N: int) -> list[Place]:
    return [
        Place(0 if tensor is None else KINDS[tensor.dtype], stride, form.sharing(tensor, M, N).repeat)
        for tensor, stride in zip(tensors, layout.row_strides(tensors, N), strict=True)
    ]


def norm(args: ForwardArgs, results: NormResults) -> Fill:
    if args.input.numel() == 0:
        return form.fill_empty
    (M, N), tensors, codes = form.sizes(args.input, args.dims), operands(args), format_or_none(args.dtype)
    normalised = args.input if args.residual is None else args.residual
    models = MODELS[normalised.dtype], MODELS[layout.compute_type(args.input.dtype) if codes else args.dtype]
    problem = forward.Problem(*models, N, args.centre, args.eps, args.offset or NO_OFFSET, *_places(tensors, M, N))
    fixed = problem, codes and codes.encoding, args.rotation
    fill = spreading(forward.norm_forward, M, N + 32, (*tensors, *results), fixed)
    return layout.reading_rows(expect_writes(fill, results), tensors, N)


rotated_norm, layer_norm_into = norm, form.into_buffer(norm)


def norm_backward(args: BackwardArgs, results: Gradients) -> Fill:
    if args.total.numel() == 0:
        return form.fill_empty_gradients
    M, N = form.sizes(args.total, args.dims)
    tensors = args.grad, args.total_grad, args.total, args.weight, args.bias, args.gate, args.input
    shares = form.sharings(args, M, N)
    slots, group_rows = form.slots(shares, results), shares.group_rows(M)
    part_rows = max(layout.cdiv(M, _MAX_PARTS), _PART_SIZE // N, min(_PART_ROWS, max(M // 8, 4)) if slots.used else 1)
    per_group = layout.cdiv(group_rows, part_rows)
    weight_parts, bias_parts, gate_parts = (max(share.repeat // group_rows, 1) * per_group for share in shares)
    parts = M // group_rows * per_group
    problem = backward.Problem(
        model=MODELS[args.total.dtype],
        dy_model=MODELS[args.grad.dtype],
        N=N,
        centred=args.centre,
        offset=args.offset or NO_OFFSET,
        places=backward.Places._make(_places((*tensors, results.d_input), M, N)),
        group_rows=group_rows,
        part_rows=part_rows,
        parts=parts,
        slots=slots,
        shares=(weight_parts, bias_parts, gate_parts),
    )
    size, like = backward.COUNTER + parts * slots.used * N, (*tensors, args.stats, *results, args.stats)
    small = size <= _SMALL_PARTIALS
    run = spreading(backward.norm_backward, parts, 2 * min(part_rows, group_rows) * (N + 32), like, (problem, small))
    strips, work = layout.cdiv(N, backward.STRIP), parts * min(N, backward.STRIP)
    finish = spreading(backward.norm_parameter_grads, strips, work, like, (problem,))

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
    return form.reading_gradient_rows(expect_writes(fill, results), args, N)
