"""Capturing a function of fixed tensors in a CUDA graph, and knowing when that is safe and when it is out of date."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from onepass.nn import swapping
from onepass.runtime.compat import compiler, pytorch

_VALUES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})


class Uncapturable(Exception):
    """Its message says why, as a clause."""


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def check_model(model: nn.Module) -> None:
    """A replay runs no Python, so nothing may be waiting to see or to serve the calls of the model's parts."""
    for name, module in model.named_modules():
        if name and swapping.is_observed_beyond_its_output(module):
            raise Uncapturable(f"{name} has hooks, as for offloading")
        if module.training:
            raise Uncapturable("the model is in training mode")
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
        raise Uncapturable("the model is on several devices")


def _state(value: Any, seen: dict[int, None]) -> Any:
    if type(value) in _VALUES:
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.dtype, pytorch.write_count(value)
    if isinstance(value, Mapping):
        return [(key, _state(each, seen)) for key, each in value.items()]
    if isinstance(value, (list, tuple, set)):
        return [_state(each, seen) for each in value]
    if (isinstance(value, nn.Module) or hasattr(value, "to_diff_dict")) and id(value) not in seen:  # or a config
        seen[id(value)] = None
        filled = {name: each for name, each in vars(value).items() if not (isinstance(each, (dict, set)) and not each)}
        return type(value), _state(filled, seen)
    return id(getattr(value, "__func__", value))


def fingerprint(model: nn.Module) -> Any:
    """All that a graph has baked in: where each tensor is, and each setting of each module and config."""
    return _state(model, {})


def _refuse_waits(operator: Any, tensors: list[Tensor], results: list[Tensor]) -> None:
    if operator.name() == "aten::index.Tensor":
        waits = any(index.dtype == torch.bool for index in tensors[1:])
    else:
        waits = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags)
    copies = operator.name() in ("aten::_to_copy", "aten::copy_") and len({t.device for t in tensors + results}) > 1
    if waits or copies or (operator.name() == "aten::lift_fresh" and any(result.is_cuda for result in results)):
        raise Uncapturable(f"its forward waits for the GPU or copies to it, in {operator.name()}")


def rehearse(function: Callable[[], object]) -> None:
    """Run `function`, and raise where it would break a capture. PyTorch does not fully recover from a broken one."""
    with compiler.observing(_refuse_waits):
        function()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """A replay of `function`, which runs once first. Each replay overwrites the last one's result."""
    graph, stream, current = torch.cuda.CUDAGraph(), _side_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        function()  # which compiles kernels and makes workspaces
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            result = function()
        finally:
            graph.capture_end()
    current.wait_stream(stream)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
