"""The Triton backend of attention."""

from onepass.attention.gpu.decode import decode_attention
from onepass.attention.gpu.launcher import attention

__all__ = ["attention", "decode_attention"]
