"""PyTorch kernels in pure Python: one pass over memory, one rounding.

The public names are those listed here, those of `onepass.nn` and `onepass.lora`, and `onepass.norm.solve`. All else is
private.
"""

from onepass import lora, nn, norm
from onepass.activation import geglu, gelu, gelu_tanh, swiglu
from onepass.attention import attention
from onepass.checkpoints import load_quantized, save_quantized
from onepass.gemm import grouped_linear, scaled_linear
from onepass.models import accelerate, compile, quantize_model
from onepass.norm import ada_layer_norm, add_layer_norm, add_rms_norm, layer_norm, rms_norm
from onepass.points import (
    PointIndex,
    ball_pool,
    ball_query,
    chamfer_distance,
    farthest_points,
    gather_neighbors,
    interpolate,
    knn,
    pool_neighbors,
    radius_graph,
    voxel_downsample,
    voxelize,
)
from onepass.quant import Quantized, dequantize, quantize
from onepass.runtime.compat import FallbackWarning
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
    "attention",
    "backend",
    "ball_pool",
    "ball_query",
    "chamfer_distance",
    "compile",
    "dequantize",
    "explain",
    "farthest_points",
    "gather_neighbors",
    "geglu",
    "gelu",
    "gelu_tanh",
    "grouped_linear",
    "interpolate",
    "knn",
    "layer_norm",
    "load_quantized",
    "lora",
    "nn",
    "norm",
    "pool_neighbors",
    "quantize",
    "quantize_model",
    "radius_graph",
    "rms_norm",
    "save_quantized",
    "scaled_linear",
    "swiglu",
    "voxel_downsample",
    "voxelize",
]
