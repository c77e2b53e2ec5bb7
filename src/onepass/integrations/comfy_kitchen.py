"""A comfy-kitchen backend for its FP8, INT8, NVFP4 and MXFP8 ops, AdaLN, RoPE and attention.

The library passes a call that the constraints here turn down to its next backend, which also reports bad arguments.
"""

from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from comfy_kitchen import registry
from comfy_kitchen.constraints import FunctionConstraints, ValidationResult

from onepass.runtime import backends

__all__ = ["register"]


def _kernel_rule(name: str, call: Mapping[str, Any]) -> ValidationResult:
    """Our reference is slower than any of the library's backends."""
    if backends.with_kernels(call[name].device) is None:
        return ValidationResult.fail(name, f"must be on a device where onepass has kernels, got {call[name].device}")
    return ValidationResult.ok()


def register(*, attention: bool = True) -> None:
    """Add the backend "onepass" to comfy-kitchen's registry, first in its order of priority.

    With `attention`, `onepass.attention` also takes the calls of `int8_attention`.
    """
    from onepass.integrations._kitchen import adaln, fp8, int8, microscaled, rope
    from onepass.integrations._kitchen.attention import register as register_attention

    if attention:
        register_attention()
    served = fp8.SERVED | int8.SERVED | microscaled.SERVED | adaln.SERVED | rope.SERVED
    constraints = {
        name: FunctionConstraints(parameters, call_rules=(partial(_kernel_rule, next(iter(parameters))), rule))
        for name, (_, parameters, rule) in served.items()
    }
    registry.register("onepass", SimpleNamespace(**{name: each.function for name, each in served.items()}), constraints)
    registry.set_priority(["onepass", *(name for name in registry._priority if name != "onepass")])
