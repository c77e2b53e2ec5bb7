"""The one launcher of every product kernel."""

import importlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from onepass.activation.constants import GATED
from onepass.gemm import plan as planner
from onepass.gemm.gpu.epilogue import gemm_finish
from onepass.gemm.gpu.portable import gemm_matvec, gemm_portable
from onepass.gemm.operands import gate_rows, residual_rows
from onepass.gemm.plan.tiles import HopperTile, Plan
from onepass.gemm.problem import Problem
from onepass.quant.constants import FORMATS
from onepass.quant.plan import native_encode
from onepass.runtime import backends, control, device, layout
from onepass.runtime.launch import Launch, prepared

_forced_plan: ContextVar[Plan | None] = ContextVar("onepass_gemm_plan", default=None)
_LARGE_WEIGHT = 1 << 20
_FINISH_ROWS = 4
_gluon_failure: str | None = None


class _Launches(NamedTuple):
    product: Launch
    finish: Launch | None
    workspace: tuple[int, ...]
    sum_type: torch.dtype


def describe(
    a: torch.dtype, a_group: Sequence[int], w: torch.dtype, w_group: Sequence[int], activation: str | None,
    out: torch.dtype, fast: bool, extras: bool = False,
) -> Problem:  # fmt: skip
    return Problem(
        FORMATS.get(a), FORMATS[w], a_group[0], a_group[1], w_group[0], w_group[1],
        GATED.get(activation or "", activation), activation in GATED, FORMATS.get(out), out.itemsize, fast, extras,
    )  # fmt: skip


@contextmanager
def forcing(plan: Plan) -> Iterator[None]:
    """Bypass the planner, for the sweep and the tests."""
    token = _forced_plan.set(plan)
    try:
        yield
    finally:
        _forced_plan.reset(token)


def gluon_usable() -> bool:
    return _gluon_failure is None and not triton.knobs.runtime.interpret


@prepared
def _launches(
    index: int, kind: tuple[Any, ...], sizes: tuple[int, ...], strides: tuple[int, int], forced: Plan | None,
    tidy: bool, gluon: bool,
) -> _Launches:  # fmt: skip
    """`sizes` are the epilogue's: M, N, K, the gate's repeat and stride, and the residual's stride.

    `tidy` says that the epilogue's operands start on 16-byte boundaries, and that their strides are even.
    """
    gpu, problem, (M, N, K, *_) = device.facts(index), describe(*kind), sizes
    plan = forced or planner.choose(problem, M, N, K, gpu, gluon)
    tile, width, align = plan.tile, N * problem.halves, math.gcd(N, 128) if tidy else 1
    shared: dict[str, Any] = {"P": problem, "ALIGN": align, "NATIVE": native_encode(gpu)}
    if isinstance(tile, HopperTile):
        module = importlib.import_module("onepass.gemm.gpu.hopper.launch")
        product = module.HopperLaunch(index, plan, problem, sizes, strides, align)
    else:
        reason = plan.reason + (f"; {_gluon_failure}" if _gluon_failure else "")
        tiles = layout.cdiv(M, tile.rows) * layout.cdiv(width if tile.partial else N, tile.cols)
        product = Launch(
            gemm_matvec if tile.matvec else gemm_portable, index, (tiles,), reason, *sizes, *strides,
            **shared, T=tile, EVEN_K=K % tile.depth == 0, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    finish = None
    if tile.partial:
        grid = (layout.cdiv(N, 128) * layout.cdiv(M, _FINISH_ROWS),)
        finish = Launch(gemm_finish, index, grid, plan.reason, *sizes, plan.splits, **shared, ROWS=_FINISH_ROWS)
    integer = torch.int64 if getattr(tile, "wide", False) else torch.int32
    sum_type = integer if problem.integer and not problem.blocked else torch.float32
    return _Launches(product, finish, (plan.splits, M, width), sum_type)


def _aligned_rows(name: str, codes: Tensor, K: int) -> tuple[Tensor, int]:
    """Rows of K codes on 16-byte boundaries, as the copy engines need them: in place if possible, else zero-padded.

    One copy costs far less than a product fed byte by byte, and every layout then gives the same bits.
    """
    width = codes.shape[-1]
    stride = layout.row_stride(codes, width) if width == K else None
    if stride is not None and stride % 16 == 0 and stride >= K and codes.data_ptr() % 16 == 0:
        return codes, stride
    if name == "w" and codes.numel() >= _LARGE_WEIGHT:
        backends.warn_once(
            "onepass.scaled_linear copies w on every call, because its rows are not dense and 16-byte aligned;"
            " store it contiguous, with K a multiple of 16"
        )
    control.note_kernel("copy", f"the rows of {name} are not dense and 16-byte aligned", {"strides": codes.stride()})
    copy = codes.new_empty((*codes.shape[:-1], K))
    copy[..., :width] = codes.detach()
    copy[..., width:].zero_()
    return copy, K


def scaled_linear(
    a: Tensor, a_scale: Tensor | None, a_group: Sequence[int], w: Tensor, w_scale: Tensor, w_group: Sequence[int],
    bias: Tensor | None, activation: str | None, gate: Tensor | None, residual: Tensor | None, dtype: torch.dtype,
    fast: bool, output: Tensor, out_scale: Tensor | None,
) -> None:  # fmt: skip
    global _gluon_failure
    if output.numel() == 0:
        return
    N, K = output.shape[-1], (w.shape[1] + 15) & -16
    (a, a_stride), (w, w_stride) = _aligned_rows("a", a, K), _aligned_rows("w", w, K)
    (gate, gate_repeat, gate_stride), (residual, residual_stride) = gate_rows(gate, output), residual_rows(residual)
    extras = gate is not None or residual is not None
    kind = a.dtype, tuple(a_group), w.dtype, tuple(w_group), activation, dtype, fast, extras
    sizes = output.numel() // N, N, K, gate_repeat, gate_stride, residual_stride
    around = layout.packed(a_scale), layout.packed(w_scale), layout.packed(bias), gate, residual, output, out_scale
    misaligned = (gate_stride | residual_stride) & 1
    for tensor in around[1:5]:
        misaligned |= 0 if tensor is None else tensor.data_ptr() & 15
    forced = _forced_plan.get()
    call = a.get_device(), kind, sizes, (a_stride, w_stride), forced, not misaligned
    try:
        _run(_launches(*call, gluon_usable()), a, w, around)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Gluon is experimental: another Triton release can fail anywhere from import to launch
        if forced or not gluon_usable() or device.facts(call[0]).sm != 90:
            raise
        _gluon_failure = f"the Hopper kernel fails with Triton {triton.__version__} ({type(error).__name__})"
        backends.warn_once(f"onepass.scaled_linear is using its slower portable kernel, because {_gluon_failure}")
        _run(_launches(*call, False), a, w, around)


def _run(launches: _Launches, a: Tensor, w: Tensor, around: tuple[Tensor | None, ...]) -> None:
    if launches.finish is None:
        launches.product(a, w, None, *around)
    else:
        partials = a.new_empty(launches.workspace, dtype=launches.sum_type)
        launches.product(a, w, partials, *around)
        launches.finish(partials, *around)
