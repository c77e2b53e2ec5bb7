"""The arguments of the operators of 8-bit attention."""

from typing import NamedTuple

import torch
from torch import Tensor


class AttentionArgs(NamedTuple):
    """q is (B, heads, L, D), k and v are (B, key heads, S, D), and mask is (B, S): True for the keys that count."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    causal: bool
    scale: float
    values: torch.dtype | None  # of the codes of weights and values; None leaves it to the planner


class Segment(NamedTuple):
    """A stretch of the tokens of q or k, with what `rotary` takes for it."""

    x: Tensor  # (B, tokens, heads, D)
    weight: Tensor | None
    cos: Tensor
    sin: Tensor
    eps: float  # negative for no norm
