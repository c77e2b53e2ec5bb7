"""The settings that transformers' and diffusers' `OnepassConfig` share."""

from collections.abc import Iterable
from enum import StrEnum

import torch

from onepass.models.recipe import Recipe


class Method(StrEnum):
    ONEPASS = "onepass"


class Settings:
    def __init__(
        self,
        dtype: torch.dtype | str = "int8",
        skip: str | Iterable[str] = (),
        min_features: int = 256,
        attention: bool = False,
        *,
        rotate: bool = True,
        quantize_grad: bool = False,
        group_size: int | None = None,
        quantize_inputs: bool | None = None,
        quant_method: str = "onepass",
    ) -> None:
        recipe = Recipe.checked(
            dtype, skip, min_features, rotate, quantize_grad, attention, group_size, quantize_inputs
        )
        self.quant_method = Method(quant_method)  # which the libraries pass on from config.json
        self.dtype, self.skip = str(recipe.dtype).removeprefix("torch."), list(recipe.skip)
        self.min_features, self.attention = recipe.min_features, attention
        self.rotate, self.quantize_grad = rotate, quantize_grad
        self.group_size, self.quantize_inputs = group_size, quantize_inputs


def recipe_of(config: Settings) -> Recipe:
    return Recipe.checked(
        config.dtype,
        config.skip,
        config.min_features,
        config.rotate,
        config.quantize_grad,
        config.attention,
        config.group_size,
        config.quantize_inputs,
    )
