"""`int8_attention`, which is no function of the library's registry, but two operators of PyTorch's."""

from functools import cache

import torch
from torch import Tensor

from onepass import attention


def _masked(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, scale: float | None) -> Tensor:
    """Under torch.compile, the library promises a contiguous result with the dtype of `q`."""
    for name, tensor in ("q", q), ("k", k), ("v", v):
        if tensor.dim() != 4:
            raise ValueError(f"{name} must have shape (batch, heads, tokens, channels), got {tuple(tensor.shape)}")
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(q.dtype)
    with torch.autocast(q.device.type, enabled=False):
        result = attention(q, k, v, attn_mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1], values="int8")
    return result.contiguous()


def _plain(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    return _masked(q, k, v, None, scale)


@cache
def register() -> None:
    for name, kernel in ("int8_attention", _plain), ("int8_attention_masked", _masked):
        if hasattr(torch.ops.comfy_kitchen, name):  # older releases have no attention
            torch.library.register_kernel(f"comfy_kitchen::{name}", ("cuda", "cpu"), kernel)
