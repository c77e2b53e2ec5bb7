"""How to search a cloud, and the launch configurations for it."""

from dataclasses import dataclass
from typing import NamedTuple

from onepass.points.constants import FAN, FAN_BITS, MIN_BITS
from onepass.runtime.device import Device
from onepass.runtime.layout import cdiv, next_power_of_2

SCAN_BLOCK = 4096  # buckets that one program sums
WAITING = 64  # hits that may wait in a queue while more candidates are tested
QUERY_CELLS = 4.0  # radii across the cells that queries are put in order by
SHORT_LIST = 512  # neighbours that are put in order by comparing each with each; longer lists are sorted
HELD_BYTES = 4 * 8192  # of one coordinate of a cloud that is sampled in registers
CROWDED = 1024  # points in one bucket of voxels, from which a sort is quicker than comparing each with each
SCREEN_CLASSES = 128  # of wide points, whose least distances bound the k-th
CACHED_FEATURES = 24 << 20  # bytes of one cloud that stay in the L2 cache


@dataclass(frozen=True)
class Search:
    """A program takes `group` queries at a time. For each it tests `tests` tiles of `lanes` candidates at once, then
    loads `unroll` tiles of features.

    A tile of features is `hits` x `channels` for each query: at least 16 bytes for each thread.
    """

    grid: bool
    ordered: bool  # neighbouring queries run together, so that they find features in the cache
    group: int
    lanes: int
    tests: int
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


def uses_grid(B: int, P: int, Q: int) -> bool:
    """On a GPU, building the grid takes about as long as 8 million tests, and a look-up in it as long as 500."""
    return B * Q * P > 8_000_000 + 500 * B * Q + 16 * B * P


def describe(grid: bool) -> str:
    return "a large cloud: only the 27 cells around a query are tested" if grid else "a small cloud: brute force"


def programs(queries: int, gpu: Device, waves: int = 64) -> int:
    """Of one warp. Many short waves even out queries of unequal cost."""
    return min(queries, 32 * waves * gpu.units)


