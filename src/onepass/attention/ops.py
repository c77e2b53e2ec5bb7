"""The public `attention`: its checks, and the choice between 8 bits and PyTorch's own."""

import math
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onepass.attention import plan
from onepass.attention.arguments import AttentionArgs
from onepass.attention.constants import MOST_CHANNELS, MOST_TOKENS
from onepass.runtime import backends, checks, control, device, shards
from onepass.runtime.call_cache import remember
from onepass.runtime.compat.pytorch import transformed
from onepass.runtime.gradients import wants_grad
from onepass.runtime.operator import Operator, define_alias

_FAMILY = "onepass.attention"
_VALUES = {None: None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
# Checked calls that do not pay in 8 bits. Checking one again would take as long as PyTorch does over it.
_too_small: OrderedDict[tuple[Any, ...], None] = OrderedDict()


def allocate(q: Tensor) -> Tensor:
    """With its tokens outside its heads if those of q are, so that joining the heads again is a view."""
    B, heads, L, D = q.shape
    return q.new_empty((B, L, heads, D)).transpose(1, 2) if q.stride(1) < q.stride(2) else q.new_empty(q.shape)


quantized_attention = Operator(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale, ScalarType? values) -> Tensor",
    _FAMILY,
    lambda args: allocate(args.q),
    arguments=AttentionArgs,
)
# q is (B, heads, D), k and v are (B, key heads, L, D), and mask is (B, L): True for the keys that count. Consecutive
# heads share a key head. The result is like q, and zeros for a query whose keys are all hidden. Nothing is checked.
decode_attention = Operator(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor mask, float scale) -> Tensor",
    _FAMILY,
    lambda q, *others: q.new_empty(q.shape),
)


class Request(NamedTuple):
    """The arguments of `attention`, once they are checked."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    causal: bool
    scale: float | None
    dropout: float = 0.0
    values: torch.dtype | None = None


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(a == 1 or a == b for a, b in zip(shape[::-1], to[::-1], strict=False))


def _scores_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """Raises if PyTorch's attention could not pair these."""
    if query.dim() < 2 + enable_gqa:
        raise checks.ShapeError(f"query must have shape (..., heads, L, D), got {tuple(query.shape)}")
    leading = tuple(query.shape[:-2])
    for name, tensor in ("key", key), ("value", value):
        checks.same_device(name, tensor, "query", query)
        if tensor.dim() < 2 + enable_gqa:
            raise checks.ShapeError(f"{name} must have shape (..., heads, S, D), got {tuple(tensor.shape)}")
        own = tuple(tensor.shape[:-2])
        if enable_gqa and own[-1] != leading[-1]:
            if own[-1] == 0 or leading[-1] % own[-1]:
                raise checks.ShapeError(f"{name} must have heads that divide the query's {leading[-1]}, got {own[-1]}")
            own = (*own[:-1], 1)
        if not _broadcasts(own, leading):
            if not all(a == b or a == 1 or b == 1 for a, b in zip(own[::-1], leading[::-1], strict=False)):
                raise checks.ShapeError(
                    f"{name} must have the query's batch and heads, {leading}, or fewer heads with enable_gqa=True,"
                    f" got shape {tuple(tensor.shape)}"
                )
            leading = tuple(torch.broadcast_shapes(own, leading))
    if key.shape[-1] != query.shape[-1]:
        raise checks.ShapeError(f"key must have the query's {query.shape[-1]} channels, got {key.shape[-1]}")
    if value.shape[-2] != key.shape[-2]:
        raise checks.ShapeError(f"value must have as many tokens as key, {key.shape[-2]}, got {value.shape[-2]}")
    return (*leading, query.shape[-2], key.shape[-2])


def as_autocast(tensor: Tensor) -> Tensor:
    """In the type that PyTorch's attention would give it now."""
    kind = tensor.device.type
    if tensor.dtype != torch.float64 and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _hides_only_keys(mask: Tensor) -> bool:
    """By its layout, as reading it would wait for the device."""
    repeated = [size == 1 or stride == 0 for size, stride in zip(mask.shape[-3:-1], mask.stride()[-3:-1], strict=True)]
    return mask.dtype == torch.bool and all(repeated)


