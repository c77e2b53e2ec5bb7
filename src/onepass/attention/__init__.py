"""Attention for inference: in 8 bits over long sequences, and of one new token over a cache."""

from onepass.attention.ops import attention, decode_attention

__all__ = ["attention", "decode_attention"]
