"""Capturing a function of fixed tensors in a CUDA graph, and knowing when that is safe and when it is out of date."""

import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from itertools import chain
from operator import is_
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from onepass.nn import swapping
from onepass.runtime.compat import compiler, pytorch

Result = TypeVar("Result")
one_at_a_time = threading.RLock()  # for captures, which share a stream
VALUES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})


class Uncapturable(Exception):
    """Its message says why, as a clause."""


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def free_stream(device: torch.device) -> torch.cuda.Stream | None:
    """The current one, unless the caller is capturing it."""
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device)


def wait(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()


def new_pool() -> Any:
    return torch.cuda.graph_pool_handle()


def keeping_random_state(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def agrees(replayed: Tensor, plain: Tensor) -> bool:
    """It only catches a model that a capture misleads.

    Another attention kernel or order of summation can change 8-bit codes, and so moves results by several percent.
    """
    return bool((replayed.float() - plain.float()).norm() <= 0.25 * plain.float().norm())


def check_model(model: nn.Module) -> None:
    """A replay runs no Python, so nothing may be waiting to see or to serve the calls of the model's parts."""
    for name, module in model.named_modules():
        if name and swapping.is_observed_beyond_its_output(module):
            raise Uncapturable(f"{name} has hooks, as for offloading")
        if module.training:
            raise Uncapturable("the model is in training mode")
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
        raise Uncapturable("the model is on several devices")


def _state(value: Any, seen: dict[int, Any]) -> Any:
    """`seen` gets each module, config, tensor and container that changes could come to."""
    if type(value) in VALUES:
        return value
    first, seen[id(value)] = id(value) not in seen, value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.dtype, pytorch.write_count(value)
    if isinstance(value, Mapping):
        return [(key, _state(each, seen)) for key, each in value.items()]
    if isinstance(value, (list, tuple, set)):
        return [_state(each, seen) for each in value]
    if (isinstance(value, nn.Module) or hasattr(value, "to_diff_dict")) and first:  # or a config
        seen[id(vars(value))] = vars(value)
        return type(value), [(name, state) for name, each in vars(value).items() if (state := _state(each, seen)) != []]
    return id(getattr(value, "__func__", value))


def fingerprint(model: nn.Module) -> Any:
    """All that a graph has baked in: where each tensor is, and each setting of each module and config."""
    return _state(model, {})


class Snapshot:
    """A fingerprint that is quick to check. The method `freed` is called once the memory of any tensor is."""

    def __init__(self, model: nn.Module, freed: Callable[[], None]) -> None:
        seen: dict[int, Any] = {}
        self._fingerprint = _state(model, seen)
        self._tensors = [each for each in seen.values() if isinstance(each, Tensor)]
        containers = [each for each in seen.values() if isinstance(each, (dict, list, set))]
        self._empty = [each for each in containers if not each]  # as most are: each module has a dozen for hooks
        self._containers = [each.values() if isinstance(each, dict) else each for each in containers if each]
        method = weakref.WeakMethod(freed)  # its owner holds this, and should go with the model

        def report(_: object) -> None:
            if (alive := method()) is not None:
                alive()

        self._watches = [weakref.ref(each.untyped_storage(), report) for each in self._tensors]
        self._members, self._numbers = list(chain.from_iterable(self._containers)), self._measured()

    def _measured(self) -> list[int | None]:
        tensors = [*map(Tensor.data_ptr, self._tensors), *map(pytorch.write_count, self._tensors)]
        return [any(self._empty), *map(len, self._containers), *tensors]

    def matches(self, model: nn.Module) -> bool:
        same = all(map(is_, chain.from_iterable(self._containers), self._members))
        return (same and self._measured() == self._numbers) or fingerprint(model) == self._fingerprint


def _reads_a_number(operator: Any) -> bool:
    return torch.Tag.data_dependent_output in operator.tags


def _refuse_waits(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tensors = [each for each in compiler.flattened(args)[0] if isinstance(each, Tensor)]
    if operator.name() == "aten::index.Tensor":
        waits = any(index.dtype == torch.bool for index in tensors[1:])
    else:
        waits = _reads_a_number(operator) or torch.Tag.dynamic_output_shape in operator.tags
    kinds = {each.device.type for each in tensors} | {device.type for device in [kwargs.get("device")] if device}
    copies = operator.name() in ("aten::_to_copy", "aten::copy_") and len(kinds) > 1
    if waits or copies or (operator.name() == "aten::lift_fresh" and "cuda" in kinds):
        raise Uncapturable(f"its forward waits for the GPU or copies to it, in {operator.name()}")


def rehearse(function: Callable[[], object]) -> None:
    """Run `function`, and raise where it would break a capture. PyTorch does not fully recover from a broken one."""
    with compiler.observing(_refuse_waits):
        function()


def rehearse_in_a_capture(function: Callable[[], Any], device: torch.device) -> None:
    """As `rehearse`, for a function that may read numbers only outside a capture, as transformers does of a mask."""
    read = []

    def refuse_others(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _reads_a_number(operator):
            read.append(operator)
        else:
            _refuse_waits(operator, args, kwargs)

    with compiler.observing(refuse_others):
        function()
    if read:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            capture(lambda: rehearse(function), device, warm_up=function)


@cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """Always the same one for a purpose."""
    return torch.cuda.Stream(device)


def capture(
    function: Callable[[], Result], device: torch.device, pool: Any = None, warm_up: Callable[[], Any] | None = None
) -> Callable[[], Result]:
    """A replay of `function`, which runs once first. Each replay overwrites the last result of its memory `pool`."""
    graph, stream, current = torch.cuda.CUDAGraph(), side_stream(device, "captures"), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    with one_at_a_time, torch.cuda.device(device), torch.cuda.stream(stream):
        (warm_up or function)()  # which compiles kernels and makes workspaces
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            with torch.compiler.set_stance("eager_on_recompile"):  # as compiling would break the capture
                result = function()
        finally:
            graph.capture_end()
            current.wait_stream(stream)

    def replay() -> Result:
        graph.replay()
        return result

    return replay
