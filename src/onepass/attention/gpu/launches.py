"""From the sizes of a call of 8-bit attention to its launches."""

import importlib
import math
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from onepass.attention import plan
from onepass.attention.constants import BLOCK, GROUPS, RECORD
from onepass.attention.gpu.codes import Strides
from onepass.attention.gpu.portable import attention_portable
from onepass.attention.gpu.positioned import attention_positioned
from onepass.attention.gpu.quantize import attention_keys, attention_queries
from onepass.attention.plan import Form, HopperTile, Tile, Work
from onepass.runtime import backends, device
from onepass.runtime.gpu.arguments import Descriptor, Extent, Signature
from onepass.runtime.gpu.building import hopper_failure
from onepass.runtime.gpu.launch import Kernel, Launch, prepared
from onepass.runtime.layout import cdiv

_REGISTERS = 128  # for each thread at entry: an equal share with the producer's warpgroup


class Codes(NamedTuple):
    """All that the first launches write, in the order in which the last takes it."""

    q: Any
    k: Any
    v: Any
    v_starts: Any
    q_scales: Any
    records: Any
    channels: Any
    ranges: Any


class Call(NamedTuple):
    """Without strides for q and k, their codes are `positioning`'s to write."""

    index: int
    form: Form
    work: Work
    dtype: torch.dtype
    scale: float
    q: Strides | None
    k: Strides | None
    v: Strides
    mask: tuple[int, ...]
    forced: Tile | HopperTile | None

    @property
    def factor(self) -> float:
        """From a product of rotated rows to log2 of a weight."""
        return self.scale / math.log(2) / self.form.width


class Launches(NamedTuple):
    queries: Launch
    keys: Launch
    attend: Launch
    sizes: Codes
    dtypes: Codes


def _dtypes(form: Form) -> Codes:
    values, starts = (torch.uint8, None) if form.fp8 else (torch.int8, torch.int32)
    return Codes(
        torch.int8,
        torch.int8,
        values,
        starts,
        torch.float32,
        torch.float32,
        torch.float32,
        torch.int32 if form.masked else None,
    )


@cache
def _hopper_kernel(index: int, form: Form) -> Kernel:
    function = importlib.import_module("onepass.attention.gpu.hopper.kernel").attention_hopper
    q, k, v = (
        Descriptor("q", (64, form.width)),
        Descriptor("k", (BLOCK, form.width)),
        Descriptor("v", (form.width, BLOCK)),
    )
    signature = Signature((*Codes._fields, "out"), (q, k, v, *Codes._fields[3:], "out"))
    return Kernel(function, index, signature, FORM=form, num_warps=4, maxnreg=_REGISTERS)


def _attending(index: int, form: Form, work: Work, tile: Tile | HopperTile, reason: str) -> Launch:
    items, scalars = work.heads * cdiv(work.L, tile.rows), (work.L, work.S, work.heads, plan.section(work, form.width))
    if isinstance(tile, Tile):
        options: dict[str, Any] = {"FORM": form, "TILE": tile, "num_warps": tile.warps, "num_stages": tile.stages}
        return Launch(attention_portable, index, (items,), reason, *scalars, **options)
    blocks, width = work.key_heads * cdiv(work.S, BLOCK), form.width
    rows = (work.heads * work.L, width), (blocks * BLOCK, width), (blocks * width, BLOCK)
    grid, extents = (min(3 * items, device.facts(index).units),), [Extent(count, cols, cols) for count, cols in rows]
    return Launch(_hopper_kernel(index, form), index, grid, reason, *scalars, extents=extents)


@cache
def _failure(index: int, form: Form, tile: HopperTile, dtype: torch.dtype) -> str | None:
    work = Work(form.heads, form.key_heads, BLOCK, BLOCK, form.causal)
    return hopper_failure(lambda: _attending(index, form, work, tile, "").load(*_dtypes(form), dtype))


def _planned(call: Call) -> tuple[Tile | HopperTile, str]:
    gpu, form, reason = device.facts(call.index), call.form, "INT8 throughout"
    if gpu.sm == 90 and not triton.knobs.runtime.interpret:
        tile = HopperTile()
        if (failure := _failure(call.index, form, tile, call.dtype)) is None:
            return tile, f"INT8 scores, and {'FP8' if form.fp8 else 'INT8'} weights and values"
        backends.warn_once(f"onepass.attention is using its slower portable kernel, because {failure}")
        reason += f"; {failure}"
    return plan.portable_tile(form.width, gpu), reason


@prepared
def launches(call: Call) -> Launches:
    tile, reason = (call.forced, "forced") if call.forced else _planned(call)
    form = replace(call.form, fp8=False) if isinstance(tile, Tile) else call.form
    (heads, key_heads, L, S, _), width, index = call.work, form.width, call.index
    blocks, given, chosen = key_heads * cdiv(S, BLOCK), call.q is not None, plan.quantizing(device.facts(index))
    q, k = call.q or call.v, call.k or call.v
    options: dict[str, Any] = {"FORM": replace(form, causal=False, fp8=False, tokens_first=False), "num_stages": 1}
    queries = Launch(
        attention_queries,
        index,
        (2 * key_heads + heads * cdiv(L, chosen.rows) if given else key_heads,),
        "a sample of keys and values, and the codes of the queries" if given else "a sample of the values",
        *(q, k, call.v, call.mask, L, S, key_heads, call.factor),
        ROWS=chosen.rows,
        num_warps=chosen.query_warps,
        **options,
    )
    keys = Launch(
        attention_keys,
        index,
        (2 * blocks if given else blocks,),
        "the codes of keys and values" if given else "the codes of the values",
        *(k, call.v, call.mask, S),
        RENAMED=isinstance(tile, HopperTile) or tile.renamed,
        STEP=tile.keys,
        num_warps=chosen.key_warps,
        **options,
    )
    each = blocks * BLOCK * width
    sizes = Codes(
        heads * L * width,
        each,
        each,
        each // tile.keys,
        heads * L,
        blocks * RECORD,
        key_heads * 2 * width,
        key_heads * 2,
    )
    return Launches(queries, keys, _attending(index, form, call.work, tile, reason), sizes, _dtypes(form))


class Stretch(NamedTuple):
    """What a launch depends on of a `Segment`."""

    start: int
    stop: int
    strides: Strides
    angle_stride: int
    norm: str | None
    eps: float
    interleaved: bool


@prepared
def positioning(call: Call, task: str, stretch: Stretch) -> Launch:
    """`task` is "queries", "keys" or "mean"."""
    form, work, (start, stop, *_), gpu = call.form, call.work, stretch, device.facts(call.index)
    heads, total = (form.heads, work.L) if task == "queries" else (form.key_heads, work.S)
    groups = (cdiv(stop, BLOCK) - start // BLOCK) * GROUPS
    tiles = {"queries": cdiv(stop - start, BLOCK // GROUPS), "keys": groups, "mean": 1}[task]
    each = 1 if task == "mean" else plan.heads_together(heads, stretch.norm == "token")
    return Launch(
        attention_positioned,
        call.index,
        (work.heads // form.heads * tiles * (heads // each),),
        "the norm, the rotary positions and the codes in one pass",
        *(stretch.strides, call.mask, stretch.angle_stride, start, stop, total, tiles, stretch.eps, call.factor),
        TASK=task,
        NORM=stretch.norm,
        INTERLEAVED=stretch.interleaved,
        HEADS=heads,
        EACH=each,
        WIDTH=form.width,
        DTYPE=tl.bfloat16 if call.dtype == torch.bfloat16 else tl.float16,
        num_warps=plan.quantizing(gpu).query_warps,
        num_stages=1,
    )
