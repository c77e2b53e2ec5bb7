"""Attention over a cache in plain PyTorch."""

import torch
from torch import Tensor


def decode_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    grouped, seen = q.float().unflatten(1, (k.shape[1], -1)), mask[:, None, None, :]
    scores = (grouped @ k.float().mT * scale).masked_fill(~seen, -torch.inf)
    weights = scores.softmax(-1).masked_fill(~seen, 0)
    return (weights @ v.float().masked_fill(~seen.mT, 0)).flatten(1, 2).to(q.dtype)
