"""Walking a model, and deciding for each module whether to swap it."""

import inspect
import re

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from onepass.models import calls
from onepass.models.formulas import recognise
from onepass.models.fusion import Fusion
from onepass.models.names import checked_model
from onepass.models.report import Report
from onepass.models.swapped import planner
from onepass.models.trace import Trace, Unknown, original_forward
from onepass.nn.experts import QuantExperts
from onepass.nn.holder import CodesHolder
from onepass.nn.swapping import is_swapped, swap
from onepass.runtime.compat.modules import children

# Names decide only which of the modules that were left are worth a line in the report.
_NOTABLE = re.compile(r"Norm|GLU|Glu|[EeIi]LU|Gelu|Activation|Swish|Mish")
_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def _traced(module: nn.Module) -> Trace:
    """With tensors for the required arguments, or failing that, also for those that default to None."""
    try:
        parameters = list(inspect.signature(original_forward(module)).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError) as error:
        raise Unknown("its forward is not a Python function") from error
    parameters = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    x = torch.empty(0, device="cpu")
    args = tuple(x for p in parameters if p.default is p.empty)
    optional = {p.name: x for p in parameters if p.default is None}
    if not args:
        raise Unknown("its forward names no input")
    try:
        return Trace(module, args, {}, dtype=torch.float32)
    except Unknown:
        if not (optional and children(module)):
            raise
        return Trace(module, args, optional, dtype=torch.float32)


def _swap(module: nn.Module) -> tuple[str, list[str]]:
    """What the module now runs, and the children that it no longer needs to call."""
    if isinstance(module, _LAYERS) and module.activation in (nn.functional.gelu, calls.gelu):
        module.activation = calls.gelu
        return "gelu", []
    trace, skipped = _traced(module), []
    if trace.calls_children:
        fusion = Fusion(trace, torch.device("cpu"))
        outcome, skipped = ", ".join(dict.fromkeys(fusion.names)), fusion.skipped
    elif (outcome := recognise(trace).name) == "silu":
        raise Unknown("SiLU has a kernel only where it gates a product")
    if not is_swapped(module):
        swap(module, planner(type_before_parametrizations(module), tuple(trace.reads)).run)
    return outcome, skipped


def accelerate(model: nn.Module) -> Report:
    """Makes the norms and activations of `model` run onepass's kernels, in place, and says which it swapped and left.

    Modules are recognised by what they compute. Each stays the same object, with its parameters and hooks.
    """
    checked_model(model)
    report = Report()
    fused: set[int] = set()
    for name, module in model.named_modules():
        report._classes[name] = type(module).__name__
        if (
            isinstance(module, (CodesHolder, QuantExperts)) or type(module) is nn.ModuleDict
        ):  # most of a model, and nothing to trace
            continue
        try:
            report.swapped[name], skipped = _swap(module)
            fused.update(id(getattr(module, child)) for child in skipped)
        except Unknown as reason:
            if id(module) not in fused and any(_NOTABLE.search(cls.__name__) for cls in type(module).__mro__):
                report.left[name] = str(reason)
    return report
