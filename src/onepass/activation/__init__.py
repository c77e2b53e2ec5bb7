"""GELU and its kin."""

from onepass.activation.ops import geglu, gelu, gelu_tanh, swiglu

__all__ = ["geglu", "gelu", "gelu_tanh", "swiglu"]
