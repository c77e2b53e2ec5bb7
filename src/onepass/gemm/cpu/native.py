"""This CPU's choice of `instructions`, as functions that kernels call.

A kernel is compiled for the type of the elements that it multiplies, which tells the choices apart.
"""

from collections.abc import Callable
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
NIBBLES_BY_TABLE = "+avx512f" in FEATURES
_BY_ELEMENT = {numba.from_dtype(np.dtype(each.element)): each for each in (INTEGERS, FP8, FLOATS)}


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


def _taking_a_record(emitter: Callable[..., None]) -> Any:
    @intrinsic
    def run(_: Any, element: Any, record: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            emitter(builder, _BY_ELEMENT[element], record.instance_class(*cgutils.unpack_tuple(builder, args[1])))

        return types.void(element, record), generate

    return run


@intrinsic
def row_product(_: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return nibbles.row_product(builder, NIBBLES_BY_TABLE, nibbles.Row(*cgutils.unpack_tuple(builder, args[0])))

    return types.float32(row), generate


multiply_rows = _taking_a_record(dots.multiply_rows)
transpose = _taking_a_record(tiles.transpose)
multiply_tile = _taking_a_record(tiles.multiply_tile)
scale_tile = _taking_a_record(tiles.scale_tile)
