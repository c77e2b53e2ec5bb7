"""Checking that a plan computes what its block does, on a twin whose layers and attention are cheap stubs.

Names prove nothing: Granite's block has Llama's children, and scales its branches.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from onepass.models.blocks.attention import Attending
from onepass.models.blocks.plan import Plan
from onepass.models.names import dotted
from onepass.models.trace import Unknown
from onepass.nn import fused
from onepass.nn.swapping import Method
from onepass.runtime import control
from onepass.runtime.compat import modules

_OTHER = "it computes something other than the block that it resembles"


class _Stub(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Twin:
    def __init__(self, block: nn.Module, plan: Plan, training: bool, gain: float, bare: bool) -> None:
        self._plan, self._training, self._gain, self._bare = plan, training, gain, bare
        self._kinds = {"": "holder"} | {member.path: member.kind for member in plan.members.values()}
        self._generator = torch.Generator().manual_seed(0)
        self.seen: list[dict[str, Any]] = []  # what each call of the attention was given
        self.keywords: list[str | None] = []
        self.block = self._copy(block, "")

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def _linear(self, K: int, N: int) -> nn.Module:
        picks = torch.randint(K, (2, N), generator=self._generator)
        weight, bias = self.random(2, N) * self._gain, self.random(N)
        return _Stub(lambda x: (x.view(*x.shape[:-1], K)[..., picks] * weight).sum(-2) + bias)

    def _attention(self, module: nn.Module) -> nn.Module:
        first, *others = list(inspect.signature(type(module).forward).parameters)[1:]

        def attend(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip((first, *others), args, strict=False)) | kwargs
            y = given.pop(first).roll((1, 1), (1, 2)) * self._gain
            self.seen.append({name: value for name, value in given.items() if value is not None})
            self.keywords.append(None if args else first)
            return y if self._bare else (y, None)

        return _Stub(attend)

    def _copy(self, module: Any, path: str) -> Any:
        def refuse(*args: Any, **kwargs: Any) -> None:
            raise Unknown(f"it also calls {path}")

        kind = self._kinds.get(path)
        if kind == "attention":
            return self._attention(module)
        if kind is None or kind == "linear":
            sizes = fused.sizes(module)
            return self._linear(*sizes) if kind and sizes else _Stub(refuse)
        twin = object.__new__(type(module))
        nn.Module.__init__(twin)
        own = {name: value for name, value in modules.settings_of(module).items() if not isinstance(value, Method)}
        for name in "forward", "_old_forward", "_hf_hook":
            own.pop(name, None)
        vars(twin).update(own, training=self._training and kind != "dropout", gradient_checkpointing=False)
        for name, tensor in {**modules.own_parameters(module), **modules.own_buffers(module)}.items():
            twin.register_buffer(name, None if tensor is None else self.random(*tensor.shape))
        for name, child in modules.children(module).items():
            twin.add_module(name, None if child is None else self._copy(child, dotted(path, name)))
        if "processor" in own:  # diffusers' may be set to a kernel that needs a GPU
            twin.processor = type(module.processor)()
            twin.processor._attention_backend = "native"
        return twin


def _alike(ours: Any, theirs: Any) -> bool:
    if type(ours) is tuple:
        return type(theirs) is tuple and len(ours) == len(theirs) and all(map(_alike, ours, theirs))
    same = isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.shape == theirs.shape
    return same and bool((ours - theirs).norm() <= 1e-4 * theirs.norm())


def _own_result(twin: _Twin, given: dict[str, Any]) -> Any:
    try:
        return twin.block.forward(**given)
    except Unknown:
        raise
    except Exception as error:  # another library's code, which may fail in any way on stubs
        raise Unknown(_OTHER) from error


def _planned_result(plan: Plan, twin: _Twin, given: dict[str, Any]) -> Any:
    """Layers of other sizes than a plan expects raise these two. Any other error is a fault in the plan."""
    try:
        return plan.call(twin.block, (), given)
    except (RuntimeError, ValueError) as error:
        raise Unknown(_OTHER) from error


def _compare(block: nn.Module, plan: Plan, bare: bool) -> None:
    for training, gain in (True, 1.0), (False, 100.0):  # the larger values would meet any clamp
        twin = _Twin(block, plan, training, gain, bare)
        for given in plan.samples(block, twin.random):
            theirs = _own_result(twin, given)
            keywords = list(twin.keywords)
            if not _alike(_planned_result(plan, twin, given), theirs) or twin.seen[::2] != twin.seen[1::2]:
                raise Unknown(_OTHER)
            if isinstance(plan, Attending):
                plan.keyword = keywords[-1]


def verify(block: nn.Module, plan: Plan) -> None:
    reason = Unknown(_OTHER)
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        with control.under(control.Control("reference")), torch.random.fork_rng([]):
            for bare in False, True:  # whether its attention gives a tensor or a tuple
                try:
                    return _compare(block, plan, bare)
                except Unknown as found:
                    reason = found if str(reason) == _OTHER else reason
    raise reason
