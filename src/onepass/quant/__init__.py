"""8-bit codes with float32 scales."""

from onepass.quant.ops import dequantize, quantize
from onepass.quant.quantized import Quantized

__all__ = ["Quantized", "dequantize", "quantize"]
