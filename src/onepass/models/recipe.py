"""What a conversion is asked to do, and which layers of a model that comes to."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from onepass.models import blocks, experts
from onepass.models.blocks.choice import Choice
from onepass.models.trace import Unknown
from onepass.nn.linear import usual_rotation, weight_of
from onepass.quant.formats import CODE_TYPES, INT4, PACKED, format_of
from onepass.quant.ops import quantize
from onepass.quant.quantized import Quantized
from onepass.quant.stacks import quantize_stack
from onepass.runtime import checks

_DTYPES: dict[str, torch.dtype | str] = {str(dtype).removeprefix("torch."): dtype for dtype in CODE_TYPES}
_DTYPES |= {"fp8": torch.float8_e4m3fn, **{name: name for name in PACKED}}


class Target(NamedTuple):
    names: list[str]  # a layer that is shared has several
    rotation: int | None


class Targets(NamedTuple):
    chosen: list[Target]
    left: dict[str, str]  # why, by name


@dataclass(frozen=True)
class Recipe:
    dtype: torch.dtype | str  # or the name of a packed format
    skip: tuple[str, ...]
    min_features: int
    rotate: bool
    quantize_grad: bool
    attention: bool = False
    group_size: int | None = None
    quantize_inputs: bool | None = None

    @classmethod
    def checked(
        cls,
        dtype: torch.dtype | str,
        skip: str | Iterable[str],
        min_features: int,
        rotate: bool,
        quantize_grad: bool,
        attention: bool = False,
        group_size: int | None = None,
        quantize_inputs: bool | None = None,
    ) -> Self:
        if isinstance(dtype, str):
            if dtype not in _DTYPES:
                raise ValueError(f"dtype must be one of {sorted(_DTYPES)}, or that torch.dtype, got {dtype!r}")
            dtype = _DTYPES[dtype]
        if not isinstance(dtype, str):
            checks.dtype("dtype", dtype, CODE_TYPES)
        if group_size is not None and (
            dtype != INT4.name or type(group_size) is not int or group_size not in INT4.groups
        ):
            raise ValueError(f'group_size must be None, or for "int4" one of {INT4.groups}, got {group_size!r}')
        if not (quantize_inputs is None or isinstance(quantize_inputs, bool)):
            raise TypeError(f"quantize_inputs must be None, True or False, got {quantize_inputs!r}")
        patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"skip must hold module names or globs, got {type(pattern).__name__}")
        for name, value in ("rotate", rotate), ("quantize_grad", quantize_grad), ("attention", attention):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, got {value!r}")
        least = checks.count("min_features", min_features)
        return cls(dtype, patterns, least, rotate, quantize_grad, attention, group_size, quantize_inputs)

    @property
    def inputs(self) -> str | None:
        """As the layers take it."""
        wanted = not isinstance(self.dtype, str) if self.quantize_inputs is None else self.quantize_inputs
        return "row" if wanted else None

    @property
    def per(self) -> tuple[int, int] | None:
        return None if self.group_size is None else (1, self.group_size)

    @property
    def _rotates(self) -> bool:
        return (
            self.rotate
            and self.inputs is not None
            and not isinstance(self.dtype, str)
            and format_of(self.dtype).integer
        )

    def matrix(self, weight: Tensor, rotation: int | None) -> Quantized:
        return quantize(weight.detach(), self.dtype, self.per, rotation=rotation)

    def stack(self, stored: Tensor, layout: experts.Layout) -> Quantized:
        weight = layout.matrices(stored.detach())
        rotation = usual_rotation(weight.shape[2]) if self._rotates else None
        return experts.in_order(quantize_stack(weight, self.dtype, self.per, rotation), layout)

    def targets(self, model: nn.Module) -> Targets:
        """It needs no values, so `model` may be on the meta device."""
        choice, rotating = Choice(model, self.skip, self.min_features), self._rotates
        plain = _after_activations(model) if rotating else set()
        chosen = []
        for names in choice.chosen:
            layer = model.get_submodule(names[0])
            weight = weight_of(layer) if rotating and id(layer) not in plain else None
            chosen.append(Target(names, None if weight is None else usual_rotation(weight.shape[1])))
        return Targets(chosen, choice.left)


def _after_activations(model: nn.Module) -> set[int]:
    """The layers whose input a fused block's GEMM can write as codes, and all within them: PEFT wraps a layer."""
    found, plans = set(), blocks.Plans()
    for module in model.modules():
        with suppress(Unknown):
            if (plan := plans.of(module)) is not None:
                found |= {id(inner) for path in plan.downs for inner in module.get_submodule(path).modules()}
    return found
