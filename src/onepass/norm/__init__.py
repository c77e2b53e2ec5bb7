"""LayerNorm and its kin."""

from onepass.norm.buffers import solve
from onepass.norm.ops import layer_norm

__all__ = ["layer_norm", "solve"]
