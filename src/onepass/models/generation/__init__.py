"""Fast `generate`. Transformers' own loop runs as it is, and each of its calls for one new token replays a CUDA graph.

Only `decoder.py` and what it imports need transformers.
"""

import threading
import weakref
from typing import Any

import torch
from torch import nn

from onepass.nn import swapping

_decoders: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()  # which copies and pickles leave out
_making = threading.Lock()


def obstacle(model: Any) -> str | None:
    """Why no step of this kind of model can be captured. Reasons that depend on a call come as warnings."""
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    if not getattr(model, "_can_compile_fullgraph", False):
        return f"{type(model).__name__} does not support a static cache"
    if swapping.has_foreign_forward(model) or not isinstance(vars(model).get("generate"), swapping.Method | None):
        return "its forward or its generate has been replaced"
    return None


def speed_up(model: Any, quantize_head: bool) -> None:
    vars(model)["generate"], model._quantize_head = swapping.Method(model, _generate), quantize_head
    swapping.swap(model, _forward)


# Pickles name these two functions.
def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    from onepass.models.generation.decoder import Decoder

    with _making:
        decoder = _decoders.get(model) or _decoders.setdefault(model, Decoder())
    with decoder.generating():
        return type(model).generate(model, *args, **kwargs)


def _forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    decoder = None if args or torch.compiler.is_compiling() else _decoders.get(model)
    return None if decoder is None else decoder.forward(model, kwargs)
