"""A `quantization_config` for `from_pretrained` in transformers. Importing this registers the quantizer.

It is also registered for ModelOpt's files, for which transformers has none.
"""

from contextlib import suppress
from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer

from onepass.checkpoints.handover import handover
from onepass.models.libraries.transformers import OnepassConfig, OnepassQuantizer

__all__ = ["OnepassConfig"]


class _ModelOptConfig(OnepassConfig):
    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """The reader of the files finds their settings for itself."""
        return (OnepassConfig(), kwargs) if return_unused_kwargs else OnepassConfig()


OnepassQuantizer.foreign = staticmethod(handover)
with suppress(ValueError):  # another library has taken the name
    register_quantizer("modelopt")(OnepassQuantizer)
    register_quantization_config("modelopt")(_ModelOptConfig)
