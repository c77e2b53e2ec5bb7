"""The quantised linear layer, and the low-rank adapters that ride on it."""

from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, Parameter

from onepass.gemm.dynamic import dynamic_linear
from onepass.gemm.ops import scaled_linear, with_low_rank
from onepass.nn.holder import CodesHolder
from onepass.nn.transposed import input_gradient
from onepass.nn.weight import LayerWeight, requantize
from onepass.quant import Quantized, dequantize, quantize
from onepass.quant.constants import STRIP_PER, Per
from onepass.quant.formats import CODE_TYPES, format_of
from onepass.quant.ops import values_of
from onepass.quant.quantized import assembled, checked_group, unchecked
from onepass.runtime import checks
from onepass.runtime.compat import modules
from onepass.runtime.compat.modules import member, members
from onepass.runtime.gradients import wants_grad

Input = Tensor | Quantized
InputScaling = str | float | Tensor | None
MANY_ROWS = 1024  # from which 8-bit inputs repay rounding a packed weight to 8 bits for each call
_16_BITS = (torch.bfloat16, torch.float16)
_compiling = torch.compiler.is_compiling


def _operand(codes: Tensor) -> Tensor:
    """A compiler wants a plain tensor, which takes a microsecond to make."""
    return codes.detach() if _compiling() else codes


def is_linear(layer: object) -> bool:
    """An `nn.Linear` or transformers' `Conv1D` in floats. Reading the weight would run a parametrization."""
    if isinstance(layer, torch.nn.Linear):
        return not isinstance(layer, QuantLinear)
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def weight_of(layer: Any) -> Tensor | None:
    """The (N, K) weight of a linear layer in floats. A `Conv1D` stores it transposed."""
    if not is_linear(layer):
        return None
    return layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T


def usual_rotation(K: int) -> int | None:
    """Groups of 64 cost next to nothing. Those of 256 add a quarter to quantising, and were no more exact on GPT-2."""
    return next((size for size in (64, 16, 4) if K % size == 0), None)


def rotation_for(K: int, dtype: torch.dtype | str, inputs: InputScaling, rotation: int | str | None) -> Any:
    """With "auto" settled."""
    if not isinstance(dtype, str):
        checks.dtype("dtype", dtype, CODE_TYPES)
    if rotation != "auto":
        return rotation
    by_row = isinstance(inputs, str) and inputs in ("row", "auto")
    return usual_rotation(K) if by_row and not isinstance(dtype, str) and format_of(dtype).integer else None


def usual_inputs(inputs: Any, weight: Quantized) -> Any:
    """With "auto" settled."""
    return (None if weight.format.group else "row") if isinstance(inputs, str) and inputs == "auto" else inputs


def _check(input: Input, weight: Quantized) -> None:
    if not isinstance(input, Quantized):
        checks.tensor("input", input)
    elif weight.format.group:
        pass  # it takes the format and the rotation of the input
    elif input.format.family != weight.format.family:
        wanted, got = weight.format.family, input.format.storage
        raise checks.DtypeError(f"input must have {wanted} codes, as the layer has, got {got}")
    elif input.rotation != weight.rotation:
        raise ValueError(f"input must have the rotation of the layer, {weight.rotation}, got {input.rotation}")
    if input.shape[-1:] != weight.shape[-1:]:
        raise checks.ShapeError(f"input must have shape (..., {weight.shape[-1]}), got {tuple(input.shape)}")
    checks.same_device("input", input.codes if isinstance(input, Quantized) else input, "the layer", weight.codes)


def _is_ready(input: Tensor, K: int, codes: Tensor) -> bool:
    """Whether it can go to the GEMM as it is. `_check` takes several times as long."""
    dense = input.layout == torch.strided and not input.is_nested
    return dense and input.dtype in _16_BITS and input.shape[-1:] == (K,) and input.device == codes.device


class Adapter(Module):
    """Adds `input @ down.T @ up.T * scaling * strength`."""

    def __init__(self, down: Tensor, up: Tensor, scaling: float = 1.0, strength: float = 1.0) -> None:
        super().__init__()
        self.down, self.up, self.scaling, self.strength = Parameter(down), Parameter(up), scaling, strength


class LowRank(NamedTuple):
    """An update of `low @ up.T` to a layer's result."""

    low: Tensor
    up: Tensor