def _unsupported(request: Request) -> str | None:
    query, key, value, mask = request.query, request.key, request.value, request.mask
    if query.dtype not in (torch.bfloat16, torch.float16) or not query.dtype == key.dtype == value.dtype:
        return "8 bits are for bfloat16 and float16"
    if wants_grad(query, key, value, mask) or request.dropout:
        return "8 bits are for inference, and this call needs a gradient or dropout"
    if any(map(shards.is_sharded, (query, key, value))) or (not torch.compiler.is_compiling() and transformed()):
        return "it was called on DTensors, or under a transform"
    if not 0 < query.shape[-1] <= MOST_CHANNELS or key.shape != value.shape:
        return f"8 bits are for heads of 1 to {MOST_CHANNELS} channels, as many for values as for keys"
    if (
        query.dim() != key.dim()
        or query.shape[:-3] != key.shape[:-3]
        or math.prod(key.shape[:-2]) > math.prod(query.shape[:-2])
    ):
        return "the batch is broadcast"
    if mask is not None and not _hides_only_keys(mask):
        return "the mask is not boolean, or differs between queries or heads"
    if max(math.prod(query.shape[:-1]), math.prod(key.shape[:-1]) + 128 * math.prod(key.shape[:-2])) > MOST_TOKENS:
        return f"all heads together have more than {MOST_TOKENS} tokens"
    return None


def _gpu(where: torch.device) -> device.Device | None:
    return device.facts(where.index) if where.type == "cuda" and not backends.obstacle("triton", where) else None


def _unprofitable(request: Request) -> str | None:
    query, key, gpu = request.query, request.key, _gpu(request.query.device)
    least = gpu and plan.crossover(gpu, query.shape[-1], request.values != torch.int8)
    if not least:
        return "8 bits gain nothing on this device, with these values and heads of this width"
    work = plan.Work(
        math.prod(query.shape[:-2]), math.prod(key.shape[:-2]), query.shape[-2], key.shape[-2], request.causal
    )
    return None if plan.pays(work, least) else "the sequences are too short to pay for quantising"


def obstacle(request: Request) -> str | None:
    """Why a call goes to PyTorch's attention, if it does. A forced backend takes all that it can compute."""
    controlled = None if torch.compiler.is_compiling() else control.current.get()
    if controlled is None:
        return _unprofitable(request) or _unsupported(request)  # the quicker test first
    reason = _unsupported(request) or (None if controlled.forced in ("triton", "reference") else _unprofitable(request))
    if reason is not None and controlled.explanation is not None:
        controlled.explanation.calls.append(control.Call("attention", "pytorch", reason))
    return reason


def _four_dims(tensor: Tensor) -> Tensor:
    if tensor.dim() > 4:
        return tensor.flatten(0, -4)
    return tensor if tensor.dim() == 4 else tensor[(None,) * (4 - tensor.dim())]


def in_8_bits(request: Request) -> Tensor:
    """For a request that has no obstacle."""
    query, mask, S = request.query, request.mask, request.key.shape[-2]
    if mask is not None:
        mask = mask[(None,) * (max(query.dim(), 3) - mask.dim())][..., :1, :1, :]
        mask = mask.expand(*query.shape[:-3], -1, -1, S).flatten(-3) if query.numel() else None
        mask = None if mask is None else mask.reshape(math.prod(query.shape[:-3]), S)
    scale = 1 / math.sqrt(query.shape[-1]) if request.scale is None else request.scale
    q, k, v = map(_four_dims, (query, request.key, request.value))
    result = quantized_attention(q, k, v, mask, request.causal, scale, request.values)
    return result if query.dim() == 4 else result.view(query.shape)


