"""The attention backend "onepass" of diffusers, and the same for its older processors, which know no backends."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch
from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention, MochiAttention
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onepass.attention.ops import Request, as_autocast, attention, in_8_bits, obstacle
from onepass.models.report import Report
from onepass.nn import swapping
from onepass.runtime import control

_Names: Any = attention_dispatch.AttentionBackendName
_Registry: Any = attention_dispatch._AttentionBackendRegistry
_ATTENTIONS: Any = Attention, MochiAttention, AttentionModuleMixin
_LEAST_TOKENS = 2048  # for the older processors, as redirecting them slows every op of theirs on the host


def _tried(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """PyTorch's attention in 8 bits; None if they do not suit it, or if PyTorch should say what is wrong with it."""
    if torch.compiler.is_dynamo_compiling():  # which leaves the choice to the operator
        return attention(
            query, key, value, attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if not (query.dim() == key.dim() == 4 and query.shape[-1] == key.shape[-1]):
        return None
    if query.shape[1] % key.shape[1] if enable_gqa else query.shape[1] != key.shape[1]:
        return None
    request = Request(as_autocast(query), as_autocast(key), as_autocast(value), attn_mask, is_causal, scale, dropout_p)
    return in_8_bits(request) if obstacle(request) is None else None


def _backend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor:
    """Tensors are (B, tokens, heads, D), and a mask may be (B, S)."""
    if not return_lse and _parallel_config is None:
        over_keys = attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1])
        mask = attn_mask[:, None, None] if attn_mask is not None and over_keys else attn_mask
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if (result := _tried(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)) is not None:
            return result.transpose(1, 2)
    native = _Registry._backends[_Names.NATIVE]
    return native(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse, _parallel_config)


def backend_name() -> Any:
    """The backends' names are a closed enum, which gets one more member. Pickles name this function."""
    if "ONEPASS" not in _Names.__members__:
        member: Any = str.__new__(_Names, "onepass")
        vars(member).update(_name_="ONEPASS", _value_="onepass", __reduce_ex__=lambda protocol: (backend_name, ()))
        _Names.ONEPASS = member
        _Names._member_map_["ONEPASS"] = _Names._value2member_map_["onepass"] = member
        _Registry.register(member, supports_context_parallel=True)(_backend)
    return _Names("onepass")


backend_name()


class _Redirecting(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _tried(*args, **(kwargs or {})) if function is F.scaled_dot_product_attention else None
        return function(*args, **(kwargs or {})) if result is None else result


def _forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Pickles name this. The input is (B, tokens, C), or an image."""
    x = args[0] if args else kwargs["hidden_states"]
    controlled = None if torch.compiler.is_compiling() else control.current.get()
    if not (controlled and controlled.forced):
        tokens = x.shape[1] if x.dim() == 3 else x.numel() // (x.shape[0] * x.shape[1])
        if tokens < _LEAST_TOKENS or getattr(module, "is_cross_attention", False):
            return module._plain_forward(module, *args, **kwargs)
    with _Redirecting():
        return module._plain_forward(module, *args, **kwargs)


def switch(model: nn.Module, report: Report) -> None:
    for name, module in model.named_modules():
        if not isinstance(module, _ATTENTIONS):
            continue
        processor: Any = module.processor
        if hasattr(processor, "_attention_backend"):
            processor._attention_backend = backend_name()
            report.swapped[name] = "attention in 8 bits, on long sequences"
        elif swapping.has_foreign_forward(module):
            report.left[name] = "its attention stays in 16 bits, as its forward has been replaced"
        else:
            vars(module)["_plain_forward"] = type(module).forward  # Dynamo cannot look it up in a class of diffusers'
            swapping.swap(module, _forward)
            report.swapped[name] = "attention in 8 bits, on long sequences, if its processor calls PyTorch's"
