"""LayerNorm and its kin."""

from onepass.norm.buffers import solve
from onepass.norm.ops import ada_layer_norm, add_layer_norm, add_rms_norm, layer_norm, rms_norm

__all__ = ["ada_layer_norm", "add_layer_norm", "add_rms_norm", "layer_norm", "rms_norm", "solve"]