class _StraightThrough(torch.autograd.Function):
    """The gradient is that of the GEMM with the dequantised weight, as if the input were not rounded."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, bias: Tensor | None, low: Tensor | None, up: Tensor | None, layer: "QuantLinear"
    ) -> Tensor:
        ctx.names, ctx.per, ctx.rotation = ("codes", "scale", *layer._optional), layer.per, layer.rotation
        ctx.save_for_backward(low, up, *[member(layer, name) for name in ctx.names])
        ctx.in_8_bits = layer.quantize_grad and not torch.compiler.is_compiling()
        return layer._with_update(input, None if low is None or up is None else LowRank(low, up))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        low, up, codes, *others = ctx.saved_tensors
        weight = assembled(
            dict(zip(ctx.names, [codes.detach(), *others], strict=True)), ctx.per, grad.dtype, ctx.rotation
        )
        of_input, of_bias, of_low, of_up, _ = ctx.needs_input_grad
        rows, d_input = grad.reshape(-1, grad.shape[-1]), None
        if of_input and ctx.in_8_bits:
            rotation = usual_rotation(grad.shape[-1]) if weight.format.input_format.integer else None
            d_input = input_gradient(grad, weight, rotation)
        elif of_input:
            d_input = grad @ values_of(weight, grad.dtype)
        d_low = grad @ up if of_low else None
        d_up = rows.T @ low.reshape(-1, low.shape[-1]) if of_up else None
        return d_input, rows.sum(0) if of_bias else None, d_low, d_up, None


class QuantLinear(CodesHolder, torch.nn.Linear):
    """`linear`, an `nn.Linear` or transformers' `Conv1D`, with its weight as `codes` and a `scale`.

    `inputs` is "row" to quantise each token under a scale of its own, a positive number to use that scale for all, or
    None to leave them in 16 bits. By default INT8 is rotated, wherever inputs are quantised by row.

    `dtype`, `per` and `zero_point` are as for `quantize`. By default `inputs` is "row" for the 8-bit types and None for
    the packed formats, which with "row" take rotated INT8 in calls of 1,024 rows or more.
    """

    __module__ = "onepass.nn"
    _was_conv1d = False
    quantize_grad = False  # whether the input's gradient is an 8-bit GEMM too, from a second copy of the weight
    input_scale: Tensor | None
    adapters: Any

    def __init__(
        self,
        linear: Module,
        dtype: torch.dtype | str = torch.float8_e4m3fn,
        *,
        per: Per | None = None,
        inputs: InputScaling = "auto",
        rotation: int | str | None = "auto",
        zero_point: bool | None = None,
    ) -> None:
        Module.__init__(self)
        if (weight := weight_of(linear)) is None:
            raise TypeError(f"linear must be an nn.Linear or transformers' Conv1D, got {type(linear).__name__}")
        size = rotation_for(weight.shape[1], dtype, inputs, rotation)
        bias: Any = linear.bias
        self._hold(quantize(weight.detach(), dtype, per, rotation=size, zero_point=zero_point), bias, inputs)
        self._was_conv1d = not isinstance(linear, torch.nn.Linear)
        self.train(linear.training)

    @classmethod
    def from_quantized(cls, weight: Quantized, bias: Tensor | None = None, *, inputs: InputScaling = "auto") -> Self:
        """A layer around codes that already exist. Nothing is copied, unless they are not contiguous."""
        layer = cls.__new__(cls)
        Module.__init__(layer)
        layer._hold(weight, bias, inputs)
        return layer

    def _hold(self, weight: Quantized, bias: Tensor | None, inputs: InputScaling) -> None:
        checked_group("weight", weight)
        if len(weight.shape) != 2:
            raise checks.ShapeError(f"weight must have shape (N, K), got {tuple(weight.shape)}")
        if bias is not None:
            checks.companion("bias", bias, checks.FLOATS, weight.shape[:1], "weight", weight.codes)
        inputs = usual_inputs(inputs, weight)
        if weight.format.group and not (inputs is None or _by_row(inputs)):
            raise ValueError(f'inputs must be "row" or None for {weight.format.label}, got {inputs!r}')
        if inputs is None and weight.rotation:
            raise ValueError(f"rotation must be None when inputs are left in 16 bits, got {weight.rotation}")
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", bias if bias is None or isinstance(bias, Parameter) else Parameter(bias, False))
        self._store(weight)
        self.register_buffer("input_scale", _stored_scale(inputs, weight.device))
        self.inputs = inputs if self.input_scale is None else "stored"
        self.adapters = ModuleDict()

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """A `Quantized` that is also the tensor of its values: a read dequantises, and a write quantises again."""
        return self._quantized() if torch.compiler.is_compiling() else LayerWeight(self._quantized())

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, LayerWeight) and value.codes.is_set_to(self.codes)):  # as after `weight += update`
            checks.tensor("weight", value)
            requantize(self._quantized(), value)

    def _columns(self, start: int, length: int) -> Quantized:
        """`weight.narrow(1, start, length)` without its checks, for scales by row or tensor and whole rotations."""
        codes, packing = member(self, "codes"), self._format().packing
        part = codes.narrow(1, start // packing, length // packing)
        return unchecked(part, member(self, "scale"), self.per, self._dtype, self.rotation)

    def _scaling(self) -> str | None:
        """`inputs` as it is now: `input_scale` may have been assigned or removed since the layer was made."""
        return None if self.inputs is None else "row" if member(self, "input_scale") is None else "stored"

    def _encoded(self, input: Input) -> Input:
        if isinstance(input, Quantized):
            return input
        if self.inputs is None or (self._packing and input.numel() < MANY_ROWS * self.in_features):
            return input if input.dtype.itemsize == 2 else input.bfloat16()
        if self._packing:
            return quantize(input, torch.int8, rotation=usual_rotation(self.in_features))
        dtype, scale = self._format().input_format.storage, member(self, "input_scale")
        return quantize(input, dtype, "row" if scale is None else "tensor", scale, rotation=self.rotation)

    def _gemm(
        self,
        input: Input,
        out_dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        gate: Tensor | None = None,
        residual: Tensor | None = None,
        quantize_to: torch.dtype | None = None,
    ) -> Any:
        """With `scaled_linear`'s epilogue, but no adapters and no gradient."""
        parameters, buffers, _ = members(self)
        dtype, codes, bias = out_dtype or result_type(input), _operand(parameters["codes"]), member(self, "bias")
        if isinstance(input, Quantized) or self.inputs is None or self._packing or buffers["input_scale"] is not None:
            return scaled_linear(
                self._encoded(input),
                self._quantized(),
                bias,
                activation=activation,
                gate=gate,
                residual=residual,
                out_dtype=dtype,
                quantize_to=quantize_to,
            )
        tensors = input, codes, buffers["scale"], bias, gate, residual
        result, scale, _, _ = dynamic_linear(tensors, (self.per, self.rotation, activation, dtype, quantize_to))
        return result if quantize_to is None else unchecked(result, scale, STRIP_PER, dtype)

    def _own_updates(self, input: Input) -> list[LowRank]:
        adapters = [adapter for adapter in member(self, "adapters").values() if adapter.strength]
        values = dequantize(input) if adapters and isinstance(input, Quantized) else input
        return [low_rank(values, each.down, each.up, each.scaling * each.strength) for each in adapters]

    def _with_update(self, input: Input, update: LowRank | None) -> Tensor:
        if update is None:
            return self._gemm(input)
        return with_low_rank(self._encoded(input), self._quantized(), member(self, "bias"), update.low, update.up)

    def _adapted(self, input: Input, *others: LowRank) -> Tensor:
        """The layer's result, with the updates of its own adapters and `others` added in the GEMM's epilogue."""
        _check(input, self._quantized())
        updates, bias = [*self._own_updates(input), *others], member(self, "bias")
        if len(updates) > 1:
            lows, ups = zip(*updates, strict=True)
            updates = [LowRank(torch.cat(lows, -1), torch.cat(ups, -1))]
        update = updates[0] if updates else None
        low, up = (None, None) if update is None else update
        if wants_grad(input if isinstance(input, Tensor) else None, bias, low, up):
            return _StraightThrough.apply(input, bias, low, up, self)
        return self._with_update(input, update)

    def forward(self, input: Input) -> Tensor:
        """`input` may already be `Quantized`, with this layer's rotation, so that several layers can share it."""
        parameters, buffers, children = members(self)
        bias = member(self, "bias")
        if modules.children(children["adapters"]) or type(input) is not Tensor or wants_grad(input, bias):
            return self._adapted(input)
        if self.inputs is None and _is_ready(input, self.in_features, parameters["codes"]):
            return cast(Tensor, scaled_linear(input, self._quantized(), bias, out_dtype=result_type(input)))
        if self.inputs is None or buffers["input_scale"] is not None or self._packing:
            return self._adapted(input)
        tensors = input, _operand(parameters["codes"]), buffers["scale"], bias, None, None
        result, _, _, _ = dynamic_linear(tensors, (self.per, self.rotation, None, result_type(input), None))
        return result

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        settings = f"per={self.per!r}, inputs={self._scaling()!r}, rotation={self.rotation}"
        return f"{sizes}, {self._packing or self.codes.dtype}, {settings}"

    def _from_floats(self, weight: Tensor) -> dict[str, Tensor]:
        return super()._from_floats(weight.T if self._was_conv1d else weight)


