"""The kernels as swapped modules call them. Each gives None for tensors that only the module's own code takes."""

from typing import Any

import torch
from torch import Tensor

from onepass.activation.ops import _activation
from onepass.models.formulas import Norm
from onepass.models.trace import PLAIN
from onepass.norm import operators, validate
from onepass.norm.arguments import NormArgs
from onepass.runtime import checks
from onepass.runtime.call_cache import CallCache

_REFUSALS = (checks.ShapeError, checks.DtypeError)


def _typed(args: NormArgs, dtype: torch.dtype) -> NormArgs:
    """The operator's arguments, with another type for its result."""
    if torch.float64 in (args.input.dtype, dtype):  # the kernels do not mix it with others
        checks.dtype("the result", dtype, (args.input.dtype,))
    return args._replace(dtype=dtype)


def _for_norm(*given: Any) -> NormArgs:
    *args, dtype = given
    return _typed(validate.for_norm(*args), dtype)


def _for_modulated(x: Tensor, scale: Tensor, shift: Tensor, *rest: Any) -> NormArgs:
    _, _, shape, eps, dtype = rest
    if not x.dim() == scale.dim() == shift.dim() or x.shape[-1:] != shape:  # others broadcast from the other end
        raise checks.ShapeError(f"scale and shift must have the dimensions of the input, which must end in {shape}")
    dtype = torch.promote_types(dtype, torch.promote_types(scale.dtype, shift.dtype))
    return _typed(validate.for_modulated(x, scale, shift, None, None, eps, None), dtype)


_norm, _modulated = (CallCache(operators.norm, check).call for check in (_for_norm, _for_modulated))


def _dense(x: Any) -> bool:
    return type(x) in PLAIN and not x.is_nested and x.layout is torch.strided


def norm(form: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if not _dense(x):
        return None
    if form.builtin != "layer_norm" and not x.is_contiguous():
        # Composed ops keep the order of their input's strides, which a later `view` may rely on.
        order = sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)
        if order != sorted(order):
            if form.builtin or order[-1] != x.dim() - 1:
                return None
            y = norm(form, x.permute(order), weight, bias)
            return y if y is None else y.permute([order.index(dim) for dim in range(x.dim())])
    options = form.shape or x.shape[-1:], form.centre, form.offset, form.eps, None, form.dtype
    try:
        return _norm((x, weight, bias, None, None), options)[0]
    except _REFUSALS:
        return None


def modulated(form: Norm, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor | None:
    if not (_dense(x) and _dense(scale) and _dense(shift)):
        return None
    try:
        return _modulated((x, scale, shift, None, None), (form.shape or x.shape[-1:], form.eps, form.dtype))[0]
    except _REFUSALS:
        return None


def activation(name: str, x: Tensor, *up: Tensor) -> Tensor | None:
    if not _dense(x) or (up and not _dense(up[0])):
        return None
    try:
        return _activation((x, up[0] if up else None), (name, bool(up), None))[0]
    except _REFUSALS:
        return None


def gelu(input: Tensor) -> Tensor:
    """Stands in for `F.gelu` where a layer of PyTorch's holds the function itself."""
    if not torch.jit.is_scripting():
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            result = activation("gelu", input)
            if result is not None:
                return result
    return torch.nn.functional.gelu(input)
