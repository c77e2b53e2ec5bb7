"""On a CPU the GEMMs take nearly all of a block's time, so the definition serves."""

from onepass.rotary.reference import rotary_into

__all__ = ["rotary_into"]
