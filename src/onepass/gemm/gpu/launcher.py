"""The one launcher of every GEMM kernel: it lays the operands out, and asks the planner."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from onepass.gemm import operands
from onepass.gemm.arguments import GemmArgs, GemmResults, LowRankArgs
from onepass.gemm.gpu import gluon
from onepass.gemm.gpu.launches import Family, Geometry, Launches
from onepass.gemm.operands import Strides
from onepass.gemm.plan.hopper import fuses_low_rank
from onepass.gemm.plan.tiles import Plan
from onepass.gemm.problem import Activation, Packing, describe
from onepass.runtime import backends, control, device, layout
from onepass.runtime.gpu.launch import Like, prepared

_LARGE_WEIGHT = 1 << 20


def forcing(plan: Plan) -> AbstractContextManager[None]:
    """Bypass the planner, for the sweep and the tests."""
    return control.under(replace(control.current.get() or control.Control(), plan=plan))


@lru_cache(maxsize=4096)
def _family(index: int, geometry: Geometry, on_hopper: bool, *kind: Any) -> Family:
    """`kind` is what `describe` takes, which is quicker to look up than the problem that it makes."""
    return Family(index, describe(*kind), geometry, on_hopper)


@prepared
def _planned(gemms: Family, M: int, gate_repeat: int, forced: Plan | None) -> tuple[Plan, Launches | None]:
    """No launches yet for a Hopper tile that has not been built."""
    plan = forced or gemms.planner.choose(M)
    return plan, gemms.launches(plan, M, gate_repeat) if gemms.built(plan) else None


def _family_of(
    args: GemmArgs,
    N: int,
    strides: Strides,
    aligned: bool,
    rank: int = 0,
    activation: Activation | None = None,
    packing: Packing | None = None,
) -> Family:
    aligned, extras = (
        aligned and not (strides.gate | strides.residual) & 1,
        args.gate is not None or args.residual is not None,
    )
    K, groups = args.a.shape[-1], args.w.shape[0] if args.w.dim() == 3 else 0
    geometry = Geometry(N, K, strides.a, strides.w, strides.gate, strides.residual, aligned, rank, groups)
    operand_kinds = args.a.dtype, tuple(args.a_group), packing or args.w.dtype, tuple(args.w_group)
    kind = *operand_kinds, activation or args.activation, args.dtype, args.fast, extras, rank > 0
    return _family(args.a.get_device(), geometry, gluon.usable(), *kind)


def launches_for(
    args: GemmArgs,
    like: Sequence[Like],
    N: int,
    strides: Strides,
    aligned: bool,
    rank: int = 0,
    activation: Activation | None = None,
    packing: Packing | None = None,
) -> Launches | None:
    """`like` are the launch's tensors. None if only the Hopper kernel could do it, and that cannot be built.

    A `w` of three dimensions makes the GEMM grouped. `activation` takes the place of that of `args`.
    """
    gemms = _family_of(args, N, strides, aligned, rank, activation, packing)
    M, controlled = args.a.shape[:-1].numel(), control.current.get()
    forced = controlled and controlled.plan
    plan, launches = _planned(gemms, M, strides.gate_repeat, forced)
    if launches is not None:
        return launches
    if forced or plan.tile in gemms.loaded or gluon.builds(lambda: gemms.launches(plan, M, 1).load(*like)):
        gemms.loaded.add(plan.tile)
        return gemms.launches(plan, M, strides.gate_repeat)
    return None if rank else launches_for(args, like, N, strides, aligned, 0, activation, packing)


def _suits_tma(K: int, stride: int | None) -> bool:
    return stride is not None and (K | stride) % 16 == 0 and stride >= K


def _aligned_rows(name: str, codes: Tensor) -> Tensor:
    """Rows on 16-byte boundaries, as TMA needs them: in place if possible, else zero-padded.

    One copy costs far less than a GEMM fed byte by byte, and every layout then gives the same bits.
    """
    K = codes.shape[-1]
    if _suits_tma(K, layout.row_stride(codes, K)) and codes.data_ptr() % 16 == 0:
        return codes
    if name == "w" and codes.numel() >= _LARGE_WEIGHT:
        backends.warn_once(
            "onepass.scaled_linear copies w on every call, because its rows are not dense and 16-byte aligned;"
            " store it contiguous, with K a multiple of 16"
        )
    control.note_kernel("copy", f"the rows of {name} are not dense and 16-byte aligned", {"strides": codes.stride()})
    copy = codes.new_empty((*codes.shape[:-1], K + 15 & -16))
    copy[..., :K] = codes.detach()
    copy[..., K:].zero_()
    return copy


def all_aligned(*tensors: Tensor | None) -> bool:
    return not any(tensor is not None and tensor.data_ptr() & 15 for tensor in tensors)


def laid_out(args: GemmArgs, out: Tensor, packed: bool = False) -> tuple[GemmArgs, Strides, bool]:
    """With copies of what cannot be read in place. The last result is `Geometry.aligned`."""
    args = args._replace(a=_aligned_rows("a", args.a), w=args.w if packed else _aligned_rows("w", args.w))
    args, strides = operands.in_rows(args, out)
    return args, strides, all_aligned(args.w_scale, args.bias, args.gate, args.residual)


def _run_any_layout(args: GemmArgs, results: GemmResults, *factors: Tensor) -> bool:
    """Whether it ran, which only the kernel for `factors` may not."""
    args, strides, aligned = laid_out(args, results.out)
    tensors, rank = [*args.tensors, *results, *factors], max([factor.shape[-1] for factor in factors], default=0)
    if launches := launches_for(args, tensors, results.out.shape[-1], strides, aligned, rank):
        launches(*tensors)
    return launches is not None


def _for_any_layout(args: GemmArgs) -> Callable[..., None]:
    options = args.with_tensors([None] * len(args.tensors))  # or a cached call would keep them alive

    def any_layout(*tensors: Any) -> None:
        *_, out, out_scale = tensors
        _run_any_layout(options.with_tensors(tensors), GemmResults(out, out_scale))

    return any_layout


def strides_for_tma(args: GemmArgs, out: Tensor, packed: bool = False) -> Strides | None:
    """None if an operand must be copied."""
    strides, K = operands.strides_in_place(args, out), args.a.shape[-1]
    return strides if strides and _suits_tma(K, strides.a) and (packed or _suits_tma(K, strides.w)) else None


def dtypes_of(args: GemmArgs, results: GemmResults) -> list[Like]:
    return [tensor if tensor is None else tensor.dtype for tensor in (*args.tensors, *results)]


def scaled_linear(args: GemmArgs, results: GemmResults) -> Callable[..., object]:
    if results.out.numel() == 0:
        return lambda *tensors: None
    any_layout, like = _for_any_layout(args), dtypes_of(args, results)
    strides = strides_for_tma(args, results.out)
    launches = strides and launches_for(args, like, results.out.shape[-1], strides, True)
    return launches.bind(*like, misaligned=any_layout) if launches else any_layout


def scaled_linear_of_any_rows(
    args: GemmArgs, results: GemmResults
) -> Callable[[int], Callable[..., object] | None] | None:
    """Binds the same call, which has no gate, for another M, quickly. That gives None for a tile that is not built."""
    strides, controlled = strides_for_tma(args, results.out), control.current.get()
    if strides is None or results.out.numel() == 0 or (controlled and controlled.plan):
        return None
    gemms = _family_of(args, results.out.shape[-1], strides, True)
    any_layout, like = _for_any_layout(args), dtypes_of(args, results)

    def bind(M: int) -> Callable[..., object] | None:
        plan = gemms.planner.choose(M)
        return gemms.launches(plan, M, 1).bind(*like, misaligned=any_layout) if gemms.built(plan) else None

    return bind


def low_rank_linear(args: LowRankArgs, out: Tensor) -> None:
    (N, K), rank, M = args.w.shape, args.up.shape[1], math.prod(args.a.shape[:-1])
    low, up = layout.packed(args.low), layout.packed(args.up)
    (_, a_cols), (_, w_cols) = args.a_group, args.w_group
    simple = args.a_scale is not None and not (a_cols or w_cols) and out.dtype in (torch.bfloat16, torch.float16)
    on_hopper = gluon.usable() and device.facts(args.a.get_device()).sm == 90
    if simple and on_hopper and K % 16 == 0 and fuses_low_rank(M, N, K, rank):
        if all_aligned(args.w_scale, args.bias, low, up) and _run_any_layout(
            args.as_gemm(None), GemmResults(out, None), low, up
        ):
            return
    operands.low_rank_as_residual(scaled_linear, args._replace(low=low, up=up), out)
