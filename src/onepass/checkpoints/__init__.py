"""Saving and loading models that have quantised layers."""

from onepass.checkpoints.load import load_quantized
from onepass.checkpoints.save import save_quantized

__all__ = ["load_quantized", "save_quantized"]
