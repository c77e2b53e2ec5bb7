"""What a conversion is asked to do, and which layers of a model that comes to."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import nn

from onepass.models import blocks
from onepass.models.blocks.choice import Choice
from onepass.models.trace import Unknown
from onepass.nn.linear import usual_rotation, weight_of
from onepass.quant.formats import CODE_TYPES, format_of
from onepass.runtime import checks

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in CODE_TYPES} | {"fp8": torch.float8_e4m3fn}


class Target(NamedTuple):
    names: list[str]  # a layer that is shared has several
    rotation: int | None


class Targets(NamedTuple):
    chosen: list[Target]
    left: dict[str, str]  # why, by name


@dataclass(frozen=True)
class Recipe:
    dtype: torch.dtype
    skip: tuple[str, ...]
    min_features: int
    rotate: bool
    quantize_grad: bool
    attention: bool = False

    @classmethod
    def checked(
        cls,
        dtype: torch.dtype | str,
        skip: str | Iterable[str],
        min_features: int,
        rotate: bool,
        quantize_grad: bool,
        attention: bool = False,
    ) -> Self:
        if isinstance(dtype, str):
            if dtype not in _DTYPES:
                raise ValueError(f"dtype must be one of {sorted(_DTYPES)}, or that torch.dtype, got {dtype!r}")
            dtype = _DTYPES[dtype]
        checks.dtype("dtype", dtype, CODE_TYPES)
        patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"skip must hold module names or globs, got {type(pattern).__name__}")
        for name, value in ("rotate", rotate), ("quantize_grad", quantize_grad), ("attention", attention):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, got {value!r}")
        return cls(dtype, patterns, checks.count("min_features", min_features), rotate, quantize_grad, attention)

    def targets(self, model: nn.Module) -> Targets:
        """It needs no values, so `model` may be on the meta device."""
        choice, rotating = Choice(model, self.skip, self.min_features), self.rotate and format_of(self.dtype).integer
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
