"""How the kernel backends see a norm: its sizes, and how each operand's rows line up with the input's."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from onepass.norm.arguments import BackwardArgs, ForwardArgs, Gradients, NormArgs, NormResults, operands
from onepass.quant.constants import LEAST_SCALE
from onepass.quant.formats import Format
from onepass.runtime import layout

Fill = Callable[..., object]

# How many rows of the input share one row of a weight, a bias or a gate.
ABSENT, SHARED, GROUPED, OWN = range(4)


@dataclass(frozen=True)
class Form:
    """What a Triton kernel is compiled for, beside the dtypes."""

    centre: bool  # LayerNorm rather than RMSNorm
    offset: bool  # whether a number is added to the weight
    weight: int
    bias: int
    gate: int
    codes: Format | None
    many_rows: bool  # too many to divide in 32 bits
    rotation: int = 1  # of a result that becomes codes


class Sharing(NamedTuple):
    kind: int
    repeat: int  # consecutive rows of the input that share one row of the operand


class Sharings(NamedTuple):
    weight: Sharing
    bias: Sharing
    gate: Sharing

    def group_rows(self, M: int) -> int:
        """The longest runs of rows within which no operand changes, but those that change with every row."""
        return min((operand.repeat for operand in self if operand.kind == GROUPED), default=M)


class Slots(NamedTuple):
    """For each gradient that is added up over rows, its place among the partial sums; otherwise -1."""

    weight: int
    bias: int
    gate: int

    @property
    def used(self) -> int:
        return max(self) + 1


def sizes(input: Tensor, dims: int) -> tuple[int, int]:
    """M rows of N."""
    return math.prod(input.shape[:-dims]), math.prod(input.shape[-dims:])


def sharing(operand: Tensor | None, M: int, N: int) -> Sharing:
    if operand is None:
        return Sharing(ABSENT, M)
    count = operand.numel() // N
    return Sharing(SHARED if count == 1 else OWN if count == M else GROUPED, M // count)


def sharings(args: ForwardArgs | BackwardArgs, M: int, N: int) -> Sharings:
    return Sharings(sharing(args.weight, M, N), sharing(args.bias, M, N), sharing(args.gate, M, N))


def slots(shares: Sharings, results: Gradients) -> Slots:
    gradients, places = (results.d_weight, results.d_bias, results.d_gate), itertools.count()
    summed = [gradient is not None and share.kind != OWN for gradient, share in zip(gradients, shares, strict=True)]
    return Slots._make(next(places) if each else -1 for each in summed)


def into_buffer(bind: Callable[[NormArgs, NormResults], Fill]) -> Callable[..., None]:
    """A backend's `layer_norm_into`, from its `norm`."""

    def layer_norm_into(input: Tensor, weight: Tensor, bias: Tensor, eps: float, output: Tensor) -> None:
        args = NormArgs(input, weight, bias, None, None, 1, True, 0.0, eps, output.dtype, False)
        results = NormResults(output, None, None, None)
        bind(args, results)(*operands(args), *results)

    return layer_norm_into


def fill_empty(*tensors: Tensor | None) -> None:
    """Rows of no elements still have statistics and scales."""
    *_, stats, scale = tensors
    layout.zero(stats)
    if scale is not None:
        scale.fill_(LEAST_SCALE)


def fill_empty_gradients(*tensors: Tensor | None) -> None:
    layout.zero(*tensors[-len(Gradients._fields) :])


def reading_gradient_rows(fill: Fill, args: BackwardArgs, N: int) -> Fill:
    """`layout.reading_rows` for a backward. It never reads the bias, and its `stats` are strided under `vmap`."""
    read = args.grad, args.total_grad, args.total, args.weight, None, args.gate, args.input
    reading, at = layout.reading_rows(fill, read, N), BackwardArgs._fields.index("stats")
    if args.stats.is_contiguous():
        return reading
    return lambda *given: reading(*given[:at], layout.packed(given[at]), *given[at + 1 :])
