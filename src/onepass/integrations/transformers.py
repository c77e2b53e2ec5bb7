"""A `quantization_config` for `from_pretrained` in transformers. Importing this registers the quantizer."""

from onepass.models.libraries.transformers import OnepassConfig

__all__ = ["OnepassConfig"]
