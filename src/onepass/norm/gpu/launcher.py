"""Binding the norm kernels to the layout of a call."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.norm import form, plan
from onepass.norm.arguments import BackwardArgs, ForwardArgs, Gradients, NormResults, operands
from onepass.norm.form import GROUPED, OWN, Fill, Form, Sharing, Sharings, Slots
from onepass.norm.gpu import backward, rows
from onepass.norm.gpu.forward import norm_forward
from onepass.norm.gpu.split import norm_split
from onepass.quant.formats import Format, format_or_none
from onepass.quant.gpu import quantize_rows
from onepass.quant.plan import native_encode
from onepass.runtime import device, layout
from onepass.runtime.gpu.launch import Launch, prepared

_MANY_ROWS = 2**31


class _Problem(NamedTuple):
    device: int
    M: int
    N: int
    centre: bool
    offset: float
    shares: Sharings

    def form(self, codes: Format | None = None, rotation: int = 1) -> Form:
        weight, bias, gate = (share.kind for share in self.shares)
        return Form(self.centre, self.offset != 0, weight, bias, gate, codes, self.M >= _MANY_ROWS, rotation)

    def divisor(self, share: Sharing) -> int:
        """`share.repeat` as `rows.shared_start` takes it. Below 2**31 rows, a multiplier and a shift stand for it."""
        if self.M >= _MANY_ROWS or share.kind != GROUPED:
            return share.repeat if share.kind == GROUPED else 0
        shift = 31 + (share.repeat - 1).bit_length()
        return layout.cdiv(1 << shift, share.repeat) << 6 | shift


def _problem(args: ForwardArgs | BackwardArgs, normalised: Tensor) -> _Problem:
    M, N = form.sizes(normalised, args.dims)
    return _Problem(normalised.get_device(), M, N, args.centre, args.offset, form.sharings(args, M, N))


@prepared
def _forward(
    problem: _Problem, strides: rows.Strides, eps: float, itemsize: int, codes: Format | None, rotation: int
) -> tuple[Launch, ...]:
    """One launch, or the three steps of `norm_split`."""
    index, M, N, gpu = problem.device, problem.M, problem.N, device.facts(problem.device)
    scalars = M, N, 1 / N, eps, problem.offset, strides, *map(problem.divisor, problem.shares)
    constants: dict[str, Any] = {"ALIGN": layout.alignment(N, *strides)}
    if chosen := plan.forward(M, N, itemsize, rotation):
        tile, grid = chosen.tile, (layout.cdiv(M, chosen.tile.rows),)
        constants.update(FORM=problem.form(codes, rotation), TILE=tile, NATIVE=native_encode(gpu))
        warps = tile.threads // gpu.warp
        return (Launch(norm_forward, index, grid, chosen.reason, *scalars, **constants, num_warps=warps),)
    segments, reason = M * layout.cdiv(N, plan.SEGMENT), "the row is too long for one program"
    constants.update(FORM=problem.form(), SEGMENT=plan.SEGMENT, num_warps=256 // gpu.warp)
    return tuple(
        Launch(norm_split, index, (programs,), reason, *scalars, **constants, STEP=step)
        for step, programs in (("measure", segments), ("combine", M), ("normalise", segments))
    )


def _in_segments(launches: Sequence[Launch], args: ForwardArgs, like: NormResults, M: int, N: int) -> Fill:
    wide, rotation = layout.compute_type(args.input.dtype), args.rotation
    written = like.out if like.scale is None else wide
    steps = [launch.bind(*operands(args), written, like.total, like.stats, None, wide) for launch in launches]

    def fill(*tensors: Tensor) -> None:
        *inputs, out, total, stats, scale = tensors
        parts = out.new_empty((M, layout.cdiv(N, plan.SEGMENT) + 1, 3), dtype=wide)
        values = out if scale is None else torch.empty_like(out, dtype=wide)
        for step in steps:
            step(*inputs, values, total, stats, None, parts)
        if scale is not None:
            quantize_rows(values, rotation, out, scale)

    return fill


def norm(args: ForwardArgs, results: NormResults) -> Fill:
    if args.input.numel() == 0:
        return form.fill_empty
    problem, tensors = _problem(args, args.input), operands(args)
    strides = rows.Strides._make(layout.row_strides(tensors, problem.N))
    itemsize = max(tensor.itemsize for tensor in (args.input, results.out, results.total) if tensor is not None)
    first, *later = launches = _forward(problem, strides, args.eps, itemsize, format_or_none(args.dtype), args.rotation)
    fill = _in_segments(launches, args, results, problem.M, problem.N) if later else first.bind(*tensors, *results)
    return layout.reading_rows(fill, tensors, problem.N)


rotated_norm, layer_norm_into = norm, form.into_buffer(norm)


class _Backward(NamedTuple):
    row_sums: Launch | None  # first, for rows that do not fit in registers
    main: Launch
    parameter_grads: Launch | None  # last, if a gradient has several parts
    sums: int  # numbers that the first leaves
    partials: int  # numbers that the last adds up


@prepared
def _backward(problem: _Problem, strides: backward.Strides, load: plan.Load, slots: Slots) -> _Backward:
    index, M, N, shares = problem.device, problem.M, problem.N, problem.shares
    gpu, group_rows, weight_divisor = device.facts(index), shares.group_rows(M), problem.divisor(shares.weight)
    tile, reason, walkers, resident = plan.backward(M // group_rows, group_rows, N, load, gpu)
    parts, segments = M // group_rows * walkers, M * layout.cdiv(N, tile.segment) if tile.segment else 0
    constants: dict[str, Any] = {"FORM": problem.form(), "ALIGN": layout.alignment(N, *strides)}
    row_sums = parameter_grads = None
    if segments:
        scalars, warps = (N, problem.offset, strides, weight_divisor), 256 // gpu.warp
        row_sums = Launch(
            backward.norm_row_sums,
            index,
            (segments,),
            reason,
            *scalars,
            **constants,
            SEGMENT=tile.segment,
            num_warps=warps,
        )
    main = Launch(
        backward.norm_backward,
        index,
        (parts * layout.cdiv(N, tile.block * tile.chunks),),
        reason,
        *(group_rows, walkers, N, 1 / N, problem.offset, strides, weight_divisor, problem.divisor(shares.gate)),
        **constants,
        TILE=tile,
        WEIGHT_SLOT=slots.weight,
        BIAS_SLOT=slots.bias,
        GATE_SLOT=slots.gate,
        num_warps=tile.threads // gpu.warp,
        maxnreg=min(65536 // resident & -8, 255),
    )
    each = [share.repeat // group_rows * walkers for share, slot in zip(shares, slots, strict=True) if slot >= 0]
    if max(each, default=1) > 1:
        adding = plan.parameter_grads(min(each))
        grid = (parts // min(each) * layout.cdiv(N, adding.block), slots.used)
        parameter_grads = Launch(
            backward.norm_parameter_grads, index, grid, adding.reason, parts, N, *(each * 3)[:3], **adding.constants
        )
    return _Backward(row_sums, main, parameter_grads, 2 * segments, parts * slots.used * N)


def _load(args: BackwardArgs, shares: Sharings, slots: Slots) -> plan.Load:
    def sizes(*tensors: Tensor | None) -> list[int]:
        return [0 if tensor is None else tensor.itemsize for tensor in tensors]

    main = sizes(args.grad, args.total_grad, args.total)
    streamed, weight = sum(main + sizes(args.gate, args.input)), sum(sizes(args.weight))
    return plan.Load(max(main), streamed, weight, shares.weight.kind == OWN, slots.used)


def norm_backward(args: BackwardArgs, results: Gradients) -> Fill:
    if args.total.numel() == 0:
        return form.fill_empty_gradients
    problem, wide = _problem(args, args.total), args.stats.dtype
    read, slots = (
        (args.grad, args.total_grad, args.total, args.weight, args.gate, args.input),
        form.slots(problem.shares, results),
    )
    strides = backward.Strides._make(layout.row_strides(read, problem.N))
    launches = _backward(problem, strides, _load(args, problem.shares, slots), slots)
    # Of the gradients of weight, bias and gate, and then None: those that have a slot, and Nones to make up three.
    summed_of = itemgetter(*[i for i, slot in enumerate(slots) if slot >= 0], *[-1] * (len(slots) - slots.used))
    summed = summed_of((results.d_weight, results.d_bias, results.d_gate, None))
    first = launches.row_sums and launches.row_sums.bind(args.grad, args.total, args.weight, wide, wide)
    last = launches.parameter_grads and launches.parameter_grads.bind(wide, *summed)
    main = launches.main.bind(*read, wide, None if first is None else wide, *results, None if last is None else wide)
    new_sums, new_partials = (
        layout.workspace([count], wide, args.stats.device) for count in (launches.sums, launches.partials)
    )

    def fill(*tensors: Tensor) -> None:
        dy, d_later, x, weight, _, gate, source, stats, dx, d_weight, d_bias, d_gate, d_source = tensors
        sums = partials = None
        if first is not None:
            first(dy, x, weight, stats, sums := new_sums())
        if last is not None:
            partials = new_partials()
        main(dy, d_later, x, weight, gate, source, stats, sums, dx, d_weight, d_bias, d_gate, d_source, partials)
        if last is not None:
            last(partials, *summed_of((d_weight, d_bias, d_gate, None)))

    return form.reading_gradient_rows(fill, args, problem.N)
