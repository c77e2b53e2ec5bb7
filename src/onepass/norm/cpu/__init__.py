"""The norm family's Numba backend. A row comes from memory once; its later passes run in the cache."""

from onepass.norm.cpu.launcher import layer_norm_into, norm, norm_backward, rotated_norm

__all__ = ["layer_norm_into", "norm", "norm_backward", "rotated_norm"]
