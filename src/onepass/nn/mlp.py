"""A transformer's whole MLP in three kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module

from onepass.activation import geglu, gelu, gelu_tanh, swiglu
from onepass.activation.constants import GATED
from onepass.nn import fused
from onepass.nn.linear import QuantLinear, weight_of
from onepass.nn.swapping import is_observed
from onepass.norm import layer_norm, rms_norm
from onepass.runtime import checks
from onepass.runtime.gradients import wants_grad
from onepass.runtime.layout import compute_type

_UNFUSED: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": gelu_tanh,
    "gelu": gelu,
    "silu": torch.nn.functional.silu,
    "geglu": lambda both: geglu(*both.chunk(2, -1)),
    "swiglu": lambda both: swiglu(*both.chunk(2, -1)),
}


def _stacked(gate: Module, up: Module) -> Module:
    first, second, biases = weight_of(gate), weight_of(up), [getattr(layer, "bias", None) for layer in (gate, up)]
    if first is None or second is None or first.shape != second.shape:
        raise ValueError(f"gate and up must be 16- or 32-bit linear layers of one shape, got {gate} and {up}")
    both, zeros = torch.nn.Linear(1, 1, bias=False, device="meta"), first.new_zeros(len(first))
    both.weight = torch.nn.Parameter(torch.cat([first, second]))
    if any(bias is not None for bias in biases):
        both.bias = torch.nn.Parameter(torch.cat([zeros if bias is None else bias for bias in biases]))
    return both


class QuantMLP(Module):
    """`input + down(activation(up(norm(input))))`, from an `nn.LayerNorm` or `nn.RMSNorm` and two linear layers.

    For "geglu" and "swiglu", give a `gate` too, or an `up` that holds gate rows and then up rows. Layers that are
    `QuantLinear` already are kept. With gradients, adapters or hooks, the steps run one by one.
    """

    __module__ = "onepass.nn"

    def __init__(
        self,
        norm: Module,
        up: Module,
        down: Module,
        dtype: torch.dtype | str = torch.float8_e4m3fn,
        *,
        activation: str = "gelu_tanh",
        gate: Module | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(norm, (torch.nn.LayerNorm, torch.nn.RMSNorm)) or len(norm.normalized_shape) != 1:
            raise TypeError(f"norm must be an nn.LayerNorm or nn.RMSNorm over one dimension, got {norm}")
        if activation not in (allowed := tuple(_UNFUSED if gate is None else GATED)):
            raise ValueError(f"activation must be one of {allowed}{' beside a gate' * bool(gate)}, got {activation!r}")
        up = up if gate is None else _stacked(gate, up)
        self.norm, self.activation = norm, activation
        self.up = up if isinstance(up, QuantLinear) else QuantLinear(up, dtype)
        # The hidden values get a scale for each 128, which confines an outlier as a rotation would spread it.
        self.down = down if isinstance(down, QuantLinear) else QuantLinear(down, dtype, rotation=None)
        (D,), H = norm.normalized_shape, self.down.in_features
        wanted = (H * (2 if activation in GATED else 1), D), (D, H)
        got = tuple((layer.out_features, layer.in_features) for layer in (self.up, self.down))
        if got != wanted:
            raise checks.ShapeError(f"up and down must have weights of shapes {wanted}, got {got}")

    def forward(self, input: Tensor) -> Tensor:
        norm, centre = self.norm, isinstance(self.norm, torch.nn.LayerNorm)
        checks.tensor("input", input, checks.FLOATS if norm.weight is None else checks.alike(norm.weight.dtype))
        checks.same_device("input", input, "the weights", self.up.codes)
        if input.shape[-1:] != tuple(norm.normalized_shape):
            raise checks.ShapeError(f"input must have shape (..., {self.up.in_features}), got {tuple(input.shape)}")
        eps = torch.finfo(compute_type(input.dtype)).eps if norm.eps is None else norm.eps
        form = fused.Norm(norm.weight, getattr(norm, "bias", None), eps, centre)
        training = wants_grad(input, form.weight, form.bias, self.up.bias, self.down.bias)
        activate = _UNFUSED[self.activation]
        if not training and fused.fusable(self.up) and fused.fusable(self.down) and not is_observed(norm):
            a = fused.normed(self.up, input, form).values
            hidden = fused.hidden(a, [self.up], self.activation, activate, self.down)
            return self.down._gemm(hidden, residual=input, out_dtype=input.dtype)
        if is_observed(norm):
            normed = norm(input)
        elif centre:
            normed = layer_norm(input, norm.normalized_shape, form.weight, form.bias, eps)
        else:
            normed = rms_norm(input, norm.normalized_shape, form.weight, eps)
        return input + self.down(activate(self.up(normed)))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
