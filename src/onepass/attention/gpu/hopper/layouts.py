"""How a warpgroup holds its 64 queries. No function here moves a value out of its register.

A *grouped* tensor is (query, group, column of the group): a thread holds one of the four groups, for two queries.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROWS = gl.constexpr(64)
_WARPS, _QUERY_LANES = [[16, 0], [32, 0]], [[1, 0], [2, 0], [4, 0]]
BY_GROUP = gl.constexpr(gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], *_QUERY_LANES], _WARPS, [], [64, 4]))
BY_QUERY, GROUPS = gl.constexpr(gl.SliceLayout(1, BY_GROUP.value)), gl.constexpr(gl.SliceLayout(0, BY_GROUP.value))


@gluon.constexpr_function
def acc_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])


@gluon.constexpr_function
def grouped_layout(columns: int) -> gl.DistributedLinearLayout:
    registers = [[0, 0, 1], [8, 0, 0], *([0, 0, 1 << bit] for bit in range(1, columns.bit_length() - 1))]
    lanes = [[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0, 0], [32, 0, 0]], [], [64, 4, columns])


@gluon.constexpr_function
def _result_layout(width: int) -> gl.DistributedLinearLayout:
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], [0, 32]] + [[0, 64]] * (width == 128)
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def _interleaved(x: gl.tensor, RUN: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """A grouped tensor as a matrix, whose columns go to each group in runs."""
    x = gl.permute(gl.reshape(x, (ROWS, 4, x.shape[2] // RUN, RUN)), (0, 2, 1, 3))
    return gl.convert_layout(gl.reshape(x, (ROWS, 4 * x.shape[1] * RUN)), LAYOUT, assert_trivial=True)


@gluon.jit
def regrouped(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, grouped_layout(x.shape[2]), assert_trivial=True)


@gluon.jit
def grouped(acc: gl.tensor) -> gl.tensor:
    x = gl.permute(gl.reshape(acc, (ROWS, acc.shape[1] // 8, 4, 2)), (0, 2, 1, 3))
    return regrouped(gl.reshape(x, (ROWS, 4, acc.shape[1] // 4)))


@gluon.jit
def as_acc(x: gl.tensor) -> gl.tensor:
    return _interleaved(x, 2, acc_layout(4 * x.shape[2]))


@gluon.jit
def as_operand(x: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """That takes the keys in another order than the scores had, and `quantize.py` stores the values to match."""
    return _interleaved(x, 4, gl.DotOperandLayout(0, acc_layout(WIDTH), 4))


@gluon.jit
def as_result(x: gl.tensor) -> gl.tensor:
    """With its channels in their own order, which `quantize.py` changed."""
    return _interleaved(x, 8, _result_layout(4 * x.shape[2]))


@gluon.jit
def by_group(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, BY_GROUP, assert_trivial=True)


@gluon.jit
def spread(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """From an entry for each query and group to one that broadcasts to a grouped tensor."""
    return gl.convert_layout(x, gl.SliceLayout(2, like.type.layout), assert_trivial=True)[:, :, None]


@gluon.jit
def places(like: gl.tensor) -> gl.tuple:
    """Where each column of a grouped tensor lies in the accumulator: its group's part, and its own."""
    EACH: gl.constexpr = gl.SliceLayout(0, like.type.layout)
    group, column = gl.arange(0, 4, gl.SliceLayout(1, EACH)), gl.arange(0, like.shape[2], gl.SliceLayout(0, EACH))
    return (group * 2)[:, None], (column // 2 * 8 + column % 2)[None, :]


@gluon.jit
def of_columns(row: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A row in memory, for each query of a grouped tensor of values."""
    group, column = places(like)
    return gl.broadcast(gl.load(row + group + column)[None, :, :], like)[0]


@gluon.jit
def halves(x: gl.tensor) -> gl.tuple:
    first, second = gl.split(gl.permute(gl.reshape(x, (ROWS, 4, 2, x.shape[2] // 2)), (0, 1, 3, 2)))
    return regrouped(first), regrouped(second)


@gluon.jit
def joined(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return regrouped(gl.reshape(gl.permute(gl.join(first, second), (0, 1, 3, 2)), (ROWS, 4, 2 * first.shape[2])))
