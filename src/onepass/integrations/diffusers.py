"""A `quantization_config` for `from_pretrained` in diffusers. Importing this registers the quantizer."""

from onepass.models.libraries.diffusers import OnepassConfig

__all__ = ["OnepassConfig"]
