"""The running sums of the online softmax, which both kernels keep alike.

Each block's weights have their own scale, and so do its values. The float32 sums are held in the units of the latest
block, so that one fused multiply-add both rescales them and adds the tensor cores' result. A unit is never more than
2**40 below the largest so far, which keeps the sums finite; what lies further down counts for nothing anyway.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from onepass.runtime.gpu.math import max_nan

NOTHING = tl.constexpr(-1e37)  # the top score before any key is seen
NO_VALUES = tl.constexpr(-200.0)  # below log2 of any scale


class Sums(NamedTuple):
    """Units are kept as log2, each beside the largest that a block has wanted."""

    acc: tl.tensor  # of weighted values
    total: tl.tensor  # of weights
    unit: tl.tensor  # of the weights, for each query
    top: tl.tensor
    value_unit: tl.tensor
    value_top: tl.tensor


@triton.jit
def rounded_up(product: tl.tensor) -> tl.tensor:
    """No less than it was before its rounding, so that no weight exceeds the largest code."""
    return product * tl.where(product < 0, 1 - 2.0**-23, 1 + 2.0**-23)


@triton.jit
def following(top: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """The next unit and top."""
    return max_nan(wanted, top - 40.0), tl.maximum(top, wanted)


@triton.jit
def final_factor(total: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Zero for a query that saw no key."""
    return tl.where(top == NOTHING, 0.0 * total, 1.0 / total)
