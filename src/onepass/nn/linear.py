"""The 8-bit linear layer, and the low-rank adapters that ride on it."""

import traceback
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from onepass.gemm.dynamic import dynamic_linear, input_codes
from onepass.gemm.ops import scaled_linear, with_low_rank
from onepass.quant import Quantized, dequantize, quantize
from onepass.quant.constants import STRIP_PER, Per, group_of
from onepass.quant.formats import CODE_TYPES
from onepass.quant.ops import _dequantize
from onepass.quant.quantized import checked_group, unchecked
from onepass.runtime import checks
from onepass.runtime.operator import wants_grad


def is_linear(layer: Any) -> bool:
    """An `nn.Linear` or transformers' `Conv1D`. The weight is not read, as that would run a parametrization."""
    return isinstance(layer, torch.nn.Linear) or (type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"))


def weight_of(layer: Any) -> Tensor | None:
    """The (N, K) weight of a linear layer. A `Conv1D` stores it transposed."""
    if not is_linear(layer):
        return None
    return layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T


def member(module: Module, name: str) -> Any:
    """`getattr`, five times as quick for what a module has registered. A small call makes many such look-ups."""
    if name in module._buffers:
        return module._buffers[name]
    if name in module._parameters:
        return module._parameters[name]
    return module._modules[name] if name in module._modules else getattr(module, name)


def usual_rotation(K: int) -> int | None:
    """Groups of 64 cost next to nothing. Those of 256 add a quarter to quantising, and were no more exact on GPT-2."""
    return next((size for size in (64, 16, 4) if K % size == 0), None)


def _check(input: Any, codes: Tensor, rotation: int | None) -> None:
    if not isinstance(input, Quantized):
        checks.tensor("input", input)
    elif (input.codes.dtype == torch.int8) != (codes.dtype == torch.int8):
        wanted = "INT8" if codes.dtype == torch.int8 else "FP8"
        raise checks.DtypeError(f"input must have {wanted} codes, as the layer has, got {input.codes.dtype}")
    elif input.rotation != rotation:
        raise ValueError(f"input must have the rotation of the layer, {rotation}, got {input.rotation}")
    if input.shape[-1:] != codes.shape[-1:]:
        raise checks.ShapeError(f"input must have shape (..., {codes.shape[-1]}), got {tuple(input.shape)}")
    checks.same_device("input", input, "the layer", codes)


class Adapter(Module):
    """Adds `input @ down.T @ up.T * scaling * strength`."""

    def __init__(self, down: Tensor, up: Tensor, scaling: float = 1.0, strength: float = 1.0) -> None:
        super().__init__()
        self.down, self.up, self.scaling, self.strength = Parameter(down), Parameter(up), scaling, strength


class _StraightThrough(torch.autograd.Function):
    """The gradient is that of the product with the dequantised weight, as if the input were not rounded."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, bias: Any, low: Any, up: Any, codes: Tensor, scale: Tensor, layer: Any
    ) -> Tensor:
        ctx.save_for_backward(low, up, codes, scale)
        ctx.settings = group_of(layer.per), layer.rotation or 1
        return layer._adapted(input, low, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (low, up, *weight), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.reshape(-1, grad.shape[-1])
        d_input = grad @ _dequantize(*weight, grad.dtype, *ctx.settings) if needs[0] else None
        d_low, d_up = grad @ up if needs[2] else None, rows.T @ low.reshape(-1, low.shape[-1]) if needs[3] else None
        return d_input, rows.sum(0) if needs[1] else None, d_low, d_up, None, None, None


class QuantLinear(Module):
    """`linear`, an `nn.Linear` or transformers' `Conv1D`, with its weight as 8-bit `codes` and a float32 `scale`.

    `inputs` is "row" to quantise each token under a scale of its own, a positive number to use that scale for all, or
    None to leave them in 16 bits. By default INT8 is rotated, wherever inputs are quantised by row.
    """

    __module__ = "onepass.nn"
    codes: Tensor
    scale: Tensor
    input_scale: Tensor | None
    adapters: Any
    _joint: Any = None  # see `fused.join`

    def __init__(
        self, linear: Module, dtype: torch.dtype = torch.float8_e4m3fn, *, per: Per = "row",
        inputs: str | float | Tensor | None = "row", rotation: int | str | None = "auto",
    ) -> None:  # fmt: skip
        super().__init__()
        if (weight := weight_of(linear)) is None:
            raise TypeError(f"linear must be an nn.Linear or transformers' Conv1D, got {type(linear).__name__}")
        checks.dtype("dtype", dtype, CODE_TYPES)
        if rotation == "auto":
            rotation = usual_rotation(weight.shape[1]) if dtype == torch.int8 and _by_row(inputs) else None
        self._hold(quantize(weight.detach(), dtype, per, rotation=rotation), linear.bias, inputs)  # type: ignore[arg-type]
        self.train(linear.training)

    @classmethod
    def from_quantized(
        cls, weight: Quantized, bias: Tensor | None = None, *, inputs: str | float | Tensor | None = "row"
    ) -> Self:
        """A layer around codes that already exist. Nothing is copied, unless they are not contiguous."""
        layer = cls.__new__(cls)
        Module.__init__(layer)
        layer._hold(weight, bias, inputs)
        return layer

    def _hold(self, weight: Quantized, bias: Any, inputs: Any) -> None:
        checked_group("weight", weight)
        if weight.codes.dim() != 2:
            raise checks.ShapeError(f"weight must have shape (N, K), got {tuple(weight.shape)}")
        if bias is not None:
            checks.companion("bias", bias, checks.FLOATS, weight.shape[:1], "weight", weight.codes)
        if inputs is None and weight.rotation:
            raise ValueError(f"rotation must be None when inputs are left in 16 bits, got {weight.rotation}")
        self.out_features, self.in_features = weight.shape
        self.per, self.rotation, self._dtype = weight.per, weight.rotation, weight.dtype
        self.register_buffer("codes", weight.codes.contiguous())
        self.register_buffer("scale", weight.scale.contiguous())
        self.register_buffer("input_scale", _stored_scale(inputs, weight.device))
        self.inputs = inputs if self.input_scale is None else "stored"
        self.bias = bias if bias is None or isinstance(bias, Parameter) else Parameter(bias, requires_grad=False)
        self.adapters = torch.nn.ModuleDict()

    @property
    def weight(self) -> Quantized:
        return unchecked(member(self, "codes"), member(self, "scale"), self.per, self._dtype, self.rotation)

    def _scaling(self) -> str | None:
        """`inputs` as it is now: `input_scale` may have been assigned or removed since the layer was made."""
        return self.inputs and ("row" if self._buffers["input_scale"] is None else "stored")

    def _encoded(self, input: Tensor | Quantized) -> Tensor | Quantized:
        if isinstance(input, Quantized):
            return input
        if self.inputs is None:
            return input if input.dtype.itemsize == 2 else input.bfloat16()
        dtype, scale = input_codes(member(self, "codes")), member(self, "input_scale")
        return quantize(input, dtype, "row" if scale is None else "tensor", scale, rotation=self.rotation)

    def _product(
        self, input: Tensor | Quantized, out_dtype: torch.dtype | None = None, *, activation: str | None = None,
        gate: Tensor | None = None, residual: Tensor | None = None, quantize_to: torch.dtype | None = None,
    ) -> Any:  # fmt: skip
        """With `scaled_linear`'s epilogue, but no adapters and no gradient."""
        dtype, bias = out_dtype or result_type(input), member(self, "bias")
        if isinstance(input, Quantized) or self._scaling() != "row":
            return scaled_linear(
                self._encoded(input), self.weight, bias, activation=activation, gate=gate, residual=residual,
                out_dtype=dtype, quantize_to=quantize_to,
            )  # fmt: skip
        tensors = input, member(self, "codes"), member(self, "scale"), bias, gate, residual
        result, scale, _, _ = dynamic_linear(tensors, (self.per, self.rotation, activation, dtype, quantize_to))
        return result if quantize_to is None else unchecked(result, scale, STRIP_PER, dtype)

    def _factors(self, input: Tensor | Quantized) -> tuple[Any, Any]:
        """What all the adapters add is `low @ up.T`."""
        adapters = [adapter for adapter in member(self, "adapters").values() if adapter.strength]
        if not adapters:
            return None, None
        dtype = result_type(input)
        rows, lows = (
            (dequantize(input) if isinstance(input, Quantized) else input).to(dtype).reshape(-1, self.in_features),
            [],
        )
        for adapter in adapters:
            down, factor = adapter.down.to(dtype).T, adapter.scaling * adapter.strength
            lows.append(rows @ down if factor == 1 else torch.addmm(down[0], rows, down, beta=0, alpha=factor))
        low, up = (torch.cat(each, 1) if each[1:] else each[0] for each in (lows, [a.up.to(dtype) for a in adapters]))
        return low.view(*input.shape[:-1], low.shape[1]), up

    def _adapted(self, input: Tensor | Quantized, low: Tensor | None, up: Any) -> Tensor:
        return (
            self._product(input)
            if low is None
            else with_low_rank(self._encoded(input), self.weight, self.bias, low, up)
        )

    def forward(self, input: Tensor | Quantized) -> Tensor:
        """`input` may already be `Quantized`, with this layer's rotation, so that several layers can share it."""
        bias, simple = member(self, "bias"), self._scaling() == "row" and not member(self, "adapters")._modules
        if simple and type(input) is Tensor and not wants_grad(input, bias):
            return self._product(input)  # which makes the checks, the first time
        _check(input, member(self, "codes"), self.rotation)
        low, up = self._factors(input)
        if wants_grad(input if isinstance(input, Tensor) else None, bias, low, up):
            return _StraightThrough.apply(input, bias, low, up, self.codes, self.scale, self)
        return self._adapted(input, low, up)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, {self.codes.dtype}, per={self.per!r}, inputs={self._scaling()!r}, rotation={self.rotation}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts pass integers by, so codes and scales go through as those."""
        exact = {name: tensor for name, tensor in self._buffers.items() if tensor is not None}
        converted = {}
        for name, tensor in exact.items():
            bits = tensor.view(torch.int8 if tensor.dtype.itemsize == 1 else torch.int32)
            moved = fn(bits)
            moved = moved if moved.dtype == bits.dtype else bits.to(moved.device)  # `.type()` casts integers too
            converted[name] = tensor if moved is bits else moved.view(tensor.dtype)
        dtype = fn(self.scale.new_empty(0, dtype=self._dtype)).dtype
        self._buffers.update(dict.fromkeys(exact))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(converted)
        self._dtype, self._joint = dtype if dtype in checks.FLOATS else self._dtype, None
        return self

    def __getstate__(self) -> dict[str, Any]:
        """`pickle` cannot read FP8 tensors back, so codes travel as bytes."""
        buffers = {**self._buffers, "codes": self.codes.view(torch.int8)}
        return {**super().__getstate__(), "_buffers": buffers, "_joint": None, "_code_type": self.codes.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.codes = self.codes.view(self.__dict__.pop("_code_type"))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if _in_save_pretrained():
            warnings.warn(
                "from_pretrained cannot read what save_pretrained writes for 8-bit layers, and will give them random"
                " weights: use onepass.save_quantized", stacklevel=1,
            )  # fmt: skip
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.rotation:
            destination[prefix + "rotation"] = torch.tensor(self.rotation, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Copying would turn codes of one kind into another's without a word."""
        codes, rotation, errors = state_dict.get(prefix + "codes"), state_dict.pop(prefix + "rotation", None), args[-1]
        if isinstance(codes, Tensor):
            theirs, ours = (codes.dtype, None if rotation is None else int(rotation)), (self.codes.dtype, self.rotation)
            if theirs != ours:
                errors.append(
                    f"{prefix}codes must be {ours[0]} with rotation {ours[1]}, got {theirs[0]} and {theirs[1]}"
                )
                return
        for key in prefix + "scale", prefix + "input_scale":
            if isinstance(state_dict.get(key), Tensor):
                state_dict[key] = state_dict[key].float()  # `assign=True` would keep another dtype
        super()._load_from_state_dict(state_dict, prefix, *args)


def result_type(input: Tensor | Quantized) -> torch.dtype:
    """That of `nn.Linear`, under autocast too."""
    kind = input.device.type
    lowered = kind != "meta" and torch.is_autocast_enabled(kind) and input.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if lowered else input.dtype


def _in_save_pretrained() -> bool:
    """transformers and diffusers have no hook for saving, and only ask for the state dict."""
    savers = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "save_pretrained")
    return any(frame.f_globals["__name__"].startswith(("transformers.", "diffusers.")) for frame in savers)


def _by_row(inputs: Any) -> bool:
    return isinstance(inputs, str) and inputs == "row"


def _stored_scale(inputs: Any, device: torch.device) -> Tensor | None:
    if inputs is None or _by_row(inputs):
        return None
    if isinstance(inputs, (float, int, Tensor)) and not isinstance(inputs, bool):
        scale = torch.as_tensor(inputs, device=None if isinstance(inputs, Tensor) else "cpu").detach().float()
        if scale.numel() == 1 and (scale.is_meta or 0 < scale.item() < torch.inf):
            return scale.reshape(()).to(device, copy=True)
    raise ValueError(f'inputs must be "row", one positive scale or None, got {inputs!r}')
