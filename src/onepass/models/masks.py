"""Keeping transformers from making attention masks in a capture that it does without otherwise.

While a stream is captured it makes one even where there is no padding, and attention with a mask is slower.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch import Tensor

from onepass.models.graphs import VALUES

_NAME = "sdpa"


@contextmanager
def as_outside_a_capture() -> Iterator[None]:
    """Within this, a request with no padding that once got no mask gets none again."""
    if "transformers" not in sys.modules:
        yield
        return
    makers = import_module("transformers.masking_utils").ALL_MASK_ATTENTION_FUNCTIONS
    make, needless = makers[_NAME], set()

    def remembering(*args: Any, **options: Any) -> Any:
        if args or any(isinstance(value, Tensor) for value in options.values()):
            return make(*args, **options)
        request = tuple((name, value) for name, value in options.items() if type(value) in VALUES)
        mask = None if request in needless else make(**options)
        if mask is None:
            needless.add(request)
        return mask

    makers[_NAME] = remembering
    try:
        yield
    finally:
        del makers[_NAME]
        if makers[_NAME] is not make:  # which another had put there
            makers[_NAME] = make
