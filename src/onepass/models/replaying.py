"""Replaying a model's whole forward from a CUDA graph, for the calls whose time is the host's."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onepass.models import graphs, masks
from onepass.models.graphs import Uncapturable
from onepass.nn import swapping
from onepass.runtime import control
from onepass.runtime.compat import compiler, modules, pytorch

_SIGHTINGS = 3  # of a kind of call before it is tried: the first compiles, and a length that is seen twice may be rare
_MOST_TRIALS = 32  # for one state of the model, which bounds the graphs too
_MOST_CHANGES = 8  # of that state, as an offloader or an adapter's schedule makes
_MOST_KINDS = 4096  # that are counted
_LONGEST_SECONDS = 0.1  # a longer call hides its host time, and its graph would hold much memory
_LEAST_GAIN = 1.03


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Any]
    structure: Any
    device: torch.device

    def kind(self) -> tuple[Any, ...]:
        first_places: dict[int, int] = {}
        described = [
            (leaf.shape, leaf.stride(), leaf.dtype, first_places.setdefault(id(leaf), place))
            if isinstance(leaf, Tensor)
            else (type(leaf), leaf)
            for place, leaf in enumerate(self.leaves)
        ]
        return self.structure, torch.is_inference_mode_enabled(), *described


def _call_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    """If its arguments are plain values, and tensors on one GPU."""
    leaves, structure = compiler.flattened((args, kwargs))
    devices = {leaf.device for leaf in leaves if type(leaf) is Tensor}
    plain = all(type(leaf) is Tensor or type(leaf) in graphs.VALUES for leaf in leaves)
    if not plain or len(devices) != 1 or not graphs.can_capture(device := devices.pop()):
        return None
    return None if torch.is_autocast_enabled(device.type) else _Call(args, kwargs, leaves, structure, device)


def _copies(leaves: list[Any]) -> list[Any]:
    """A tensor that comes twice is copied once."""
    copies = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    copies = {key: tensor.clone() for key, tensor in copies.items()}
    return [copies.get(id(leaf), leaf) for leaf in leaves]


class _Graph:
    def __init__(self, model: nn.Module, call: _Call, pool: Any) -> None:
        with torch.inference_mode(False), torch.no_grad():  # so that writes to them are counted
            self._inputs = _copies(call.leaves)
        unwritten = self._writes()

        def forward() -> tuple[list[Any], Any]:
            args, kwargs = given = call.structure.unflatten(self._inputs)
            outputs, structure = compiler.flattened(type(model).forward(model, *args, **kwargs))
            if not all(isinstance(leaf, Tensor) or type(leaf) in graphs.VALUES for leaf in outputs):
                raise Uncapturable("its forward returns more than tensors, such as a cache")
            if compiler.flattened(given)[1] != call.structure:
                raise Uncapturable("its forward changes its arguments")
            return outputs, structure

        with graphs.one_at_a_time, masks.as_outside_a_capture():
            graphs.rehearse_in_a_capture(forward, call.device)
            self._replay = graphs.capture(forward, call.device, pool)
        if self._writes() != unwritten:
            raise Uncapturable("its forward changes its arguments")

    def _writes(self) -> list[int | None]:
        return [pytorch.write_count(leaf) for leaf in self._inputs if isinstance(leaf, Tensor)]

    def __call__(self, call: _Call) -> Any:
        for own, theirs in zip(self._inputs, call.leaves, strict=True):
            if isinstance(own, Tensor):
                own.copy_(theirs)
        outputs, structure = self._replay()
        return structure.unflatten(_copies(outputs))


class _Timed(NamedTuple):
    result: Any
    host: float  # seconds until it returned
    wall: float  # and until the GPU had finished


def _timed(run: Callable[[], Any], device: torch.device) -> _Timed:
    graphs.wait(device)
    start, result, returned = time.perf_counter(), run(), time.perf_counter()
    graphs.wait(device)
    return _Timed(result, returned - start, time.perf_counter() - start)


def _agree(ours: Any, theirs: Any) -> bool:
    (first, structure), (second, other) = compiler.flattened(ours), compiler.flattened(theirs)
    return structure == other and all(
        a.shape == b.shape and graphs.agrees(a, b) if isinstance(a, Tensor) else a == b
        for a, b in zip(first, second, strict=True)
    )


class Replays:
    """The graphs of one model. They share one pool of memory, and one stream."""

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()  # of the trials
        self._changes, self._in_use = 0, threading.Lock()
        self._forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Replays, ()

    def _forget(self) -> None:
        self._graphs: dict[Any, _Graph] = {}
        self._sightings: Counter[Any] = Counter()
        self._snapshot: Any = None
        self._trials, self._place, self._pool = 0, None, None

    def forward(self, model: nn.Module, call: _Call) -> Any:
        """None if the model's own forward must make this call."""
        if self._changes > _MOST_CHANGES or not self._in_use.acquire(blocking=False):
            return None
        try:
            place, kind, snapshot = (id(model), graphs.free_stream(call.device)), call.kind(), self._snapshot
            if place[1] is None or self._place not in (None, place):
                return None
            if (graph := self._graphs.get(kind)) is None:
                return self._count(model, call, kind, place)
            result = graph(call)
            if snapshot.matches(model):  # while the GPU is busy: the snapshot holds all that the graph reads
                return result
            self._changed()
            return None
        finally:
            self._in_use.release()

    def _changed(self) -> None:
        self._changes += bool(self._graphs)
        self._forget()

    def _count(self, model: nn.Module, call: _Call, kind: Any, place: Any) -> Any:
        if len(self._sightings) == _MOST_KINDS or self._trials == _MOST_TRIALS:
            return None
        self._sightings[kind] += 1
        if self._sightings[kind] != _SIGHTINGS:
            return None
        if self._snapshot is not None and not self._snapshot.matches(model):
            self._changed()
        self._trials += 1
        before = graphs.fingerprint(model)
        own = _timed(lambda: type(model).forward(model, *call.args, **call.kwargs), call.device)
        try:
            if graphs.fingerprint(model) != before:
                raise Uncapturable("its forward changes the model")
            self._capture(model, call, kind, own)
            self._place, outcome = place, "replayed from a CUDA graph"
        except Uncapturable as reason:
            outcome = f"run as before, because {reason}"
        self.outcomes[outcome] += 1
        return own.result

    def _capture(self, model: nn.Module, call: _Call, kind: Any, own: _Timed) -> None:
        if own.wall > _LONGEST_SECONDS or own.host < own.wall / 2:
            raise Uncapturable("the GPU is its bottleneck")
        graphs.check_model(model)
        pool = self._pool or graphs.new_pool()
        with graphs.keeping_random_state(call.device):
            graph = _Graph(model, call, pool)
            graph(call)  # the first replay uploads it
            replayed = _timed(lambda: graph(call), call.device)
        if not _agree(replayed.result, own.result):
            raise Uncapturable("a graph of it computes something else")
        if replayed.wall * _LEAST_GAIN > own.wall:
            raise Uncapturable("a graph of it is no quicker")
        self._snapshot = self._snapshot or graphs.Snapshot(model, self._changed)
        self._graphs[kind], self._pool = graph, pool


def speed_up(model: nn.Module) -> Replays:
    swapping.swap(model, _forward)
    return vars(model).setdefault("_replays", Replays())


def _forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Pickles name this."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing():
        return None
    if control.current.get() is not None or modules.has_global_forward_hooks() or compiler.is_observed():
        return None
    return None if (call := _call_of(args, kwargs)) is None else model._replays.forward(model, call)
