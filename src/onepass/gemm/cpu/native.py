"""This CPU's choice of `instructions`, as functions that kernels call.

A kernel is compiled for the type of the elements that it multiplies, which tells the choices apart.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onepass.gemm.cpu import dots, instructions, nibbles, tiles
from onepass.runtime.compat.numba import COMPILER
from onepass.runtime.cpu.math import by_type

FEATURES = COMPILER.cpu_features.split(",")
INTEGERS, FP8, FLOATS = (
    instructions.best(each, FEATURES) for each in (instructions.INTEGERS, instructions.FP8, instructions.FLOATS)
)
HAS_PAIRS = FP8 == instructions.BFLOAT16_PAIRS
_BY_ELEMENT = {numba.from_dtype(np.dtype(each.element)): each for each in (INTEGERS, FP8, FLOATS)}
WAY = nibbles.way_for_any_input(FEATURES)
_WAYS = {types.float32: WAY, types.uint16: nibbles.PAIRS}
_DECODERS = {kind: nibbles.Decoder(WAY, kind.bitwidth // 8) for kind in _WAYS}


class Sizes(NamedTuple):
    """As an `InstructionSet` has them."""

    lanes: int
    rows: int
    itemsize: int
    offset: int


@by_type
def sizes_of(element: Any) -> Any:
    lanes, rows, itemsize, offset = (getattr(_BY_ELEMENT[element], name) for name in Sizes._fields)
    return lambda element: Sizes(lanes, rows, itemsize, offset)


def _taking_a_record(emitter: Callable[..., Any], choices: Mapping[Any, Any], result: Any = types.void) -> Any:
    """A function of an element, whose type is a key of `choices`, and of the emitter's record of integers."""

    @intrinsic
    def run(_: Any, element: Any, record: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emitter(builder, choices[element], record.instance_class(*cgutils.unpack_tuple(builder, args[1])))

        return result(element, record), generate

    return run


multiply_rows = _taking_a_record(dots.multiply_rows, _BY_ELEMENT)
transpose = _taking_a_record(tiles.transpose, _BY_ELEMENT)
multiply_tile = _taking_a_record(tiles.multiply_tile, _BY_ELEMENT)
multiply_groups = _taking_a_record(tiles.multiply_groups, _BY_ELEMENT)
scale_tile = _taking_a_record(tiles.scale_tile, _BY_ELEMENT)
arrange = _taking_a_record(nibbles.arrange, _WAYS)
row_product = _taking_a_record(nibbles.row_product, _WAYS, types.float32)
decode_nibbles = _taking_a_record(nibbles.decode, _DECODERS)
