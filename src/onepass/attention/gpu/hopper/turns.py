"""The consumers take turns at the exponentials. Left alone they fall into step, and then queue for each unit together.

ptxas moves arithmetic freely across a barrier, but not across a loop. So each barrier stands in a loop that runs once,
and hands on a value for each query, on which the arithmetic after it depends.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _barrier(instruction: str, consumer: int) -> str:
    """Triton's own barriers have low numbers. No arithmetic gives the NaN whose bits are all set."""
    return (
        f"{{ .reg .pred p; mov.b32 $0, $2; mov.b32 $1, $3; again: {instruction} {8 + consumer}, 256;"
        " setp.eq.b32 p, $0, -1; @p mov.b32 $0, $1; @p mov.b32 $1, 0; @p bra.uni again; }"
    )


@gluon.jit
def take_turn(x: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(_barrier("bar.sync", CONSUMER), "=r,=r,r,r", [x], gl.float32, False, 2)


@gluon.jit
def give_turn(x: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(_barrier("bar.arrive", CONSUMER), "=r,=r,r,r", [x], gl.float32, False, 2)
