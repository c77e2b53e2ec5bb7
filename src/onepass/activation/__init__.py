"""GELU and its kin."""

from onepass.activation.ops import gelu_tanh

__all__ = ["gelu_tanh"]
