"""PyTorch kernels in pure Python: one pass over memory, one rounding.

The public names are those listed here, those of `onepass.nn`, and `onepass.norm.solve`. All else is private.
"""

from onepass import nn, norm
from onepass.activation import geglu, gelu, gelu_tanh, swiglu
from onepass.gemm import scaled_linear
from onepass.models import accelerate
from onepass.norm import ada_layer_norm, add_layer_norm, add_rms_norm, layer_norm, rms_norm
from onepass.points import PointIndex, ball_pool
from onepass.quant import Quantized, dequantize, quantize
from onepass.runtime.backends import FallbackWarning
from onepass.runtime.control import backend, explain

__version__ = "0.1.0"
__all__ = [
    "FallbackWarning",
    "PointIndex",
    "Quantized",
    "accelerate",
    "ada_layer_norm",
    "add_layer_norm",
    "add_rms_norm",
    "backend",
    "ball_pool",
    "dequantize",
    "explain",
    "geglu",
    "gelu",
    "gelu_tanh",
    "layer_norm",
    "nn",
    "norm",
    "quantize",
    "rms_norm",
    "scaled_linear",
    "swiglu",
]
