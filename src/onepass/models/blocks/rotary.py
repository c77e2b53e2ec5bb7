"""Putting the kernel in the place of transformers' rotary function, for one forward and no other."""

from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

import torch

from onepass.models.trace import PLAIN
from onepass.rotary import reference, rotary_into

_ROTARY = "apply_rotary_pos_emb"


def _rotary(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4 or kwargs or not all(type(x) in PLAIN for x in args):
        return original(*args, **kwargs)
    q, k, cos, sin = args
    if q.dim() == k.dim() == 4 and all(x.dtype == q.dtype and x.device == q.device for x in args):
        B, _, T, D = q.shape
        if k.shape == (B, k.shape[1], T, D) and sin.shape == cos.shape in ((B, T, D), (1, T, D)) and D % 2 == 0:
            results = q.new_empty(B, T, q.shape[1], D), k.new_empty(B, T, k.shape[1], D)
            rotary_into(q.transpose(1, 2), k.transpose(1, 2), None, None, cos, sin, None, False, *results)
            return results[0].transpose(1, 2), results[1].transpose(1, 2)
    return original(*args)


def _turns_halves(function: Any) -> bool:
    generator = torch.Generator().manual_seed(0)
    q, k, cos, sin = torch.rand(4, 2, 3, 5, 8, generator=generator, dtype=torch.float32, device="cpu")
    cos, sin = cos[:, 0], sin[:, 0]
    wanted = [reference.rotated(x.transpose(1, 2), None, cos, sin, None, False).transpose(1, 2) for x in (q, k)]
    try:
        return all(torch.allclose(a, b, atol=1e-5) for a, b in zip(function(q, k, cos, sin), wanted, strict=True))
    except Exception:
        return False


@cache
def with_rotary(forward: Any) -> Any:
    """A copy of `forward`, and of its decorators, that finds our kernel under the name of transformers' function."""
    if not isinstance(forward, FunctionType):
        return forward
    names, cells = forward.__globals__, forward.__closure__
    if (inner := getattr(forward, "__wrapped__", None)) is not None:
        cells = tuple(CellType(with_rotary(inner)) if cell.cell_contents is inner else cell for cell in cells or ())
    elif _ROTARY in forward.__code__.co_names and _turns_halves(names.get(_ROTARY)):
        names = names | {_ROTARY: partial(_rotary, names[_ROTARY])}
    else:
        return forward
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, cells)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy
