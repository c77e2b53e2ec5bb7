"""Runs PyTorch Geometric's point models and transforms on onepass, with or without pyg-lib. Call `register()` once.

The operators behave on every device as pyg-lib's do on a GPU. `num_workers` is ignored, as PyTorch's threads are used.
"""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from onepass.integrations import _edges
from onepass.runtime.operator import unknown_size

__all__ = ["register"]


class _Pair(NamedTuple):
    x: Tensor
    y: Tensor
    x_offsets: Tensor | None
    y_offsets: Tensor | None


def _pair(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> _Pair:
    """PyG leaves out the clouds at the end of a batch that are empty."""
    x, y = _edges.pair(x, y)
    count = max(2 if ptr is None else len(ptr) for ptr in (ptr_x, ptr_y))
    if count <= 2:
        return _Pair(x, y, None, None)
    if ptr_x is None or ptr_y is None:
        missing = "ptr_x" if ptr_x is None else "ptr_y"
        raise ValueError(f"{missing} must be a tensor when there are {count - 1} clouds, got None")
    ptr_x, ptr_y = (torch.cat([ptr, ptr[-1:].expand(count - len(ptr))]) for ptr in (ptr_x, ptr_y))
    return _Pair(x, y, ptr_x, ptr_y)


def _fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    shares = torch.tensor(ratio, dtype=torch.float32, device=src.device)
    return _edges.fps(_edges.points("src", src), ptr, shares, random_start)


def _knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    return _edges.knn(*_pair(x, y, ptr_x, ptr_y), k, cosine)


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    return _edges.radius(*_pair(x, y, ptr_x, ptr_y), r, max_num_neighbors, ignore_same_index)


def _nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None) -> Tensor:
    return _edges.nearest(*_pair(x, y, ptr_x, ptr_y))


def _grid_cluster(pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None) -> Tensor:
    return _edges.grid_cluster(pos, size, start, end)


class _Operator(NamedTuple):
    function: Callable[..., Tensor]
    arguments: str
    shape: Callable[[Tensor], tuple[int, ...]]  # of the result, given the first argument


_PAIR = "Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None"
_OPERATORS = {
    "fps": _Operator(
        _fps, "Tensor src, Tensor ptr, float ratio=0.5, bool random_start=True", lambda src: (unknown_size(src),)
    ),
    "knn": _Operator(_knn, f"{_PAIR}, int k=1, bool cosine=False, int num_workers=1", lambda x: (2, unknown_size(x))),
    "radius": _Operator(
        _radius,
        f"{_PAIR}, float r=1.0, int max_num_neighbors=32, int num_workers=1, bool ignore_same_index=False",
        lambda x: (2, unknown_size(x)),
    ),
    "nearest": _Operator(_nearest, _PAIR, lambda x: x.shape[:1]),
    "grid_cluster": _Operator(
        _grid_cluster, "Tensor pos, Tensor size, Tensor? start=None, Tensor? end=None", lambda pos: pos.shape[:1]
    ),
}


def _define(library: torch.library.Library, name: str, operator: _Operator) -> None:
    def fake(first: Tensor, *args: object) -> Tensor:
        return first.new_empty(operator.shape(first), dtype=torch.int64)

    library.define(f"{name}({operator.arguments}) -> Tensor")
    library.impl(name, operator.function, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"pyg::{name}", fake, lib=library)


@cache  # which also keeps the library, and so its operators, alive
def _library() -> torch.library.Library:
    library = torch.library.Library("pyg", "FRAGMENT")
    for name, operator in _OPERATORS.items():
        if not hasattr(torch.ops.pyg, name):
            _define(library, name, operator)
            continue
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in "CPU", "CUDA":
                library.impl(name, operator.function, key, allow_override=True)
    return library


def register() -> None:
    """Serve `fps`, `knn`, `radius`, `nearest` and `grid_cluster` of `torch.ops.pyg`, and tell PyG that they exist."""
    flags = import_module("torch_geometric.typing")  # first, as it loads pyg-lib, which could not define them after us
    _library()
    for name in _OPERATORS:
        setattr(flags, f"WITH_{name.upper()}", True)