def search(B: int, P: int, Q: int, C: int, itemsize: int, gpu: Device, weighted: bool = False) -> Search:
    queries, channels, grid = B * Q, min(next_power_of_2(C), 128), uses_grid(B, P, Q)
    few = queries < 8 * gpu.units  # then each query gets four warps, to shorten its chain of waits
    # Where queries outnumber points, as in a backward, balls are small, and several share the cost of a look-up.
    warps, group = 4 if few else 1, 4 if grid and not few and Q >= 2 * P else 1
    threads = warps * gpu.warp // group
    hits = max(1, min(threads, threads * 16 // itemsize // channels))
    unroll = max(1, min(8 if channels < 128 else 4, 32 // hits, 128 * threads // itemsize // (hits * channels)))
    ordered = grid and P * C * itemsize > CACHED_FEATURES and 16 * Q > P
    registers = 128 if weighted or itemsize != 4 or group * channels > 256 else 64 if group == 1 else 80
    registers += 0 if gpu.sm == 90 else registers // 8  # other chips would spill under Hopper's limits
    return Search(
        grid,
        ordered,
        group,
        min(threads, 128),
        4,
        hits,
        unroll,
        channels,
        warps,
        programs(cdiv(queries, group), gpu, 7 if group == 1 else 4),
        registers,
        describe(grid),
    )


def uses_tree(B: int, P: int, Q: int) -> bool:
    """On a GPU, sorting for the tree takes about as long as 200 million tests, and a descent as long as 1000."""
    return B * Q * P > 200_000_000 + 1000 * B * Q + 300 * B * P


def wide_group(queries: int, places: int, itemsize: int, gpu: Device) -> int:
    """The queries that share a warp's loads: as many as its registers hold, while the GPU has warps enough."""
    by_registers = min(4, 64 * gpu.warp // (places * itemsize) or 1)  # eight take 243 registers on sm_90
    return min(by_registers, next_power_of_2(queries // (16 * gpu.units) + 1))


def curve_bits(clouds: int) -> int:
    """For each axis. The cloud's number and a bit for padding come before them in a 63-bit key."""
    return min(20, (62 - (clouds - 1).bit_length()) // 3)


def depth(width: int) -> int:
    """The levels of boxes, such that one node spans a cloud of `width` rows wherever that starts."""
    return next(levels for levels in range(1, 8) if width <= (FAN - 1) << FAN_BITS * levels)


class Held(NamedTuple):
    """Sampling by one program a cloud, whose threads hold `each` points in their registers."""

    each: int
    warps: int

    @property
    def points(self) -> int:
        return self.each * self.warps * 32


def held_sampling(clouds: int, largest: int, mean: int, count: int, itemsize: int, gpu: Device) -> Held:
    """Larger clouds go by rounds. A packed batch, whose sizes the host cannot see, may need both kernels.

    Rounds are also quicker for many samples of a few clouds that would fill their programs' registers.
    """
    fits = HELD_BYTES // itemsize
    if mean > fits or (mean > fits // 2 and count >= 512 and 8 * clouds <= gpu.units):
        return Held(0, 0)
    width = largest if largest <= fits else min(2 * mean, fits)
    warps = min(max(next_power_of_2(width) // 256, 1), 8)
    return Held(next_power_of_2(cdiv(width, 32 * warps)), warps)


class Rounds(NamedTuple):
    """A cloud gets `programs` warps, which update `tile` points at a time. One samples among `candidates`."""

    programs: int
    tile: int
    candidates: int
    listed: int  # by each warp


def rounds(clouds: int, largest: int, gpu: Device) -> Rounds:
    """More candidates make fewer rounds and slower picks, which pays where a round is long.

    Lists are so long that the first to run out does so when nearly all the candidates are ahead of its end.
    """
    tile = 8 * gpu.warp
    programs = min(cdiv(largest, tile), max(4, 8 * gpu.units // clouds), 1024)
    if programs > 300:
        return Rounds(programs, tile, 256, 3 if programs > 600 else 4)
    return Rounds(programs, tile, 128, 4 if programs > 150 else 4 + 128 // programs)


class Screening(NamedTuple):
    """A program takes `queries`, and `axes` of them at a time."""

    queries: int
    axes: int
    warps: int


def screens(each: int, axes: int, k: int, itemsize: int) -> bool:
    """Whether tensor cores pay for wide points, in clouds of `each`. k must be well below the number of classes."""
    return itemsize == 4 and 8 <= axes <= 4096 and 0 < k <= SCREEN_CLASSES // 2 and each >= 4 * SCREEN_CLASSES


def screening(axes: int, gpu: Device) -> Screening:
    return (
        Screening(128, min(64, max(16, next_power_of_2(axes))), 8)
        if gpu.sm == 90
        else Screening(32, 16 if gpu.amd else 32, 8)
    )


def screened_candidates(k: int) -> int:
    """The length of a query's list. Spread-out points fill k places and a few more."""
    return 2 * k + 8


class ListSizes(NamedTuple):
    """Of pooling over lists of indices, in the order that kernels take them."""

    M: int  # lists in the batch
    Q: int  # lists for each cloud
    P: int  # points in each cloud
    k: int  # indices in each list; 0 if they are flat, and offsets mark the lists
    total: int  # indices in all
    C: int
    stride: int  # between the rows that are read


def list_tile(C: int, itemsize: int, k: int = 0) -> tuple[int, int]:
    """Lists and channels that a program of four warps takes: 16 bytes for each thread, or in a gather, 64."""
    channels = min(next_power_of_2(C), 256)
    return min(128, max(1, (8192 if k == 1 else 2048) // itemsize // channels)), channels


@dataclass(frozen=True)
class VoxelTile:
    """A program pools `rows` voxels' features at a time, `unroll` members at once, or the points of `mean_rows`."""

    rows: int
    channels: int
    unroll: int
    mean_rows: int
    warps: int


def voxel_tile(C: int, itemsize: int) -> VoxelTile:
    rows, channels = list_tile(C, itemsize) if C else (32, 1)
    return VoxelTile(rows, channels, 4, max(rows, 32), 4)


def voxel_programs(points: int, tile: VoxelTile) -> int:
    """Enough for voxels of four points. The number is odd, so that each program gets its share of the means."""
    return cdiv(points, 4 * tile.rows) | 1
