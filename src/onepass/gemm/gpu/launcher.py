"""The one launcher of every product kernel."""

import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import is_
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from onepass.activation.constants import GATED
from onepass.gemm import plan as planner
from onepass.gemm.gpu.epilogue import gemm_finish
from onepass.gemm.gpu.portable import gemm_matvec, gemm_portable
from onepass.gemm.operands import gate_rows, low_rank_as_residual, residual_rows
from onepass.gemm.plan.hopper import fuses_low_rank
from onepass.gemm.plan.tiles import HopperTile, Plan
from onepass.gemm.problem import Problem
from onepass.quant.formats import format_of, format_or_none
from onepass.quant.plan import native_encode
from onepass.runtime import backends, control, device, layout
from onepass.runtime.gpu.launch import Launch, prepared

_forced_plan: ContextVar[Plan | None] = ContextVar("onepass_gemm_plan", default=None)
_LARGE_WEIGHT = 1 << 20
_FINISH_ROWS = 4
_gluon_failure: str | None = None


class _Launches(NamedTuple):
    product: Any  # a Launch, or its `for_one_signature`
    finish: Any
    workspace: tuple[int, ...]
    sum_type: torch.dtype


def describe(
    a: torch.dtype, a_group: Sequence[int], w: torch.dtype, w_group: Sequence[int], activation: str | None,
    out: torch.dtype, fast: bool, extras: bool = False, low_rank: bool = False,
) -> Problem:  # fmt: skip
    return Problem(
        format_or_none(a), format_of(w), a_group[0], a_group[1], w_group[0], w_group[1],
        GATED.get(activation or "", activation), activation in GATED, format_or_none(out), out.itemsize, fast, extras,
        low_rank,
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
    index: int, kind: tuple[Any, ...], sizes: tuple[int, ...], strides: tuple[int, ...], forced: Plan | None,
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


def _multiply(
    a: Tensor, a_scale: Tensor | None, w: Tensor, w_scale: Tensor, bias: Tensor | None, gate: Tensor | None,
    residual: Tensor | None, a_group: Sequence[int], w_group: Sequence[int], activation: str | None, dtype: torch.dtype,
    fast: bool, output: Tensor, out_scale: Tensor | None,
) -> _Launches | None:  # fmt: skip
    """Returns the launches, if they would serve any aligned tensors that are laid out like these."""
    if output.numel() == 0:
        return None
    given = a, w, a_scale, w_scale, bias, gate, residual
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
    if not (gluon_usable() and _on_hopper(lambda: _run(_launches(*call, True), a, w, around), call[0])):
        _run(_launches(*call, False), a, w, around)
    in_place = all(map(is_, given, (a, w, *around)))
    if not in_place or forced or misaligned:
        return None
    product, finish, workspace, sum_type = _launches(*call, gluon_usable())
    return _Launches(product.for_one_signature(), finish and finish.for_one_signature(), workspace, sum_type)


def scaled_linear(*args: Any) -> Callable[..., None]:
    settings: Any = args[7:12]
    known: _Launches | None = None

    def fill(*tensors: Any) -> None:
        nonlocal known
        a, a_scale, w, *rest = tensors
        addresses = a.data_ptr() | w.data_ptr()
        for tensor in rest[:4]:
            addresses |= 0 if tensor is None else tensor.data_ptr()
        if known is None or addresses & 15 or _forced_plan.get():
            known = _multiply(*tensors[:7], *settings, *tensors[7:])
        else:
            _run(known, a, w, (a_scale, *rest))

    return fill


def _on_hopper(run: Callable[[], None], index: int) -> bool:
    """Whether `run` worked. Gluon is experimental: another Triton release can fail anywhere from import to launch."""
    global _gluon_failure
    try:
        run()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if _forced_plan.get() or device.facts(index).sm != 90:
            raise
        _gluon_failure = f"the Hopper kernel fails with Triton {triton.__version__} ({type(error).__name__})"
        backends.warn_once(f"onepass.scaled_linear is using its slower portable kernel, because {_gluon_failure}")
        return False
    return True


def low_rank_linear(
    a: Tensor, a_scale: Tensor | None, w: Tensor, w_scale: Tensor, a_group: Sequence[int], w_group: Sequence[int],
    bias: Tensor | None, low: Tensor, up: Tensor, output: Tensor,
) -> None:  # fmt: skip
    (N, K), rank, M, index = w.shape, up.shape[1], math.prod(a.shape[:-1]), a.get_device()
    around = layout.packed(a_scale), layout.packed(w_scale), layout.packed(bias), None, None, output, None
    factors = layout.packed(low), layout.packed(up)
    tidy = not any(tensor is not None and tensor.data_ptr() & 15 for tensor in (*around[1:3], *factors))
    simple = a_scale is not None and not (a_group[1] or w_group[1]) and output.dtype.itemsize == 2 and K % 16 == 0
    if simple and tidy and gluon_usable() and device.facts(index).sm == 90 and fuses_low_rank(M, N, K, rank):
        (a, a_stride), (w, w_stride) = _aligned_rows("a", a, K), _aligned_rows("w", w, K)
        kind = a.dtype, tuple(a_group), w.dtype, tuple(w_group), None, output.dtype, False, False, True
        call = index, kind, (M, N, K, 1, 0, 0), (a_stride, w_stride, rank), _forced_plan.get(), True, True
        if _on_hopper(lambda: _launches(*call).product(a, w, None, *around, factors=factors), index):
            return
    low_rank_as_residual(_multiply, a, a_scale, w, w_scale, a_group, w_group, bias, low, up, output)


def _run(launches: _Launches, a: Tensor, w: Tensor, around: tuple[Tensor | None, ...]) -> None:
    if launches.finish is None:
        launches.product(a, w, None, *around)
    else:
        partials = a.new_empty(launches.workspace, dtype=launches.sum_type)
        launches.product(a, w, partials, *around)
        launches.finish(partials, *around)