def _by_pytorch(request: Request, enable_gqa: bool) -> Tensor:
    query, key, value, mask, causal, scale, dropout, _ = request
    if causal and mask is not None:  # which not all of PyTorch's backends take together
        seen = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
        mask, causal = mask & seen if mask.dtype == torch.bool else mask.where(seen, -torch.inf), False
    if mask is not None and mask.dim() < 2:
        mask = mask.expand(1, key.shape[-2])
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)


def _checked(request: Request, enable_gqa: bool) -> Request:
    for name in "query", "key", "value":
        checks.tensor(name, getattr(request, name))
    query, key, value, mask = (
        as_autocast(request.query),
        as_autocast(request.key),
        as_autocast(request.value),
        request.mask,
    )
    checks.dtype("key's dtype", key.dtype, (query.dtype,))
    checks.dtype("value's dtype", value.dtype, (query.dtype,))
    scores = _scores_shape(query, key, value, enable_gqa)
    if mask is not None:
        checks.tensor("attn_mask", mask, (torch.bool, *checks.FLOATS))
        checks.same_device("attn_mask", mask, "query", query)
        if not _broadcasts(tuple(mask.shape), scores):
            raise checks.ShapeError(f"attn_mask must broadcast to {scores}, got shape {tuple(mask.shape)}")
    return Request(query, key, value, mask, request.causal, request.scale, request.dropout, request.values)


def _signature(request: Request, enable_gqa: bool) -> tuple[Any, ...] | None:
    """All that the checks and the planner read, for an ordinary call."""
    if torch.compiler.is_compiling() or control.current.get() is not None:
        return None
    signature: tuple[Any, ...] = request.causal, request.values, enable_gqa
    for tensor in request[:3] if request.mask is None else request[:4]:
        if type(tensor) is not Tensor or tensor.is_nested:
            return None
        signature += tensor.shape, tensor.dtype, tensor.device
    return signature


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    values: str | None = None,
) -> Tensor:
    """`F.scaled_dot_product_attention`, in 8 bits wherever that is faster. All other calls go to PyTorch's own.

    8 bits take bfloat16 and float16 without gradients, heads of up to 128 channels, and boolean masks over keys.
    Scores are INT8. `values` is the type of the weights and values: "int8", or on Hopper "fp8", which is the default
    there, has twice the error and is much faster.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.onepass.choose_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, values
        )
    if type(is_causal) is not bool or type(enable_gqa) is not bool:
        name, flag = ("enable_gqa", enable_gqa) if type(is_causal) is bool else ("is_causal", is_causal)
        raise TypeError(f"{name} must be True or False, got {checks.shown(flag)}")
    if scale is not None and not -math.inf < (scale := checks.number("scale", scale)) < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")
    if not 0 <= (dropout_p := checks.number("dropout_p", dropout_p)) <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    if values is not None and not (isinstance(values, str) and values in _VALUES):
        raise ValueError(f'values must be "int8", "fp8" or None, got {checks.shown(values)}')

    request = Request(query, key, value, attn_mask, is_causal, scale, dropout_p, _VALUES[values])
    signature = _signature(request, enable_gqa)
    if signature is not None and signature in _too_small:
        return _by_pytorch(request, enable_gqa)
    request = _checked(request, enable_gqa)
    if (reason := obstacle(request)) is None:
        return in_8_bits(request)
    if signature is not None and _unprofitable(request):
        remember(_too_small, signature, None)
    if not torch.compiler.is_compiling() and (control.current.get() or control.Control()).forced == "triton":
        raise RuntimeError(f"the forced backend triton cannot run attention: {reason}")
    return _by_pytorch(request, enable_gqa)


def _chosen(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
    names = "dropout_p", "is_causal", "scale", "enable_gqa", "values"
    return attention(query, key, value, mask, **dict(zip(names, options, strict=True)))


# Dynamo sees this as one call. The checks and the planner run when it is expanded, on tensors that have only sizes.
define_alias(
    "choose_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal,"
    " float? scale, bool enable_gqa, str? values) -> Tensor",
    _chosen,
)
