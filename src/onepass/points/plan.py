"""How to search a cloud, and the launch configurations for it."""

from dataclasses import dataclass

from onepass.points.constants import MIN_BITS
from onepass.runtime.device import Device
from onepass.runtime.layout import next_power_of_2

SCAN_BLOCK = 4096  # buckets that one program sums
QUERY_CELLS = 4.0  # radii across the cells that queries are put in order by
_CACHED_FEATURES = 24 << 20  # bytes of one cloud that stay in the L2 cache


@dataclass(frozen=True)
class Search:
    """A program takes one query at a time. It tests `step` candidates at once, then loads `unroll` tiles of features.

    A tile is `hits` x `channels`: 16 bytes for each thread.
    """

    grid: bool
    ordered: bool  # neighbouring queries run together, so that they find features in the cache
    step: int
    hits: int
    unroll: int
    channels: int
    warps: int
    programs: int
    registers: int
    reason: str


def table_bits(P: int) -> int:
    """One to two buckets for each point."""
    return max(MIN_BITS, (P - 1).bit_length())


def cpu_uses_grid(P: int, Q: int) -> bool:
    """Placing a point in the grid costs as much as some 30 vectorised tests, and a query's look-up as much as 300."""
    return P * Q > 30 * P + 300 * Q


def search(B: int, P: int, Q: int, C: int, itemsize: int, gpu: Device) -> Search:
    queries, channels = B * Q, min(next_power_of_2(C), 128)
    # Building the grid takes about as long as 8 million tests, and a look-up in it as long as 500.
    grid = queries * P > 8_000_000 + 500 * queries + 16 * B * P
    few = queries < 8 * gpu.units  # then each query gets four warps, to shorten its chain of waits
    warps = 4 if few else 1
    threads = warps * gpu.warp
    hits = max(1, min(threads, threads * 16 // itemsize // channels))
    unroll = max(1, min(8, 32 // hits))
    programs = min(queries, 128 // warps * gpu.units)  # four waves even out balls of unequal size
    ordered, registers = grid and P * C * itemsize > _CACHED_FEATURES and 16 * Q > P, 64 if itemsize == 4 else 128
    reason = "a large cloud: only the 27 cells around a query are tested" if grid else "a small cloud: brute force"
    return Search(grid, ordered, threads * 4, hits, unroll, channels, warps, programs, registers, reason)
