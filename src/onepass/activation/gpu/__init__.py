"""The activation family's Triton backend."""

from onepass.activation.gpu.launcher import activation, activation_backward

__all__ = ["activation", "activation_backward"]
