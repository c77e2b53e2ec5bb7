"""The attention implementation "onepass" of transformers. What 8 bits do not suit goes to its "sdpa"."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from onepass.attention.ops import Request, as_autocast, attention, in_8_bits, obstacle
from onepass.models.report import Report

NAME, _PLAIN = "onepass", "sdpa"
# On a whole mask that only hides padding, and perhaps the future: whether it does that. An op on the mask drops it.
_CAUSAL = "_onepass_is_causal"
_NOT_PLAIN = ("position_bias", "softcap", "s_aux", "head_mask", "cache")


def _needs_none(options: dict[str, Any]) -> bool:
    """With no padding and no window. Under a compiler transformers 5.17 makes a mask even then, which bars 8 bits."""
    if options.get("attention_mask") is not None or options.get("local_size") is not None:
        return False
    if options.get("allow_is_bidirectional_skip"):
        return True
    square = options.get("q_length") is not None and options["q_length"] == options.get("kv_length")
    return bool(options.get("allow_is_causal_skip")) and square


def _mask(*args: Any, **options: Any) -> Tensor | None:
    """That of "sdpa", so that any code may read it."""
    if torch.compiler.is_dynamo_compiling() and not args and _needs_none(options):
        return None
    mask = AttentionMaskInterface()[_PLAIN](*args, **options)
    if mask is None or mask.shape[-2] == 1 or torch.compiler.is_compiling():
        return mask
    pattern, offsets = options.get("mask_function"), (options.get("q_offset"), options.get("kv_offset"))
    if pattern is masking_utils.bidirectional_mask_function:
        setattr(mask, _CAUSAL, False)
    elif pattern is masking_utils.causal_mask_function and all(type(each) is int and each == 0 for each in offsets):
        setattr(mask, _CAUSAL, True)
    return mask


def _compiled(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, options: dict[str, Any]
) -> Tensor:
    """The operator makes the choice. With a mask, PyTorch's fused kernels would take no grouped queries."""
    groups, scale, dropout = query.shape[1] // key.shape[1], options.get("scaling"), options.get("dropout") or 0.0
    if mask is not None and groups > 1:
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    result = attention(query, key, value, mask, dropout_p=dropout, is_causal=causal, scale=scale, enable_gqa=groups > 1)
    return result.transpose(1, 2).contiguous()


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    mask, causal = attention_mask, options.get("is_causal")
    if mask is None:
        causal = (getattr(module, "is_causal", True) if causal is None else causal) if query.shape[2] > 1 else False
    elif (causal := getattr(mask, _CAUSAL, None)) is not None:
        mask = mask[:, :, -1:]  # the last query sees every key that any does
    plain = all(options.get(name) is None for name in _NOT_PLAIN) and not options.get("output_attentions")
    if plain and torch.compiler.is_dynamo_compiling():
        if query.shape[2] > 1 and (mask is None or mask.shape[2] == 1):
            return _compiled(query, key, value, mask, bool(causal), options), None
    elif plain and query.shape[1] % key.shape[1] == 0 and (mask is None or mask.shape[-1] == key.shape[2]):
        tensors = as_autocast(query), as_autocast(key), as_autocast(value)
        request = Request(*tensors, mask, bool(causal), options.get("scaling"), options.get("dropout") or 0.0)
        if obstacle(request) is None:
            return in_8_bits(request).transpose(1, 2).contiguous(), None
    return AttentionInterface()[_PLAIN](module, query, key, value, attention_mask, **options)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)


def switch(model: nn.Module, report: Report) -> None:
    """Only from "sdpa", which says that a model's attention is the usual one."""
    configs = set()
    for name, module in model.named_modules():
        if not isinstance(module, PreTrainedModel) or id(module.config) in configs:
            continue
        config: Any = module.config
        configs.add(id(config))
        if (before := config._attn_implementation) == _PLAIN:
            parts = {key: getattr(getattr(config, key), "_attn_implementation", None) for key in config.sub_configs}
            module.set_attn_implementation({"": NAME} | {key: NAME for key, own in parts.items() if own == _PLAIN})
        if config._attn_implementation == NAME:
            report.swapped[name] = "attention in 8 bits, on long sequences"
        elif before == _PLAIN:
            report.left[name] = "its attention does not go through transformers' attention interface"
        else:
            report.left[name] = f'its attention is "{before}", and only "{_PLAIN}" is replaced'
