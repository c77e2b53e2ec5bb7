"""One captured step: the model's forward for a new token of each sequence, on tensors at fixed addresses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onepass.models import graphs
from onepass.models.generation import attention, cache
from onepass.models.graphs import Uncapturable

_CACHE_NAMES = ("cache", "past_key_values")  # transformers' newer and older
_LEAST_CAPACITY = 512


class Call(NamedTuple):
    """A call of the forward that a step can make."""

    input_ids: Tensor
    position_ids: Tensor | None
    attention_mask: Tensor | None
    cache_name: str
    cache: Any
    length: int  # of the sequences before the new token
    options: tuple[tuple[str, Any], ...]

    @property
    def capacity(self) -> int:
        """Powers of two, so that any lengths need few captures."""
        return max(_LEAST_CAPACITY, 1 << self.length.bit_length())

    @property
    def kind(self) -> tuple[Any, ...]:
        """Calls of one kind share a step."""
        positions = None if self.position_ids is None else self.position_ids.shape
        return len(self.input_ids), self.capacity, positions, self.attention_mask is None, self.options


def one_token(kwargs: dict[str, Any]) -> Call | None:
    """None for a call with several tokens, such as the prompt's. Others that no step can make raise `Uncapturable`."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    input_ids, positions, mask = (given.pop(name, None) for name in ("input_ids", "position_ids", "attention_mask"))
    if input_ids is None or input_ids.shape[1:] != (1,) or not graphs.can_capture(input_ids.device):
        return None
    name = next((name for name in _CACHE_NAMES if name in given), "")
    held = given.pop(name, None)
    if held is not None and hasattr(held, "get_seq_length") and not held.is_compileable and not held.get_seq_length():
        return None  # a prompt of one token
    if not cache.is_plain(held):
        raise Uncapturable("its cache is not a DynamicCache that holds only keys and values")
    for option, value in given.items():
        if type(value) not in (bool, int) or (option.startswith("output_") and value):
            raise Uncapturable(f"its forward is given {option}")
    length = held.get_seq_length()
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == (len(input_ids), length + 1)):
        raise Uncapturable("its attention mask is not one row for each sequence")
    return Call(input_ids, positions, mask, name, held, length, tuple(given.items()))


@contextmanager
def _with_head(model: Any, head: nn.Module | None) -> Iterator[None]:
    own = model.get_output_embeddings()
    if head is not None:
        model.set_output_embeddings(head)
    try:
        yield
    finally:
        if head is not None:
            model.set_output_embeddings(own)


class Step:
    def __init__(self, model: Any, call: Call, head: nn.Module | None) -> None:
        """`head` takes the place of the model's own. The call's cache is read, and left as it is."""
        device = call.input_ids.device
        self.cache = cache.FixedCache(call.cache, call.capacity, device)
        self._input_ids = torch.empty_like(call.input_ids)
        self._position_ids = None if call.position_ids is None else torch.empty_like(call.position_ids)
        self._mask = torch.ones((len(call.input_ids), call.capacity), dtype=torch.bool, device=device)
        tensors = {"input_ids": self._input_ids, "position_ids": self._position_ids, "attention_mask": self._mask}
        arguments: dict[str, Any] = {name: value for name, value in tensors.items() if value is not None}
        arguments |= {call.cache_name: self.cache.static, **dict(call.options)}

        def forward() -> Tensor:
            output = type(model).forward(model, **arguments)
            if not isinstance(output, dict) or output.keys() != {"logits", call.cache_name}:
                raise Uncapturable("its forward returns more than logits and a cache")
            self._output_type: Any = type(output)
            return output["logits"]

        self._load(call)
        with attention.for_one_token(model), _with_head(model, head):
            graphs.rehearse(forward)
            self._replay = graphs.capture(forward, device)

    def _load(self, call: Call) -> None:
        if not self.cache.holds(call.cache):
            self.cache.take(call.cache)
        self.cache.position.fill_(call.length)
        self._input_ids.copy_(call.input_ids)
        if self._position_ids is not None and call.position_ids is not None:
            self._position_ids.copy_(call.position_ids)
        if call.attention_mask is not None:
            self._mask[:, : call.length + 1] = call.attention_mask

    def logits(self, call: Call) -> Tensor:
        """The call's cache is not extended."""
        self._load(call)
        return self._replay().clone()

    def __call__(self, call: Call) -> Any:
        logits = self.logits(call)
        self.cache.show(call.cache, call.length + 1)  # while the GPU is busy
        return self._output_type(logits=logits, **{call.cache_name: call.cache})
