"""The Numba kernel for rotary position embedding. An item is one token, of q or of k."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onepass.rotary import reference
from onepass.runtime import control
from onepass.runtime.call_cache import remember
from onepass.runtime.cpu.compile import kernel
from onepass.runtime.cpu.math import add_any_order, f32, outline, row
from onepass.runtime.cpu.rows import KINDS, fetch, put, release, workspace
from onepass.runtime.cpu.threads import spreading

_launches: OrderedDict[tuple[Any, ...], Callable[..., None]] = OrderedDict()  # binding outlasts a token's kernel


class _Tensors(NamedTuple):
    """Something about each of the kernel's tensors."""

    x: Any
    weight: Any
    cos: Any
    sin: Any
    out: Any


class _Layout(NamedTuple):
    """Of a tensor whose rows of D are dense. Its strides are 0 where it is shared."""

    kind: int
    batch: int
    token: int
    head: int


class _Problem(NamedTuple):
    T: int
    heads: int
    D: int
    normed: int  # how many heads share a norm; 0 for none
    eps: float
    interleaved: bool


@outline
def _read(target: Any, address: int, layout: _Layout, b: int, t: int, head: int) -> None:
    fetch(target, address, layout.kind, b * layout.batch + t * layout.token + head * layout.head, -0.0)


@outline
def _normalise(values: Any, eps: float) -> None:
    total = f32(0)
    for i in range(len(values)):
        total = add_any_order(total, values[i] * values[i])
    inverse = f32(1) / np.sqrt(total / f32(len(values)) + f32(eps))
    for i in range(len(values)):
        values[i] *= inverse


@outline
def _turn(x: Any, cos: Any, sin: Any, interleaved: bool) -> None:
    half = len(x) // 2
    for i in range(half):
        first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + half)
        a, b = x[first], x[second]
        x[first], x[second] = a * cos[first] - b * sin[first], b * cos[second] + a * sin[second]


@kernel
def rotary(begin: int, end: int, at: _Tensors, layouts: _Tensors, problem: _Problem) -> None:
    x, weight, cos, sin, out = layouts
    T, heads, D, normed, eps, interleaved = problem
    token_memory, (values,) = workspace(f32(0), heads * D, (True,))
    head_memory, (weights, cosines, sines) = workspace(f32(0), D, (True, True, True))
    for item in range(begin, end):
        b, t = item // T, item % T
        _read(cosines, at.cos, cos, b, t, 0)
        _read(sines, at.sin, sin, b, t, 0)
        for head in range(heads):  # in order, as each fills whole vectors
            _read(row(values, head, D, D), at.x, x, b, t, head)
        for group in range(heads // normed if normed else 0):
            _normalise(row(values, group, normed * D, normed * D), eps)
        for head in range(heads):
            own = row(values, head, D, D)
            if at.weight:
                _read(weights, at.weight, weight, 0, 0, head)
                for i in range(D):
                    own[i] *= weights[i]
            _turn(own, cosines, sines, interleaved)
        put(values, at.out, out.kind, b * out.batch + t * out.token)
    release(head_memory)
    release(token_memory)


def _layout(tensor: Tensor | None, *strides: int) -> _Layout:
    return _Layout(0 if tensor is None else KINDS[tensor.dtype], *strides)


def _bind(given: _Tensors, eps: float | None, interleaved: bool) -> Callable[..., None]:
    x, weight, cos, sin, out = given
    (B, T, heads, D), whole_token = x.shape, weight is not None and weight.dim() == 2
    problem = _Problem(T, heads, D, 0 if eps is None else heads if whole_token else 1, eps or 0.0, interleaved)
    angles = (_layout(table, T * D * (len(table) > 1), D, 0) for table in (cos, sin))
    inputs = _layout(x, *x.stride()[:3]), _layout(weight, 0, 0, D * whole_token), *angles
    layouts = _Tensors._make([*inputs, _layout(out, out.stride(0), heads * D, D)])
    return spreading(rotary, B * T, 4 * heads * D, given, (layouts, problem))


def rotary_into(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None,
    interleaved: bool,
    q_out: Tensor,
    k_out: Tensor,
) -> None:
    if any(each is not None and each.dtype == torch.float64 for each in (q, k, q_weight, k_weight, cos, sin, q_out)):
        return reference.rotary_into(q, k, q_weight, k_weight, cos, sin, eps, interleaved, q_out, k_out)
    cos, sin = cos.contiguous(), sin.contiguous()
    shared = eps, interleaved, cos.dtype, sin.dtype, cos.shape, sin.shape
    for x, weight, out in (q, q_weight, q_out), (k, k_weight, k_out):
        if x.numel():
            x, weight = x if x.stride(3) == 1 else x.contiguous(), weight if weight is None else weight.contiguous()
            norm = None if weight is None else (weight.dtype, weight.dim())
            key = shared, norm, x.shape, x.stride(), x.dtype, out.stride(0), out.dtype
            if (launch := _launches.get(key)) is None or control.current.get() is not None:  # `explain` sees a binding
                remember(_launches, key, launch := _bind(_Tensors(x, weight, cos, sin, out), eps, interleaved))
            launch(x, weight, cos, sin, out)
