"""A norm with no weights of its own, and then `* (1 + scale) + shift`."""

import torch
from comfy_kitchen.constraints import MinDims, ParamConstraint, ValidationResult
from torch import Tensor

from onepass import ada_layer_norm
from onepass.integrations._kitchen.served import FLOAT, Call, Served
from onepass.norm import operators, validate
from onepass.norm.constants import MAX_WIDTH
from onepass.runtime.call_cache import CallCache

_uncentred = CallCache(operators.norm, lambda *args: validate.for_modulated(*args)._replace(centre=False)).call


def _lined_up(value: Tensor, x: Tensor) -> Tensor:
    """The library broadcasts from the right, where onepass would take (T, N) for one row for each sample."""
    return value if value.dim() in (1, x.dim()) else value[(None,) * (x.dim() - value.dim())]


def _adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    return ada_layer_norm(x, _lined_up(scale, x), _lined_up(shift, x), eps)


def _rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    out, _, _, _ = _uncentred((x, _lined_up(scale, x), _lined_up(shift, x), None, None), (eps, None))
    return out


def _rule(call: Call) -> ValidationResult:
    x = call["x"]
    # Under torch.compile, the library promises a result with the dtype and the strides of `x`.
    if not x.is_contiguous() or not 0 < x.shape[-1] <= MAX_WIDTH or torch.is_autocast_enabled(x.device.type):
        return ValidationResult.fail("x", f"must be contiguous, with rows of 1 to {MAX_WIDTH}, and outside autocast")
    for name in "scale", "shift":
        value = call[name]
        fits = all(size in (1, full) for size, full in zip(reversed(value.shape), reversed(x.shape), strict=False))
        if not fits or value.dim() > x.dim() or value.shape[-1:] != x.shape[-1:]:
            return ValidationResult.fail(name, f"must be rows of {x.shape[-1]} that broadcast to {tuple(x.shape)}")
        if (value.dtype, value.device) != (x.dtype, x.device):
            return ValidationResult.fail(name, "must have the dtype and the device of x")
    return ValidationResult.ok()


_PARAMETERS = {"x": ParamConstraint(FLOAT.dtypes, shape_rules=(MinDims(1),)), "scale": FLOAT, "shift": FLOAT}
SERVED = {"adaln": Served(_adaln, _PARAMETERS, _rule), "rms_adaln": Served(_rms_adaln, _PARAMETERS, _rule)}
