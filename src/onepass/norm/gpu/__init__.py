"""The norm family's Triton backend."""

from onepass.norm.gpu.launcher import layer_norm_into, norm, norm_backward, rotated_norm

__all__ = ["layer_norm_into", "norm", "norm_backward", "rotated_norm"]
