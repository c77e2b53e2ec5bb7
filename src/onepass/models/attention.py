"""Switching a model's attention to 8 bits, by the extension points of the library that made it."""

import sys
from importlib import import_module

from torch import nn

from onepass.models.report import Report

_IN_USE = {"transformers": "transformers.modeling_utils", "diffusers": "diffusers.models.attention_processor"}


def switch_attention(model: nn.Module, report: Report) -> None:
    """What `report` already says of a module is kept, before the outcome of this."""
    own = Report()
    for library, path in _IN_USE.items():
        if path in sys.modules:
            import_module(f"onepass.models.libraries.{library}_attention").switch(model, own)
    if not own.swapped and not own.left:
        own.left[""] = "its attention is not that of transformers or diffusers: call onepass.attention in its forward"
    for entries, outcomes in (report.swapped, own.swapped), (report.left, own.left):
        for name, outcome in outcomes.items():
            entries[name] = f"{entries[name]}; {outcome}" if name in entries else outcome
            report._classes[name] = type(model.get_submodule(name)).__name__
