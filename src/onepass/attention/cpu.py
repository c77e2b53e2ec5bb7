"""On a CPU the definitions serve: GEMMs take nearly all of a token's time, and `attention` goes to PyTorch's own."""

from torch import Tensor

from onepass.attention import reference
from onepass.attention.arguments import AttentionArgs


def attention(args: AttentionArgs, out: Tensor) -> None:
    """For a program that was exported on a GPU."""
    out.copy_(reference.attention(args))


def decode_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, out: Tensor) -> None:
    out.copy_(reference.decode_attention(q, k, v, mask, scale))
