"""The norm family's Triton backend."""

from onepass.norm.gpu.backward import layer_norm_backward
from onepass.norm.gpu.forward import layer_norm, layer_norm_into

__all__ = ["layer_norm", "layer_norm_backward", "layer_norm_into"]
