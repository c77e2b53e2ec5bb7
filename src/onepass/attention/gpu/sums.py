"""The running sums of the online softmax, which both kernels keep alike.

Each block's weights have their own scale, and so do its values. The float32 sums are held in the units of the latest
block, so that one fused multiply-add both rescales them and adds the tensor cores' result. A unit never falls so far
that the total passes 2**51, or the values' 2**40 below their largest. That keeps the sums finite; what lies further
down counts for nothing anyway.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.runtime.gpu.math import max_nan

NOTHING = tl.constexpr(-1e37)  # the unit before any key is seen
NO_VALUES = tl.constexpr(-200.0)  # below log2 of any scale


class Sums(NamedTuple):
    """Units are kept as log2."""

    acc: tl.tensor  # of weighted values
    total: tl.tensor  # of weights
    unit: tl.tensor  # of the weights, for each query
    value_unit: tl.tensor
    value_top: tl.tensor  # the largest so far


@triton.jit
def rounded_up(product: tl.tensor) -> tl.tensor:
    """No less than it was before its rounding, so that no weight exceeds the largest code."""
    return product * tl.where(product < 0, 1 - 2.0**-23, 1 + 2.0**-23)


@triton.jit
def next_unit(sums: Sums, highest: tl.tensor) -> tl.tensor:
    """The exponent of the total serves as its logarithm."""
    exponent = (sums.total.to(tl.int32, bitcast=True) >> 23).to(tl.float32)
    return max_nan(highest, sums.unit + (exponent - (127 + 50)))


@triton.jit
def next_value_unit(sums: Sums, scale: tl.tensor) -> tl.tuple:
    """With the next top."""
    return max_nan(scale, sums.value_top - 40.0), tl.maximum(sums.value_top, scale)


@triton.jit
def final_factor(sums: Sums) -> tl.tensor:
    """Zero for a query that saw no key."""
    return tl.where(sums.unit == NOTHING, 0.0, 1.0 / sums.total)
