"""How the kernel backends see a norm: its sizes, and how each operand's rows line up with the input's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from onepass.quant.constants import LEAST_SCALE
from onepass.quant.formats import Format
from onepass.runtime import layout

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


def sizes(input: Tensor, dims: int) -> tuple[int, int]:
    """M rows of N."""
    return math.prod(input.shape[:-dims]), math.prod(input.shape[-dims:])


def sharing(operand: Tensor | None, M: int, N: int) -> Sharing:
    if operand is None:
        return Sharing(ABSENT, M)
    count = operand.numel() // N
    return Sharing(SHARED if count == 1 else OWN if count == M else GROUPED, M // count)


def group_rows(M: int, *operands: Sharing) -> int:
    """The longest runs of rows within which no operand changes, but those that change with every row."""
    return min((operand.repeat for operand in operands if operand.kind == GROUPED), default=M)


def summed(operands: Sequence[Sharing], gradients: Sequence[Tensor | None]) -> tuple[int, ...]:
    """Which of weight, bias and gate have a gradient that is added up over rows."""
    return tuple(i for i, operand in enumerate(operands) if gradients[i] is not None and operand.kind != OWN)


def slots(summed: Sequence[int]) -> tuple[int, ...]:
    """For each of the three, its place among those that are summed, or -1."""
    return tuple(summed.index(which) if which in summed else -1 for which in range(3))


def variants(norm: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., None]]:
    """A backend's `rotated_norm` and `layer_norm_into`, from its `norm`."""

    def layer_norm_into(input: Tensor, weight: Tensor, bias: Tensor, eps: float, output: Tensor) -> None:
        tensors, results = (input, weight, bias, None, None), (output, None, None, None)
        norm(*tensors, 1, True, 0.0, eps, output.dtype, False, *results)(*tensors, *results)

    return lambda *args: norm(*args[:11], *args[12:], rotation=args[11]), layer_norm_into


def fill_empty(*tensors: Any) -> None:
    """Rows of no elements still have statistics and scales."""
    *_, stats, scale = tensors
    layout.zero(stats)
    if scale is not None:
        scale.fill_(LEAST_SCALE)


def fill_empty_gradients(*tensors: Tensor | None) -> None:
    layout.zero(*tensors[-5:])


def reading_gradient_rows(
    fill: Callable[..., None], tensors: Sequence[Tensor | None], stats: Tensor, N: int
) -> Callable[..., None]:
    """`layout.reading_rows` for the backward's arguments, whose last tensor is `stats`: strided under `vmap`."""
    reading = layout.reading_rows(fill, tensors, N)
    if stats.is_contiguous():
        return reading
    return lambda *given: reading(
        *given[: len(tensors)], layout.packed(given[len(tensors)]), *given[len(tensors) + 1 :]
    )
