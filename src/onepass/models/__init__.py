"""Converting whole models."""

from onepass.models.checkpoints import load_quantized, save_quantized
from onepass.models.convert import quantize_model
from onepass.models.swap import accelerate

__all__ = ["accelerate", "load_quantized", "quantize_model", "save_quantized"]
