"""Converting whole models."""

from onepass.models.swap import accelerate

__all__ = ["accelerate"]
