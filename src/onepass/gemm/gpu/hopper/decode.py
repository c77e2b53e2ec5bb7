"""Turning 8-bit weights into the 16-bit operand of wgmma, two codes at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onepass.gemm.gpu.hopper.layouts import acc_layout
from onepass.gemm.gpu.scheduler import WARPGROUP_ROWS

STRIP = gl.constexpr(64)  # elements of K that are decoded at once


@gluon.constexpr_function
def _conversion(name: str, bfloat: bool) -> str:
    if name != "int8":
        halves = f"{{ .reg .b32 t, u; .reg .b16 a, b; cvt.rn.f16x2.{name}x2 t, $1; "
        widened = "mov.b32 {a, b}, t; cvt.f32.f16 t, a; cvt.f32.f16 u, b; cvt.rn.bf16x2.f32 $0, u, t; }"
        return halves + (widened if bfloat else "mov.b32 $0, t; }")
    # Hopper converts integers at an eighth of its rate, so these set the bits of a float and subtract.
    spread = "{ .reg .b32 t, u; cvt.u32.u16 t, $1; prmt.b32 t, t, 0, 0x4140; "
    if bfloat:  # (128 + the low seven bits) - (128, or 256 for a negative code)
        parts = "lop3.b32 u, t, 0x00800080, 0x43004300, 0xEA; lop3.b32 t, t, 0x007F007F, 0x43004300, 0xEA; "
        return spread + parts + "sub.bf16x2 $0, t, u; }"
    return spread + "xor.b32 t, t, 0x64806480; mov.b32 u, 0x64806480; sub.f16x2 $0, t, u; }"  # (1152 + code) - 1152


@gluon.jit
def strips(block: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """A block of codes from shared memory, in registers, a strip to a tensor."""
    layout: gl.constexpr = gl.DotOperandLayout(0, acc_layout(TILE.y_size, TILE.instruction_k), 2)
    if TILE.block_k == STRIP:
        return (block.load(layout),)
    else:
        a, b = gl.split(gl.permute(gl.reshape(block.load(layout), (WARPGROUP_ROWS, 2, STRIP)), (0, 2, 1)))
        return gl.convert_layout(a, layout, assert_trivial=True), gl.convert_layout(b, layout, assert_trivial=True)


@gluon.jit
def decode(codes: gl.tensor, NAME: gl.constexpr, BFLOAT: gl.constexpr) -> gl.tensor:
    text: gl.constexpr = _conversion(NAME, BFLOAT)
    return gl.inline_asm_elementwise(text, "=r,h", [codes], gl.bfloat16 if BFLOAT else gl.float16, False, 2)
