"""What the functions that we offer to comfy-kitchen share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from comfy_kitchen.constraints import ParamConstraint, ValidationResult
from torch import Tensor

from onepass.runtime.gradients import wants_grad

Call = Mapping[str, Any]  # the arguments, by name
FLOAT = ParamConstraint(frozenset({torch.float32, torch.bfloat16, torch.float16}))


class Served(NamedTuple):
    function: Callable[..., Any]
    parameters: dict[str, ParamConstraint]  # the first is a tensor, which says the device
    rule: Callable[[Call], ValidationResult]


def misfit(call: Call, shapes: Mapping[str, tuple[int, ...]], device: torch.device) -> ValidationResult:
    """Fails for the first of these arguments that is not a constant of its shape on `device`."""
    for name, shape in shapes.items():
        value = call.get(name)
        if not isinstance(value, Tensor) or value.shape != shape or value.device != device or wants_grad(value):
            return ValidationResult.fail(name, f"must have shape {tuple(shape)}, be on {device} and need no gradient")
    return ValidationResult.ok()
