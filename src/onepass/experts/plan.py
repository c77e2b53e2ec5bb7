"""Choosing between the experts' two paths on a GPU, and the tiles of the one for a few tokens."""

from dataclasses import dataclass

from onepass.runtime.device import Device
from onepass.runtime.layout import next_power_of_2

MOST_CHOICES = 32  # experts for each token, whose places the kernels hold in registers
WIDEST_INPUT = 32768  # a token is held in registers while it is quantised
CHUNK = 1024  # routes that one program ranks
LANE = 16  # neighbouring codes that a thread reads at once; sizes are multiples of this


def few_tokens(routes: int, experts: int) -> bool:
    """Whether each route is better off reading its expert by itself: few share one, and nothing need be sorted."""
    return routes <= min(max(experts // 2, 4), 64)


@dataclass(frozen=True)
class Sweep:
    """A program reads `cols` rows of each of `matrices`, with `lanes` threads along each row."""

    matrices: int
    cols: int
    lanes: int
    warps: int


def sweep(matrices: int, K: int, gpu: Device) -> Sweep:
    """`matrices` are an expert's gate and up, or a token's experts."""
    matrices = min(next_power_of_2(matrices), 8)
    threads = max(gpu.warp, min(128, matrices * next_power_of_2(K) // LANE))
    return Sweep(matrices, 2, threads // matrices, threads // gpu.warp)
