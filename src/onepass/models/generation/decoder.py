"""The captured steps of one model, from one `generate` to the next."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from onepass.models import graphs
from onepass.models.generation.step import Call, Step, one_token
from onepass.models.graphs import Uncapturable
from onepass.nn.linear import QuantLinear
from onepass.runtime import backends, control
from onepass.runtime.compat import modules

_MOST_STEPS = 8
_KEPT_BYTES = 1 << 30  # of keys and values, in steps that are not in use


class Decoder:
    def __init__(self) -> None:
        self._steps: OrderedDict[Any, Step] = OrderedDict()
        self._fingerprint: Any = None
        self._refusal: str | None = None  # why the model, as it was then, cannot be captured
        self._head: nn.Module | None = None
        self._in_use = threading.Lock()
        self._thread: int | None = None  # whose `generate` has the steps; any other runs as before
        self._checked = False

    @contextmanager
    def generating(self) -> Iterator[None]:
        if not self._in_use.acquire(blocking=False):
            yield
            return
        self._thread, self._checked = threading.get_ident(), False
        try:
            yield
        finally:
            self._thread = None
            for step in self._steps.values():
                step.cache.release()
            self._trim()
            self._in_use.release()

    def forward(self, model: Any, kwargs: dict[str, Any]) -> Any:
        """None if the model's own forward must make this call."""
        if self._thread != threading.get_ident() or torch.is_grad_enabled() or control.current.get() is not None:
            return None
        try:
            if (call := one_token(kwargs)) is None:
                return None
            self._check(model)
            if (step := self._steps.get(call.kind)) is None:
                return self._capture(model, call, kwargs)
        except Uncapturable as reason:
            backends.warn_once(f"onepass is leaving the steps of generate uncaptured, because {reason}")
            return None
        self._steps.move_to_end(call.kind)
        return step(call)

    def _check(self, model: Any) -> None:
        """Once for each `generate`: whether the steps still stand for the model."""
        if not self._checked:
            self._checked, fingerprint = True, (torch.is_inference_mode_enabled(), graphs.fingerprint(model))
            if fingerprint != self._fingerprint:
                self._steps.clear()
                self._fingerprint, self._refusal, self._head = fingerprint, None, None
        if self._refusal is not None:
            raise Uncapturable(self._refusal)
        if torch.is_autocast_enabled(model.device.type):
            raise Uncapturable("autocast is on")
        if modules.has_global_forward_hooks():
            raise Uncapturable("there are global hooks on modules")

    def _capture(self, model: Any, call: Call, kwargs: dict[str, Any]) -> Any:
        """Make the call by the model's own forward, and keep a step for the next, if it agrees."""
        self._trim()
        try:
            graphs.check_model(model)
            if model._quantize_head and self._head is None:
                self._head = quantized_head(model)
            step = Step(model, call, self._head)
        except Uncapturable as reason:
            self._refusal = str(reason)
            raise
        ours, output = step.logits(call), type(model).forward(model, **kwargs)
        if graphs.agrees(ours, output.logits):
            self._steps[call.kind] = step
        else:
            self._refusal = "it computes something else with a static cache"
        return output

    def _trim(self) -> None:
        """Drop the steps that were used longest ago."""
        steps = self._steps
        while len(steps) >= _MOST_STEPS or sum(step.cache.nbytes for step in steps.values()) > _KEPT_BYTES:
            steps.popitem(last=False)


def quantized_head(model: Any) -> nn.Module:
    """An 8-bit copy. The model keeps its own, which may also be its embedding."""
    head = model.get_output_embeddings()
    return head if isinstance(head, QuantLinear) else QuantLinear(head, torch.int8)
