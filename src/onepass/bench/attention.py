"""Benchmarks of 8-bit attention, from bfloat16 to bfloat16. Shapes are heads x tokens x channels."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import onepass
from onepass.attention import plan
from onepass.bench.case import Case, Race, installed, relative_error
from onepass.runtime import control, device

_CHECKED = 256  # queries of the last head that are compared with float64


class Shape(NamedTuple):
    heads: int
    tokens: int
    channels: int = 128
    key_heads: int | None = None
    causal: bool = False

    @property
    def label(self) -> str:
        grouped = f", {self.key_heads} key heads" if self.key_heads else ""
        return f"{self.heads}x{self.tokens}x{self.channels}{', causal' * self.causal}{grouped}"


SHAPES = [Shape(24, 4608), Shape(32, 8192), Shape(32, 8192, 128, 8, True), Shape(12, 32760), Shape(30, 17776, 64)]


def _by(backend: SDPBackend, *tensors: Any, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*tensors, **options)


def _forced(tile: plan.Tile | None, *tensors: Tensor, **options: Any) -> Tensor:
    with control.under(control.Control(forced="triton", plan=tile)):
        return onepass.attention(*tensors, **options)


def race(shape: Shape, where: torch.device) -> Race:
    heads = shape.heads, *[shape.key_heads or shape.heads] * 2
    q, k, v = (torch.randn(1, each, shape.tokens, shape.channels, dtype=torch.bfloat16, device=where) for each in heads)
    options: dict[str, Any] = {"is_causal": shape.causal, "enable_gqa": shape.key_heads is not None}
    ours = partial(onepass.attention, q, k, v, **options)

    def error() -> float:
        rows = torch.linspace(0, shape.tokens - 1, _CHECKED, device=where).long()
        seen = torch.arange(shape.tokens, device=where) <= rows[:, None] if shape.causal else None
        true = F.scaled_dot_product_attention(q[0, -1, rows].double(), k[0, -1].double(), v[0, -1].double(), seen)
        return relative_error([ours()[0, -1, rows]], [true])

    peers: dict[str, Any] = {"eager": lambda: partial(F.scaled_dot_product_attention, q, k, v, **options)}
    if where.type == "cuda":
        peers["cuDNN"] = lambda: partial(_by, SDPBackend.CUDNN_ATTENTION, q, k, v, **options)
        peers["flash"] = lambda: partial(_by, SDPBackend.FLASH_ATTENTION, q, k, v, **options)
        if (gpu := device.facts(q.get_device())).sm == 90:
            peers["INT8 values"] = lambda: partial(_forced, None, q, k, v, values="int8", **options)
            peers["portable"] = lambda: partial(_forced, plan.portable_tile(shape.channels, gpu), q, k, v, **options)
    if sage := installed("sageattention", where):
        peers["SageAttention"] = lambda: partial(sage.sageattn, q, k.clone(), v, is_causal=shape.causal)
    return Race(ours, error, 0.04, peers)


def cases(where: torch.device, quick: bool) -> Iterator[Case]:
    """On a CPU, `attention` is PyTorch's own."""
    for shape in [Shape(2, 256, 64)] if where.type != "cuda" else SHAPES[:1] if quick else SHAPES:
        yield Case("attention", shape.label, partial(race, shape, where))
