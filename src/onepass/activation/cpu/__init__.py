"""The activation family's Numba backend.

A 16-bit input has only 65,536 values, so its results are computed once and then looked up, which is twice as fast.
"""

from onepass.activation.cpu.launcher import activation, activation_backward

__all__ = ["activation", "activation_backward"]
