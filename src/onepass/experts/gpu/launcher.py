"""Binding the launches of either path, for tensors of one layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.experts import plan, steps
from onepass.experts.arguments import STACK_TENSORS, TENSORS, ExpertsArgs, ExpertsResults, Stack
from onepass.experts.gpu import few, routes
from onepass.gemm.arguments import GemmArgs
from onepass.gemm.gpu import launcher
from onepass.gemm.gpu.grouped import row_tiles_size
from onepass.gemm.operands import Strides
from onepass.gemm.problem import Activation, Packing, describe
from onepass.quant.constants import ROW, STRIP, TENSOR, Group, scale_shape
from onepass.quant.formats import format_or_none
from onepass.quant.gpu import quantize_dense_rows
from onepass.quant.plan import native_decode, native_encode
from onepass.runtime import backends, device, layout
from onepass.runtime.gpu.launch import Launch
from onepass.runtime.layout import cdiv, next_power_of_2

Fill = Callable[..., None]
Pair = tuple[Any, Any]  # rows, and any scales of theirs
Tensors = tuple[Any, ...]


class _Rows(NamedTuple):
    """The input of a GEMM, before there is one."""

    shape: tuple[int, int]
    dtype: torch.dtype
    group: Group | None  # None for plain values

    @property
    def like(self) -> tuple[torch.dtype, torch.dtype | None]:
        return self.dtype, None if self.group is None else torch.float32

    def allocator(self, where: torch.device) -> Callable[[], tuple[Tensor, Tensor | None]]:
        values = layout.workspace(self.shape, self.dtype, where)
        if self.group is None:
            return lambda: (values(), None)
        scales = layout.workspace(scale_shape(self.shape, self.group), torch.float32, where)
        return lambda: (values(), scales())


def _encoder(rows: _Rows, stack: Stack) -> tuple[_Rows, Callable[[Tensor, Any], tuple[Tensor, Any]]]:
    """Rows as rotated weights take them, and the function that makes them so. For others it does nothing."""
    if stack.rotation == 1:
        return rows, lambda values, scales: (values, scales)
    codes = _Rows(rows.shape, stack.input_codes, ROW)
    fill = quantize_dense_rows(rows.shape, rows.dtype, codes.dtype, stack.rotation, stack.codes.get_device())
    new = codes.allocator(stack.codes.device)

    def encode(values: Tensor, scales: None) -> tuple[Tensor, Tensor | None]:
        made = new()
        fill(values, *made)
        return made

    return codes, encode


def _few_tokens(args: ExpertsArgs) -> Fill:
    (tokens, choices), (count, width, inner), (up, down) = args.indices.shape, args.down.shape, args.stacks
    index, activation, total = args.input.get_device(), args.activation, args.indices.numel()
    gpu, hidden = device.facts(index), _Rows((total, inner), torch.bfloat16, None)
    x, encode_input = _encoder(_Rows((tokens, width), args.input.dtype, None), up)
    h, encode_hidden = _encoder(hidden, down)

    def launch(
        kernel: Any, items: int, rows: _Rows, stack: Stack, N: int, matrices: int, fused: Activation | None
    ) -> Launch:
        problem = describe(rows.dtype, ROW, stack.codes.dtype, stack.group, fused, torch.float32, False)
        sweep = plan.sweep(matrices, rows.shape[1], gpu)
        constants: dict[str, Any] = {"EXPERTS": count, "CHOICES": choices, "N": N, "K": rows.shape[1]}
        constants |= {"PROBLEM": problem, "NATIVE": native_decode(gpu), "SWEEP": sweep, "num_warps": sweep.warps}
        grid, reason = (items * (N // sweep.cols),), "few tokens: each route reads its own expert"
        return Launch(kernel, index, grid, reason, items, **constants, enable_fp_fusion=True, num_stages=1)

    first = launch(few.experts_up, total, x, up, inner, 1 + activation.gated, activation)
    second = launch(few.experts_down, tokens, h, down, width, choices, None)
    to_hidden = first.bind(*x.like, args.indices, *up.tensors, hidden.dtype)
    to_out = second.bind(*h.like, args.indices, args.weights, *down.tensors, args.input)
    new_hidden = layout.workspace(hidden.shape, hidden.dtype, args.input.device)

    def fill(input: Tensor, indices: Tensor, weights: Tensor, up: Any, down: Any, out: Tensor) -> None:
        (up_codes, up_scale, _, up_bias), (down_codes, down_scale, _, down_bias), values = up, down, new_hidden()
        to_hidden(*encode_input(input, None), indices, up_codes, up_scale, up_bias, values)
        to_out(*encode_hidden(values, None), indices, weights, down_codes, down_scale, down_bias, out)

    return fill


class _Gemm(NamedTuple):
    run: Callable[[Pair, Tensors, Pair, Tensor], object]  # of its input, a stack's tensors, its results and row tiles
    rows: int  # in a tile


def _gemm(a: _Rows, stack: Stack, out: _Rows, activation: Activation | None) -> _Gemm:
    packed, integers = stack.packed, stack.packed is not None and stack.packed.format.integer

    def arranged(input: Pair, weights: Tensors, results: Pair, row_tiles: Any) -> tuple[Any, ...]:
        codes, scale, further, bias = weights
        if not is_packed:
            return *input, codes, scale, bias, None, None, *results, row_tiles
        zero_point, global_scale = (further, None) if integers else (None, further)
        return *input, codes, global_scale, bias, None, None, *results, scale, zero_point, row_tiles

    is_packed, stand_in = packed is not None, stack.codes.new_empty((), dtype=a.dtype).expand(a.shape)
    like = arranged(a.like, stack[:STACK_TENSORS], out.like, torch.int32)
    tensors, groups = (
        (stand_in, None, stack.codes, stack.scale, stack.bias, None, None),
        (a.group or TENSOR, ROW if is_packed else stack.group),
    )
    args, strides = (
        GemmArgs(*tensors, *groups, None, out.dtype, False),
        Strides(a.shape[1], stack.codes.shape[2], 0, 0, 1),
    )
    packing = None if packed is None else Packing(packed.format, packed.group)
    launches = launcher.launches_for(args, like, out.shape[1], strides, True, 0, activation, packing)
    assert launches is not None
    launch = launches.gemm.bind(*like)
    return _Gemm(lambda *given: launch(*arranged(*given)), launches.rows)


def _sorter(args: ExpertsArgs, up_rows: int, down_rows: int) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
    """Gives the workspace of `routes.Sorting`, and each GEMM's row tiles."""
    total, count, where = args.indices.numel(), len(args.up), args.input.device
    bins, chunks, launches = next_power_of_2(count), cdiv(total, plan.CHUNK), []
    constants: dict[str, Any] = {"EXPERTS": count, "BINS": bins, "UP_ROWS": up_rows, "DOWN_ROWS": down_rows}
    for counts, scans in [(True, True)] if chunks == 1 else [(True, False), (False, True)]:
        grid, index = (1 if scans else chunks,), args.input.get_device()
        constants |= {"COUNT": counts, "SCAN": scans, "num_warps": 8}
        launch = Launch(routes.experts_sort, index, grid, "a counting sort", total, **constants)
        launches.append(launch.bind(args.indices, *[torch.int32] * 3))
    sizes = routes.sorting_size(total, bins), *(row_tiles_size(total, count, rows) for rows in (up_rows, down_rows))
    new_sorting, new_up_tiles, new_down_tiles = (layout.workspace((size,), torch.int32, where) for size in sizes)

    def sort(indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        made = new_sorting(), new_up_tiles(), new_down_tiles()
        for launch in launches:
            launch(indices, *made)
        return made

    return sort


def _dispatcher(args: ExpertsArgs, a: _Rows) -> Callable[..., object]:
    (tokens, choices), width, index, count = args.indices.shape, a.shape[1], args.input.get_device(), len(args.up)
    gpu, block = device.facts(index), next_power_of_2(width)
    constants: dict[str, Any] = {"EXPERTS": count, "BINS": next_power_of_2(count), "CHOICES": choices, "WIDTH": width}
    constants |= {"BLOCK": block, "FORMAT": format_or_none(a.dtype), "NATIVE": native_encode(gpu)}
    constants |= {"ROTATION": args.up_rotation, "num_warps": max(1, block // 32 // gpu.warp)}
    launch = Launch(routes.experts_dispatch, index, (tokens,), "each token is quantised once", a.shape[0], **constants)
    return launch.bind(args.input, args.indices, torch.int32, *a.like)


def _combiner(args: ExpertsArgs, results: _Rows) -> Callable[..., object]:
    (tokens, choices), (total, width) = args.indices.shape, results.shape
    block = min(1024, next_power_of_2(width))
    grid, index = (tokens * cdiv(width, block),), args.input.get_device()
    constants: dict[str, Any] = {"CHOICES": choices, "WIDTH": width, "BLOCK": block}
    launch = Launch(routes.experts_combine, index, grid, "each sum has one writer", total, **constants)
    return launch.bind(results.dtype, args.weights, torch.int32, args.input)


def _sorted_routes(args: ExpertsArgs) -> Fill:
    (_, width, inner), (up, down), total, where = (
        args.stacks[1].shape,
        args.stacks,
        args.indices.numel(),
        args.input.device,
    )
    dtype = args.input.dtype
    narrow = dtype if dtype.itemsize == 2 else torch.bfloat16
    a = _Rows((total, width), up.input_codes, ROW) if args.quantizes else _Rows((total, width), narrow, None)
    hidden = _Rows((total, inner), torch.bfloat16 if args.quantizes else narrow, None)
    if args.quantizes and steps.hidden_group(down) == STRIP:  # which the first GEMM can write
        hidden = _Rows(hidden.shape, down.input_codes, STRIP)
    (h, encode_hidden), results = (
        _encoder(hidden, down),
        _Rows(a.shape, dtype if narrow == dtype else torch.float32, None),
    )
    first, second = _gemm(a, up, hidden, args.activation), _gemm(h, down, results, None)
    sort, dispatch, combine = _sorter(args, first.rows, second.rows), _dispatcher(args, a), _combiner(args, results)
    new_a, new_hidden, new_results = (rows.allocator(where) for rows in (a, hidden, results))

    def fill(input: Tensor, indices: Tensor, weights: Tensor, up: Any, down: Any, out: Tensor) -> None:
        sorting, up_tiles, down_tiles = sort(indices)
        rows = new_a()  # each step's rows replace those of the step before, which frees them
        dispatch(input, indices, sorting, *rows)
        first.run(rows, up, rows := new_hidden(), up_tiles)
        rows = encode_hidden(*rows)
        second.run(rows, down, rows := new_results(), down_tiles)
        combine(rows[0], weights, sorting, out)

    return fill


def _obstacle(args: ExpertsArgs) -> str | None:
    """Why the fused kernels cannot serve."""
    _, width, inner = args.stacks[1].shape
    if (width | inner) % plan.LANE or width > plan.WIDEST_INPUT:
        return f"its sizes, {width} and {inner}, are not multiples of {plan.LANE}, the first up to {plan.WIDEST_INPUT}"
    if args.indices.shape[1] > plan.MOST_CHOICES:
        return f"each token has more than {plan.MOST_CHOICES} experts"
    if not all(each.is_contiguous() for stack in args.stacks for each in stack if isinstance(each, Tensor)):
        return "its weights are not contiguous"
    return None


def experts(args: ExpertsArgs, results: ExpertsResults) -> Callable[..., object]:
    if args.indices.numel() == 0:
        return lambda *tensors: tensors[-1].zero_()
    options, obstacle = args[TENSORS:], _obstacle(args)

    def by_steps(*tensors: Any) -> None:
        reason = obstacle or "its weights are not on 16-byte boundaries"
        backends.warn_once(f"onepass.nn.QuantExperts is running its steps one by one, because {reason}")
        with torch.no_grad():
            tensors[-1].copy_(steps.of_operator(ExpertsArgs._make([*tensors[:TENSORS], *options])))

    if obstacle:
        return by_steps
    in_8_bits = all(stack.packed is None for stack in args.stacks)
    run = (_few_tokens if in_8_bits and plan.few_tokens(args.indices.numel(), len(args.up)) else _sorted_routes)(args)
    dense = args.input.is_contiguous() and args.indices.is_contiguous() and args.weights.is_contiguous()

    def fill(input: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> None:
        if not launcher.all_aligned(*rest):
            return by_steps(input, indices, weights, *rest)
        if not dense:
            input, indices, weights = map(layout.packed, (input, indices, weights))
        run(input, indices, weights, rest[:STACK_TENSORS], rest[STACK_TENSORS:-1], rest[-1])

    return fill
