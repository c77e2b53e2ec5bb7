"""The attention of a captured step. Given a mask, transformers' own would first copy each key for every head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from onepass.attention import decode_attention

_NAME, _PLAIN = "onepass_decode", "sdpa"
_WIDEST_HEAD = 256


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    (B, heads, tokens, D), (_, key_heads, L, _) = query.shape, key.shape
    masked = isinstance(attention_mask, Tensor) and attention_mask.dtype == torch.bool
    fits = masked and attention_mask.shape == (B, 1, 1, L) and tokens == 1 and key.shape == value.shape
    simple = not options.get("dropout") and not any(
        isinstance(each, Tensor) for name, each in options.items() if name != "position_ids"
    )
    halves = query.dtype == key.dtype == value.dtype and query.dtype.itemsize == 2
    if not (fits and simple and halves and D <= _WIDEST_HEAD and heads // key_heads <= 64):
        return AttentionInterface()[_PLAIN](module, query, key, value, attention_mask, **options)
    scale = D**-0.5 if options.get("scaling") is None else float(options["scaling"])
    return decode_attention(query[:, :, 0], key, value, attention_mask[:, 0, 0], scale)[:, None], None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()[_PLAIN])


@contextmanager
def for_one_token(model: Any) -> Iterator[None]:
    """Where the model uses PyTorch's attention through transformers' interface, have it use ours."""
    config, before = model.config, model.config._attn_implementation
    if not (model.is_backend_compatible() and not config.sub_configs and before in (_PLAIN, "onepass")):
        yield
        return
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = before
