"""How an accumulator lies in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onepass.gemm.gpu.epilogue import Place
from onepass.gemm.gpu.scheduler import WARPGROUP_ROWS


@gluon.constexpr_function
def acc_layout(width: int, instruction_k: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, instruction_k])


@gluon.jit
def zeros(INTEGER: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = acc_layout(TILE.y_size, TILE.instruction_k)
    return gl.zeros((WARPGROUP_ROWS, TILE.y_size), gl.int32 if INTEGER else gl.float32, layout)


@gluon.jit
def place_of(x: gl.tensor, y: gl.tensor, WIDTH: gl.constexpr, TILE: gl.constexpr) -> Place:
    """For an accumulator of WIDTH rows of Y, which starts at these rows of X and of Y."""
    layout: gl.constexpr = acc_layout(WIDTH, TILE.instruction_k)
    xs = x + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, layout))
    ys = y + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    return Place(ys, xs, x) if TILE.swap else Place(xs, ys, y)


@gluon.jit
def cut(acc: gl.tensor, WIDTH: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """Cut an accumulator into subtiles of WIDTH columns. No value leaves its register."""
    if acc.shape[1] == WIDTH:
        return (gl.convert_layout(acc, acc_layout(WIDTH, TILE.instruction_k), assert_trivial=True),)
    else:
        left, right = gl.split(gl.permute(gl.reshape(acc, (WARPGROUP_ROWS, 2, acc.shape[1] // 2)), (0, 2, 1)))
        return cut(left, WIDTH, TILE) + cut(right, WIDTH, TILE)


@gluon.jit
def joined(subtiles: gl.tuple, TILE: gl.constexpr) -> gl.tensor:
    """The inverse of `cut`."""
    if len(subtiles) == 1:
        return subtiles[0]
    else:
        HALF: gl.constexpr = len(subtiles) // 2
        both = gl.join(joined(subtiles[:HALF], TILE), joined(subtiles[HALF:], TILE))
        WIDTH: gl.constexpr = 2 * both.shape[1]
        whole = gl.reshape(gl.permute(both, (0, 2, 1)), (WARPGROUP_ROWS, WIDTH))
        return gl.convert_layout(whole, acc_layout(WIDTH, TILE.instruction_k), assert_trivial=True)
