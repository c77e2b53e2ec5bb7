"""The Numba kernel for rotary position embedding. An item is one token, of q or of k."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onepass.rotary import reference
from onepass.runtime.cpu.compile import address, kernel
from onepass.runtime.cpu.math import add_any_order, f32, outline, row
from onepass.runtime.cpu.rows import KINDS, fetch, put, release, workspace
from onepass.runtime.cpu.threads import spread


class _Place(NamedTuple):
    """Of a tensor whose rows of D are dense. Its strides are 0 where it is shared."""

    address: int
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
def _read(target: Any, place: _Place, b: int, t: int, head: int) -> None:
    fetch(target, place.address, place.kind, b * place.batch + t * place.token + head * place.head, -0.0)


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
def rotary(
    begin: int, end: int, x: _Place, weight: _Place, cos: _Place, sin: _Place, out: _Place, problem: _Problem
) -> None:
    T, heads, D, normed, eps, interleaved = problem
    token_memory, (values,) = workspace(f32(0), heads * D, (True,))
    head_memory, (weights, cosines, sines) = workspace(f32(0), D, (True, True, True))
    for item in range(begin, end):
        b, t = item // T, item % T
        _read(cosines, cos, b, t, 0)
        _read(sines, sin, b, t, 0)
        for head in range(heads):  # in order, as each fills whole vectors
            _read(row(values, head, D, D), x, b, t, head)
        for group in range(heads // normed if normed else 0):
            _normalise(row(values, group, normed * D, normed * D), eps)
        for head in range(heads):
            own = row(values, head, D, D)
            if weight.address:
                _read(weights, weight, 0, 0, head)
                for i in range(D):
                    own[i] *= weights[i]
            _turn(own, cosines, sines, interleaved)
        put(values, out.address, out.kind, b * out.batch + t * out.token)
    release(head_memory)
    release(token_memory)


def _place(tensor: Tensor | None, *strides: int) -> _Place:
    return _Place(address(tensor), 0 if tensor is None else KINDS[tensor.dtype], *strides)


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
    (B, T, _, D), tables = q.shape, (cos.contiguous(), sin.contiguous())
    angles = [_place(table, T * D * (len(table) > 1), D, 0) for table in tables]
    for x, weight, out in (q, q_weight, q_out), (k, k_weight, k_out):
        if x.numel():
            x, weight = x if x.stride(3) == 1 else x.contiguous(), weight if weight is None else weight.contiguous()
            heads, whole_token = x.shape[2], weight is not None and weight.dim() == 2
            problem = _Problem(T, heads, D, 0 if eps is None else heads if whole_token else 1, eps or 0.0, interleaved)
            inputs = _place(x, *x.stride()[:3]), _place(weight, 0, 0, D * whole_token), *angles
            spread(rotary, B * T, 4 * heads * D, *inputs, _place(out, out.stride(0), heads * D, D), problem)
