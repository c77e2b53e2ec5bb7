"""Codes with their scales: the 8-bit formats, and in `packed/` those with small groups."""

from onepass.quant.ops import dequantize, quantize
from onepass.quant.quantized import Quantized

__all__ = ["Quantized", "dequantize", "quantize"]
