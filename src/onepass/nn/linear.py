"""The 8-bit linear layer, and the low-rank adapters that ride on it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, Parameter

from onepass.gemm.dynamic import dynamic_linear
from onepass.gemm.ops import scaled_linear, with_low_rank
from onepass.nn.transposed import input_gradient
from onepass.nn.weight import LayerWeight, frozen, requantize
from onepass.quant import Quantized, dequantize, quantize
from onepass.quant.constants import STRIP_PER, Per, group_of
from onepass.quant.formats import CODE_TYPES, Format, format_of
from onepass.quant.ops import _dequantize
from onepass.quant.quantized import checked_group, unchecked
from onepass.runtime import checks
from onepass.runtime.compat import modules
from onepass.runtime.compat.modules import member, members
from onepass.runtime.gradients import wants_grad

Input = Tensor | Quantized
InputScaling = str | float | Tensor | None
_SAME_SIZE = {1: torch.int8, 4: torch.int32}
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


def _check(input: Input, weight: Quantized) -> None:
    if not isinstance(input, Quantized):
        checks.tensor("input", input)
    elif input.format.family != weight.format.family:
        wanted, got = weight.format.family, input.format.storage
        raise checks.DtypeError(f"input must have {wanted} codes, as the layer has, got {got}")
    elif input.rotation != weight.rotation:
        raise ValueError(f"input must have the rotation of the layer, {weight.rotation}, got {input.rotation}")
    if input.shape[-1:] != weight.shape[-1:]:
        raise checks.ShapeError(f"input must have shape (..., {weight.shape[-1]}), got {tuple(input.shape)}")
    checks.same_device("input", input.codes if isinstance(input, Quantized) else input, "the layer", weight.codes)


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
        ctx.save_for_backward(low, up, member(layer, "codes"), member(layer, "scale"))
        ctx.per, ctx.rotation = layer.per, layer.rotation
        ctx.in_8_bits = layer.quantize_grad and not torch.compiler.is_compiling()
        return layer._with_update(input, None if low is None or up is None else LowRank(low, up))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        low, up, codes, scale = ctx.saved_tensors
        of_input, of_bias, of_low, of_up, _ = ctx.needs_input_grad
        rows, d_input = grad.reshape(-1, grad.shape[-1]), None
        if of_input and ctx.in_8_bits:
            weight = unchecked(codes.detach(), scale, ctx.per, grad.dtype, ctx.rotation)
            d_input = input_gradient(grad, weight, usual_rotation(grad.shape[-1]) if weight.format.integer else None)
        elif of_input:  # by the operator, as Dynamo forbids a backward to make `dequantize`'s checks
            d_input = grad @ _dequantize(codes.detach(), scale, grad.dtype, group_of(ctx.per), ctx.rotation or 1)
        d_low = grad @ up if of_low else None
        d_up = rows.T @ low.reshape(-1, low.shape[-1]) if of_up else None
        return d_input, rows.sum(0) if of_bias else None, d_low, d_up, None


class QuantLinear(torch.nn.Linear):
    """`linear`, an `nn.Linear` or transformers' `Conv1D`, with its weight as 8-bit `codes` and a float32 `scale`.

    `inputs` is "row" to quantise each token under a scale of its own, a positive number to use that scale for all, or
    None to leave them in 16 bits. By default INT8 is rotated, wherever inputs are quantised by row.
    """

    __module__ = "onepass.nn"
    _is_hf_initialized = True  # or transformers would give it a new bias after loading
    _was_conv1d = False
    quantize_grad = False  # whether the input's gradient is an 8-bit GEMM too, from a second copy of the weight
    codes: Tensor
    scale: Tensor
    input_scale: Tensor | None
    adapters: Any

    def __init__(
        self,
        linear: Module,
        dtype: torch.dtype = torch.float8_e4m3fn,
        *,
        per: Per = "row",
        inputs: InputScaling = "row",
        rotation: int | str | None = "auto",
    ) -> None:
        Module.__init__(self)
        if (weight := weight_of(linear)) is None:
            raise TypeError(f"linear must be an nn.Linear or transformers' Conv1D, got {type(linear).__name__}")
        checks.dtype("dtype", dtype, CODE_TYPES)
        if rotation == "auto":
            rotation = usual_rotation(weight.shape[1]) if format_of(dtype).integer and _by_row(inputs) else None
        self._hold(quantize(weight.detach(), dtype, per, rotation=rotation), linear.bias, inputs)  # type: ignore[arg-type]
        self._was_conv1d = not isinstance(linear, torch.nn.Linear)
        self.train(linear.training)

    @classmethod
    def from_quantized(cls, weight: Quantized, bias: Tensor | None = None, *, inputs: InputScaling = "row") -> Self:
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
        if inputs is None and weight.rotation:
            raise ValueError(f"rotation must be None when inputs are left in 16 bits, got {weight.rotation}")
        self.out_features, self.in_features = weight.shape
        self.per, self.rotation, self._dtype = weight.per, weight.rotation, weight.dtype
        self.register_parameter("bias", bias if bias is None or isinstance(bias, Parameter) else Parameter(bias, False))
        self.codes = weight.codes.contiguous()
        # As a parameter, a float32 scale could be taken for the model's type. It is small, so need not be offloaded.
        self.register_buffer("scale", weight.scale.contiguous())
        self.register_buffer("input_scale", _stored_scale(inputs, weight.device))
        self.inputs = inputs if self.input_scale is None else "stored"
        self.adapters = ModuleDict()

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """A `Quantized` that is also the tensor of its values: a read dequantises, and a write quantises again."""
        return self._quantized() if torch.compiler.is_compiling() else LayerWeight(self._quantized())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "codes" and value.dtype in checks.FLOATS and not self._format().integer:
            value = value.to(self.codes.dtype)  # FSDP's mixed precision has widened them, which lost nothing
        if name != "weight":
            super().__setattr__(name, frozen(value) if name == "codes" else value)
        elif not (isinstance(value, LayerWeight) and value.codes.is_set_to(self.codes)):  # as after `weight += update`
            checks.tensor("weight", value)
            requantize(self._quantized(), value)

    def _quantized(self) -> Quantized:
        codes, scale = _operand(member(self, "codes")), member(self, "scale")
        return unchecked(codes, scale, self.per, self._dtype, self.rotation)

    def _columns(self, start: int, length: int) -> Quantized:
        """`weight.narrow(1, start, length)` without its checks, for scales by row or tensor and whole rotations."""
        codes, packing = member(self, "codes"), self._format().packing
        part = codes.narrow(1, start // packing, length // packing)
        return unchecked(part, member(self, "scale"), self.per, self._dtype, self.rotation)

    def _format(self) -> Format:
        return format_of(member(self, "codes").dtype)

    def _scaling(self) -> str | None:
        """`inputs` as it is now: `input_scale` may have been assigned or removed since the layer was made."""
        return None if self.inputs is None else "row" if member(self, "input_scale") is None else "stored"

    def _encoded(self, input: Input) -> Input:
        if isinstance(input, Quantized):
            return input
        if self.inputs is None:
            return input if input.dtype.itemsize == 2 else input.bfloat16()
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
        if isinstance(input, Quantized) or self.inputs is None or buffers["input_scale"] is not None:
            return scaled_linear(
                self._encoded(input),
                unchecked(codes, buffers["scale"], self.per, self._dtype, self.rotation),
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
        bias, by_row = member(self, "bias"), self.inputs is not None and buffers["input_scale"] is None
        if not by_row or modules.children(children["adapters"]) or type(input) is not Tensor or wants_grad(input, bias):
            return self._adapted(input)
        tensors = input, _operand(parameters["codes"]), buffers["scale"], bias, None, None
        result, _, _, _ = dynamic_linear(tensors, (self.per, self.rotation, None, result_type(input), None))
        return result

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, {self.codes.dtype}, per={self.per!r}, inputs={self._scaling()!r}, rotation={self.rotation}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts pass integers by, so codes and scales go through as those."""
        exact = self.codes, self.scale, self.input_scale

        def converted(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in exact):
                return fn(tensor)
            bits = tensor.view(_SAME_SIZE[tensor.dtype.itemsize])
            moved = fn(bits)
            moved = moved if moved.dtype == bits.dtype else bits.to(moved.device)  # `.type()` casts integers too
            return tensor if moved is bits and not isinstance(tensor, Parameter) else moved.view(tensor.dtype)

        dtype = fn(self.scale.new_empty(0, dtype=self._dtype)).dtype
        super()._apply(converted, recurse)
        self.codes = self.codes  # a move to or from the meta device makes a plain parameter
        self._dtype = dtype if dtype in checks.FLOATS else self._dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        """The codes are pickled among the buffers, as bytes: `pickle` cannot read FP8 tensors back."""
        state = super().__getstate__()
        parameters = {name: value for name, value in state[modules.PICKLED.parameters].items() if name != "codes"}
        buffers = {**state[modules.PICKLED.buffers], "codes": self.codes.view(torch.int8)}
        tables = {modules.PICKLED.parameters: parameters, modules.PICKLED.buffers: buffers}
        return {**state, **tables, "_code_type": self.codes.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).pop("_joint", None)  # which release 0.1.0 wrote
        if "bias" in vars(self):  # where that release kept a missing one
            self.register_parameter("bias", vars(self).pop("bias"))
        self.codes = self.codes.view(vars(self).pop("_code_type"))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.rotation:
            destination[prefix + "rotation"] = torch.tensor(self.rotation, device="cpu")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Copying would turn codes of one kind into another's without a word. A float `weight` is quantised."""
        codes, rotation = state_dict.get(prefix + "codes"), state_dict.pop(prefix + "rotation", None)
        weight = state_dict.pop(prefix + "weight", None)  # beside codes, it is what `save_pretrained` notes of them
        if isinstance(codes, Tensor):
            rotation = None if rotation is None else int(rotation)
            if (codes.dtype, rotation) != (self.codes.dtype, self.rotation):
                wanted = f"{self.codes.dtype} with rotation {self.rotation}"
                errors.append(f"{prefix}codes must be {wanted}, got {codes.dtype} and {rotation}")
                return
        elif isinstance(weight, Tensor):
            if weight.dtype not in checks.FLOATS or weight.dim() != 2:
                errors.append(f"{prefix}weight must be a float matrix, got {weight.dtype} {tuple(weight.shape)}")
                return
            weight = weight.detach().T if self._was_conv1d else weight.detach()
            new = quantize(weight, self.codes.dtype, self.per, rotation=self.rotation)
            state_dict[prefix + "codes"], state_dict[prefix + "scale"] = new.codes.contiguous(), new.scale
        for key in prefix + "scale", prefix + "input_scale":
            if isinstance(state_dict.get(key), Tensor):
                state_dict[key] = state_dict[key].float()  # `assign=True` would keep another dtype
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)
        self.codes = self.codes  # which PyTorch may have swapped for a plain parameter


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
