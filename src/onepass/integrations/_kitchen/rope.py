"""Rotary position embedding, alone or after an RMSNorm of each head.

The library has a 2 x 2 matrix for each pair of elements, (B, T, 1, D / 2, 2, 2), or with tokens and heads swapped.
Our kernel has a cosine and a sine for each element, which is as general.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from comfy_kitchen.constraints import ExactDims, ParamConstraint, ValidationResult
from torch import Tensor

from onepass.integrations._kitchen.served import FLOAT, Call, Served
from onepass.rotary import rotary_into
from onepass.runtime import backends

MAX_HEAD = 1024  # a program holds whole heads in registers
_HEADS = ParamConstraint(FLOAT.dtypes, shape_rules=(ExactDims(4),))
_MATRICES = ParamConstraint(FLOAT.dtypes, shape_rules=(ExactDims(6),))


class _Operands(NamedTuple):
    q: Tensor
    k: Tensor | None
    matrices: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float | None  # None for no norm


def _operands(call: Call) -> _Operands:
    """The library's eight functions have three sets of names for these."""
    q, k = next(call[name] for name in ("xq", "q", "x") if name in call), call.get("xk", call.get("k"))
    q_weight, k_weight = call.get("q_scale", call.get("scale")), call.get("k_scale")
    eps = None if q_weight is None else call.get("epsilon", 1e-6)
    return _Operands(q, k, call["freqs_cis"], q_weight, q_weight if k_weight is None else k_weight, eps)


def _tokens_first(tensor: Tensor, matrices: Tensor) -> Tensor:
    """As (B, T, heads, ...), given matrices that all heads share."""
    return tensor if matrices.shape[2] == 1 else tensor.transpose(1, 2)


def _rotate(interleaved: bool, **call: Any) -> Tensor | tuple[Tensor, Tensor]:
    q, k, matrices, q_weight, k_weight, eps = _operands(call)
    top_left, top_right, bottom_left, bottom_right = _tokens_first(matrices, matrices)[:, :, 0].flatten(-2).unbind(-1)
    side = -1 if interleaved else -2
    cos = torch.stack([top_left, bottom_right], side).flatten(-2)
    sin = torch.stack([-top_right, bottom_left], side).flatten(-2)
    q_result, k_result = torch.empty_like(q), None if k is None else torch.empty_like(k)
    q = _tokens_first(q, matrices)
    q_out = _tokens_first(q_result, matrices)
    k, k_out = (q[:, :, :0] if each is None else _tokens_first(each, matrices) for each in (k, k_result))
    rotary_into(q, k, q_weight, k_weight, cos, sin, eps, interleaved, q_out, k_out)
    return q_result if k_result is None else (q_result, k_result)


def _rule(call: Call) -> ValidationResult:
    q, k, matrices, q_weight, k_weight, _ = _operands(call)
    if backends.with_kernels(q.device) != "triton":
        return ValidationResult.fail("freqs_cis", "must be on a GPU: onepass has no CPU kernel for RoPE")
    B, T, _, D = _tokens_first(q, matrices).shape
    if not q.numel() or D % 2 or D > MAX_HEAD or call.get("rot_dim", 0) not in (0, D):
        return ValidationResult.fail("freqs_cis", f"must rotate whole heads, of an even size up to {MAX_HEAD}")
    wanted = (T, 1, D // 2, 2, 2)
    if (
        len(matrices) not in (1, B)
        or _tokens_first(matrices, matrices).shape[1:] != wanted
        or matrices.device != q.device
    ):
        return ValidationResult.fail("freqs_cis", f"must be on {q.device}, and be shared by all heads of a token")
    for heads in (q,) if k is None else (q, k):
        # Under torch.compile, the library promises a result with the strides of `empty_like`.
        result = _tokens_first(torch.empty_like(heads, device="meta"), matrices)
        if not result.is_contiguous() or (*result.shape[:2], result.shape[3]) != (B, T, D) or heads.device != q.device:
            return ValidationResult.fail("freqs_cis", "needs the heads of a token to lie together in memory")
    if any(each is not None and (each.shape != (D,) or each.device != q.device) for each in (q_weight, k_weight)):
        return ValidationResult.fail("freqs_cis", f"needs norm weights of shape ({D},) on {q.device}")
    return ValidationResult.ok()


_PARAMETERS = {
    "apply_rope{}": {"xq": _HEADS, "xk": _HEADS},
    "apply_rope{}1": {"x": _HEADS},
    "rms_rope{}": {"q": _HEADS, "k": _HEADS, "q_scale": FLOAT, "k_scale": FLOAT},
    "rms_rope{}1": {"x": _HEADS, "scale": FLOAT},
}
SERVED = {
    name.format(pairing): Served(partial(_rotate, not pairing), parameters | {"freqs_cis": _MATRICES}, _rule)
    for name, parameters in _PARAMETERS.items()
    for pairing in ("", "_split_half")
}
