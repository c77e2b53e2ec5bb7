"""On a CPU the GEMMs take nearly all of a token's time, so the definition serves."""

from torch import Tensor

from onepass.attention import reference


def decode_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, out: Tensor) -> None:
    out.copy_(reference.decode_attention(q, k, v, mask, scale))
