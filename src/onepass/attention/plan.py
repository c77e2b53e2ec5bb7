"""Whether 8-bit attention pays, and with which kernel and tile."""

from dataclasses import dataclass
from typing import NamedTuple

from onepass.attention.constants import BLOCK
from onepass.runtime.device import Device
from onepass.runtime.layout import cdiv

_CACHED_CODES = 16 << 20  # bytes of keys and values that stay in the L2 cache


@dataclass(frozen=True)
class Form:
    """What the kernels are compiled for. Lengths and the batch are not part of it."""

    heads: int
    key_heads: int
    channels: int
    width: int  # the channels with their padding
    causal: bool
    masked: bool
    fp8: bool  # weights and values are e4m3, not INT8
    tokens_first: bool  # the result lies in memory as (B, L, heads, channels)


@dataclass(frozen=True)
class HopperTile:
    """Three warpgroups, with 64 queries each."""

    rows: int = 192
    keys: int = BLOCK


@dataclass(frozen=True)
class Tile:
    """Of the portable kernel, which takes `rows` queries against `keys` at a time."""

    rows: int
    keys: int
    warps: int
    stages: int
    biased: bool  # integers become floats by a bias in the accumulator, as the chip converts slowly
    renamed: bool  # the keys of a block of values are in the order of NVIDIA's accumulators


class Work(NamedTuple):
    """Heads are counted through the whole batch."""

    heads: int
    key_heads: int
    L: int
    S: int
    causal: bool


class Crossover(NamedTuple):
    """8 bits pay from `length` tokens of plain self-attention, in a call of at least `scores`."""

    length: int
    scores: int


def crossover(gpu: Device, channels: int, fp8: bool = True) -> Crossover | None:
    """None where they never do. Padded channels cost as much as real ones.

    On an H100, FP8 values break even at about 2,300 tokens, and INT8 values at about 8,192. A call of fewer scores
    than here is over before the host has launched it. Other GPUs are not measured.
    """
    if not (48 < channels <= 64 or 96 < channels):
        return None
    if gpu.sm == 90:
        return Crossover(16384 if not fp8 else 2800 if channels > 64 else 2400, 200_000_000)
    if gpu.sm in (80, 86, 87, 89, 120, 121) or gpu.arch.startswith(("gfx11", "gfx12")):
        return Crossover(2400, gpu.units << 19)
    return None


def pays(work: Work, least: Crossover) -> bool:
    """Quantising costs in proportion to the rows of q, k and v, and the gain is in proportion to the scores."""
    heads, key_heads, L, S, causal = work
    scores = heads * (L * S if not causal else L * L // 2 if L <= S else L * S - S * S // 2)
    return scores >= least.scores and 3 * scores >= least.length * (heads * L + 2 * key_heads * S)


def portable_tile(width: int, gpu: Device) -> Tile:
    if gpu.amd:
        return Tile(64, 32, 4, 1, False, False)
    if gpu.sm == 90:
        return Tile(64, 128, 4, 2, False, True)
    return Tile(64, 64 if width == 128 else 128, 4, 2, gpu.sm == 80, True)


class Quantizing(NamedTuple):
    rows: int  # queries for each program
    query_warps: int
    key_warps: int


def quantizing(gpu: Device) -> Quantizing:
    return Quantizing(64, 8, 8) if gpu.amd else Quantizing(64, 4, 4)


def heads_together(heads: int, one_norm: bool) -> int:
    """That share a program of the kernel for positions: all under one norm, and otherwise up to eight."""
    return heads if one_norm else max(count for count in range(1, 9) if heads % count == 0)


def section(work: Work, width: int) -> int:
    """The heads that are worked on together. Under a causal mask, more let the longest tiles go first."""
    if not work.causal:
        return 1
    most = max(1, _CACHED_CODES // (2 * work.S * width))
    return cdiv(work.key_heads, cdiv(work.key_heads, most)) * (work.heads // work.key_heads)
