"""The experts' Triton backend."""

from onepass.experts.gpu.launcher import experts

__all__ = ["experts"]
