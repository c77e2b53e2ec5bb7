"""Converting whole models."""

from onepass.models.compiling import compile
from onepass.models.convert import quantize_model
from onepass.models.swap import accelerate

__all__ = ["accelerate", "compile", "quantize_model"]
