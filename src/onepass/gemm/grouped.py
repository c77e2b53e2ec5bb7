"""The public grouped GEMM: checks and registration."""

from typing import Any

import torch
from torch import Tensor

from onepass.gemm import ops
from onepass.gemm.arguments import GroupedArgs, InputGradientArgs, allocate
from onepass.gemm.packed import packed_linear
from onepass.gemm.validate import check_groups
from onepass.quant.constants import STRIP_PER
from onepass.quant.formats import is_packed
from onepass.quant.quantized import Quantized, unchecked
from onepass.runtime.call_cache import CallCache
from onepass.runtime.operator import Operator

grouped_gemm = Operator(
    "grouped_linear(Tensor a, Tensor? a_scale, Tensor w, Tensor w_scale, Tensor? bias, Tensor? gate, Tensor? residual,"
    " Tensor offsets, int[2] a_group, int[2] w_group, str? activation, ScalarType dtype, bool fast)"
    " -> (Tensor, Tensor?)",
    "onepass.gemm",
    allocate,
    arguments=GroupedArgs,
    cached=True,
)
# Nothing is checked: it takes the operands of a `grouped_linear` that has run.
input_gradient = Operator(
    "grouped_input_gradient(Tensor grad, Tensor w, Tensor w_scale, Tensor? w_zero_point, Tensor? w_global_scale,"
    " Tensor offsets, int[2] w_group, int rotation) -> Tensor",
    "onepass.gemm",
    lambda args: args.grad.new_empty((args.grad.shape[0], args.packed.shape[-1])),
    arguments=InputGradientArgs,
)


def _validate(
    a: Tensor,
    a_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
    offsets: Tensor,
    *options: Any,
) -> GroupedArgs:
    """`options` are those of `ops.validate`."""
    args = ops.validate(a, a_scale, w, w_scale, bias, gate, residual, *options, grouped=True)  # type: ignore[misc]
    check_groups(a, w, offsets)
    settings = args.a_group, args.w_group, args.activation, args.dtype, args.fast
    return GroupedArgs(a, a_scale, w, w_scale, bias, gate, residual, offsets, *settings)


_call = CallCache(grouped_gemm, _validate).call


def grouped_linear(
    a: Quantized | Tensor,
    w: Quantized,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    quantize_to: torch.dtype | None = None,
    accumulate: str = "precise",
) -> Tensor | Quantized:
    """`scaled_linear` of rows `offsets[g]` to `offsets[g + 1]` of `a` (M, K) with `w[g]` and `bias[g]`, for each g.

    `w` is (E, N, K), `bias` is (E, N), and `offsets` is (E + 1,) on their device. Rows in no group give zeros. A GPU is
    never waited for, so only a CPU refuses offsets that fall or pass M. Not differentiable.
    """
    if not isinstance(w, Quantized) or not isinstance(a, (Quantized, Tensor)):
        ops.check_operands(a, w, grouped=True)  # which says what is wrong
    if is_packed(w.codes, w.scale):
        if not isinstance(a, Quantized):
            extras, dtype = (bias, gate, residual, offsets), a.dtype if out_dtype is None else out_dtype
            return packed_linear(a, w, extras, activation, dtype, quantize_to, accumulate, True)
        w = ops.like_input(w, a, grouped=True)
    values, a_scale, scaling = (a.codes, a.scale, (a.per, a.rotation)) if isinstance(a, Quantized) else (a, None, None)
    out_dtype = a.dtype if out_dtype is None else out_dtype
    out, out_scale = _call(
        (values, a_scale, w.codes, w.scale, bias, gate, residual, offsets),
        (scaling, w.per, w.rotation, activation, out_dtype, quantize_to, accumulate),
    )
    return out if quantize_to is None else unchecked(out, out_scale, STRIP_PER, out_dtype)
