"""Short forms of the LLVM code that intrinsics emit."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils


class _BFloat16(ir.Type):
    """Which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


I8, I16, I32, BF16, F32, F64 = (
    ir.IntType(8),
    ir.IntType(16),
    ir.IntType(32),
    _BFloat16(),
    ir.FloatType(),
    ir.DoubleType(),
)
LINE = 64  # bytes in a cache line
AHEAD = 8192  # bytes by which prefetches must lead a stream of reads, to hide the wait for memory


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """One of LLVM's intrinsics."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffled(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """The lanes of `second` are numbered after those of `first`."""
    order = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(order)), order))


def each(kind: Any, value: float) -> Any:
    """A constant vector."""
    return kind([value] * kind.count)


def repeated(builder: Any, vector: Any, count: int) -> Any:
    """As `torch.repeat_interleave`."""
    return shuffled(builder, vector, vector, [lane // count for lane in range(vector.type.count * count)])


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return shuffled(builder, one, one, [0] * lanes)


def sums_of_lanes(builder: Any, vectors: list[Any]) -> Any:
    """Of one, two or four vectors, each in a lane of the result. The first rounds move no lane out of its 128 bits."""
    add = builder.add if isinstance(vectors[0].type.element, ir.IntType) else builder.fadd
    count, width = len(vectors), 1
    while width < count:
        lanes, pairs = vectors[0].type.count, zip(vectors[::2], vectors[1::2], strict=True)
        lower = [lane - width + lanes if lane & width else lane for lane in range(lanes)]
        vectors = [add(*(shuffled(builder, a, b, [i + up for i in lower]) for up in (0, width))) for a, b in pairs]
        width *= 2
    (vector,) = vectors
    while (half := vector.type.count // 2) >= count:
        vector = add(*(shuffled(builder, vector, vector, range(start, start + half)) for start in (0, half)))
    return vector


def pointer(builder: Any, address: Any, kind: Any, *offsets: Any) -> Any:
    """`address` is an integer, and `offsets` are in bytes."""
    found = builder.inttoptr(address, I8.as_pointer())
    for offset in offsets:
        found = builder.gep(found, [address.type(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(found, kind.as_pointer())


def load(builder: Any, address: Any, kind: Any, *offsets: Any) -> Any:
    return builder.load(pointer(builder, address, kind, *offsets), align=1)


def store(builder: Any, value: Any, address: Any, *offsets: Any) -> None:
    builder.store(value, pointer(builder, address, value.type, *offsets), align=1)


def times(builder: Any, value: Any, factor: int) -> Any:
    return builder.mul(value, value.type(factor))


def equals(builder: Any, value: Any, constant: int) -> Any:
    return builder.icmp_signed("==", value, value.type(int(constant)))


def least(builder: Any, a: Any, b: Any) -> Any:
    """Of two signed integers."""
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def greatest(builder: Any, a: Any, b: Any) -> Any:
    """Of two signed integers."""
    return builder.select(builder.icmp_signed(">", a, b), a, b)


def fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, with one rounding where the CPU can."""
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def prefetch(builder: Any, target: Any, level: int = 1) -> None:
    """Into the cache of that level. `target` may point anywhere."""
    bytes_at = builder.bitcast(target, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), bytes_at, I32(0), I32(4 - level), I32(1))
