"""What every module with quantised weights does when it is moved, cast, pickled, saved or loaded."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from onepass.nn.weight import frozen
from onepass.quant.constants import Per
from onepass.quant.formats import PACKED, Format, format_of
from onepass.quant.ops import quantize_like
from onepass.quant.quantized import OPTIONAL, Quantized, unchecked
from onepass.runtime import checks
from onepass.runtime.compat import fsdp, modules

_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class CodesHolder(Module):
    """`codes` is a frozen parameter. Its buffers, such as `scale`, are as exact as the codes, and are never cast."""

    _is_hf_initialized = True  # or transformers would give it a new bias after loading
    codes: Tensor
    scale: Tensor
    per: Per
    rotation: int | None
    _dtype: torch.dtype  # of the values that the codes stand for
    _packing: str | None = None  # the name of a packed format
    _optional: tuple[str, ...] = ()  # the further buffers of that format

    def _store(self, weight: Quantized) -> None:
        for name in self._optional:
            delattr(self, name)
        self.per, self.rotation, self._dtype = weight.per, weight.rotation, weight.dtype
        self._packing = weight.format.name if weight.format.group else None
        self._optional = tuple(name for name in OPTIONAL if getattr(weight, name) is not None)
        self.codes = weight.codes.contiguous()
        fsdp.allow_integer_codes()
        # As a parameter, a float scale could be taken for the model's type. It is small, so need not be offloaded.
        for name in "scale", *self._optional:
            self.register_buffer(name, getattr(weight, name).contiguous())

    def _quantized(self) -> Quantized:
        codes, scale = modules.member(self, "codes"), modules.member(self, "scale")
        codes = codes.detach() if torch.compiler.is_compiling() else codes  # a compiler wants a plain tensor
        weight = unchecked(codes, scale, self.per, self._dtype, self.rotation)
        for name in self._optional:
            setattr(weight, name, modules.member(self, name))
        if self._packing and weight.format.name != self._packing:  # the scale's type tells the formats apart
            raise checks.DtypeError(
                f"scale must keep its dtype for {self._format().label}, but was cast to {scale.dtype}"
            )
        return weight

    def _format(self) -> Format:
        return PACKED[self._packing] if self._packing else format_of(modules.member(self, "codes").dtype)

    def _from_floats(self, weight: Tensor) -> dict[str, Tensor]:
        """The tensors that it would hold for `weight`, as a state dict has that."""
        return {name: each.contiguous() for name, each in quantize_like(weight, self._quantized())._tensors().items()}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "codes" and value.dtype in checks.FLOATS and not self._format().integer:
            value = value.to(self.codes.dtype)  # FSDP's mixed precision has widened them, which lost nothing
        super().__setattr__(name, frozen(value) if name == "codes" else value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts pass integers by, so codes and scales go through as those."""
        exact = self.codes, *modules.own_buffers(self).values()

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
        if self.scale.itemsize == 1:
            buffers["scale"], state = self.scale.view(torch.int8), {**state, "_scale_type": self.scale.dtype}
        return {**state, **tables, "_code_type": self.codes.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        fsdp.allow_integer_codes()
        vars(self).pop("_joint", None)  # which release 0.1.0 wrote
        if "bias" in vars(self):  # where that release kept a missing one
            self.register_parameter("bias", vars(self).pop("bias"))
        self.codes = self.codes.view(vars(self).pop("_code_type"))
        if "_scale_type" in vars(self):
            self.scale = self.scale.view(vars(self).pop("_scale_type"))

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
            scale, optional = (
                state_dict.get(prefix + "scale", self.scale),
                [name for name in OPTIONAL if prefix + name in state_dict],
            )
            if self._packing and (scale.dtype, tuple(optional)) != (self.scale.dtype, self._optional):
                wanted = f"a {self.scale.dtype} scale and {list(self._optional)}"
                errors.append(f"{prefix}codes must come with {wanted}, got {scale.dtype} and {optional}")
                return
        elif isinstance(weight, Tensor):
            if weight.dtype not in checks.FLOATS or weight.dim() != self.codes.dim():
                wanted = "matrix" if self.codes.dim() == 2 else "matrix for each expert"
                errors.append(f"{prefix}weight must be a float {wanted}, got {weight.dtype} {tuple(weight.shape)}")
                return
            state_dict.update({prefix + name: each for name, each in self._from_floats(weight.detach()).items()})
        for key in (prefix + "global_scale",) if self._packing else (prefix + "scale", prefix + "input_scale"):
            if isinstance(state_dict.get(key), Tensor):
                state_dict[key] = state_dict[key].float()  # `assign=True` would keep another dtype
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)
        self.codes = self.codes  # which PyTorch may have swapped for a plain parameter