def low_rank(input: Any, down: Tensor, up: Tensor, factor: float) -> LowRank:
    """The update `input @ down.T @ up.T * factor`, in the dtype of a layer's result."""
    dtype = result_type(input)
    rows, down = input.to(dtype).reshape(-1, input.shape[-1]), down.to(dtype).T
    low = rows @ down if factor == 1 else torch.addmm(down[0], rows, down, beta=0, alpha=factor)
    return LowRank(low.view(*input.shape[:-1], low.shape[1]), up.to(dtype))


def result_type(input: Input) -> torch.dtype:
    """That of `nn.Linear`, under autocast too."""
    tensor = input.codes if isinstance(input, Quantized) else input
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type  # which is slow to make
    lowered = kind != "meta" and torch.is_autocast_enabled(kind) and input.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if lowered else input.dtype


def _by_row(inputs: InputScaling) -> bool:
    return isinstance(inputs, str) and inputs == "row"


def _stored_scale(inputs: InputScaling, device: torch.device) -> Tensor | None:
    if inputs is None or _by_row(inputs):
        return None
    if isinstance(inputs, (float, int, Tensor)) and not isinstance(inputs, bool):
        scale = torch.as_tensor(inputs, device=None if isinstance(inputs, Tensor) else "cpu").detach().float()
        if scale.numel() == 1 and (scale.is_meta or 0 < scale.item() < torch.inf):
            return scale.reshape(()).to(device, copy=True)
    raise ValueError(f'inputs must be "row", one positive scale or None, got {inputs!r}')
