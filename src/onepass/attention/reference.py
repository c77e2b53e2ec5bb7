"""Attention in plain PyTorch: in 8 bits, as `constants.py` defines it, and over a cache."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from onepass.attention import constants
from onepass.attention.arguments import AttentionArgs
from onepass.attention.constants import BLOCK, GROUPS, LEAST


def decode_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    grouped, seen = q.float().unflatten(1, (k.shape[1], -1)), mask[:, None, None, :]
    scores = (grouped @ k.float().mT * scale).masked_fill(~seen, -torch.inf)
    weights = scores.softmax(-1).masked_fill(~seen, 0)
    return (weights @ v.float().masked_fill(~seen.mT, 0)).flatten(1, 2).to(q.dtype)


def _rotated(x: Tensor) -> Tensor:
    width, matrix = constants.padded_width(x.shape[-1]), x.new_ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    signs = x.new_tensor(
        [-1 if constants.SIGNS >> channel % (width // 2) % 31 & 1 else 1 for channel in range(x.shape[-1])]
    )
    return (x * signs) @ matrix[: x.shape[-1]] * width**-0.5


def _amax(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True).clamp_min(LEAST)


def _rounded_rows(x: Tensor, amax: Tensor) -> Tensor:
    return (x / (amax / 127)).round() * (amax / 127)


def _rounded_keys(k: Tensor, hidden: Tensor) -> Tensor:
    shape = -1, BLOCK // (2 * GROUPS), GROUPS, 2
    own, hides = _amax(k).unflatten(2, shape), hidden.unflatten(2, shape)
    stands_out = own > constants.STANDS_OUT * own.mean((3, 5), keepdim=True)
    irregular = (hides | stands_out).any((3, 5), keepdim=True)
    return _rounded_rows(k, torch.where(irregular, own, own.amax((3, 5), keepdim=True)).flatten(2, 5))


def _rounded_values(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        return x.round()
    return (x - (x.to(dtype).float() - x).mean(2, keepdim=True)).clamp(-448, 448).to(dtype).float()


def _rounded_weights(logs: Tensor, dtype: torch.dtype) -> Tensor:
    """From their natural logarithms, of which the largest is 0. FP8 codes are linear here in every block."""
    if dtype == torch.int8:
        return (logs.exp() * constants.TOP_INT8_WEIGHT).round()
    codes = (constants.TOP_FP8_CODE + logs * (8 / math.log(2))).round().clamp_min(0)
    return codes.nan_to_num(0).to(torch.uint8).view(dtype).float()


def _sample(x: Tensor, shown: Tensor) -> Tensor:
    """The mean over the sample's keys that are shown. What is not finite counts as 0."""
    places = torch.arange(shown.shape[1], device=x.device)
    last = places.where(shown, 0).amax(1, keepdim=True)
    first = places.where(shown, last).amin(1, keepdim=True)
    keys = first + torch.arange(constants.SAMPLE, device=x.device) * (last + 1 - first) // constants.SAMPLE
    rows = x.take_along_dim(keys[:, None, :, None], 2).nan_to_num(0, 0, 0)
    return (rows / shown.gather(1, keys).sum(1).clamp_min(1)[:, None, None, None]).sum(2, keepdim=True)


def attention(args: AttentionArgs) -> Tensor:
    (B, _, L, _), (_, key_heads, S, _) = args.q.shape, args.k.shape
    if not (args.q.numel() and S):
        return torch.zeros_like(args.q)
    dtype, padding = args.values or torch.int8, -S % BLOCK
    shown = F.pad(args.k.new_ones((B, S), dtype=torch.bool) if args.mask is None else args.mask, (0, padding))
    hidden = ~shown[:, None, :, None]
    k, v = (F.pad(x.float(), (0, 0, 0, padding)).masked_fill(hidden, 0) for x in (args.k, args.v))

    q, k = _rotated(args.q.float()), _rotated(k)
    q = _rounded_rows(q, _amax(q)).unflatten(1, (key_heads, -1)) * args.scale
    k = _rounded_keys((k - _sample(k, shown)).masked_fill(hidden, 0), hidden)
    sizes = _sample(v.abs(), shown)
    sizes = (sizes / sizes.amax(-1, keepdim=True)).nan_to_num(1).clamp_min(constants.LEAST_CHANNEL)
    largest_value = 127 if dtype == torch.int8 else 448

    rows, cols = torch.arange(L, device=q.device)[:, None], torch.arange(BLOCK, device=q.device)
    top = q.new_full((*q.shape[:-1], 1), -1e30)
    acc, total = q.new_zeros((*q.shape[:-1], v.shape[-1])), torch.zeros_like(top)
    for start in range(0, S, BLOCK):
        block = slice(start, start + BLOCK)
        seen = shown[:, None, None, None, block] & (start + cols <= rows if args.causal else True)
        scores = (q @ k[:, :, None, block].mT).masked_fill(~seen, -torch.inf)
        highest = scores.amax(-1, keepdim=True).clamp_min(-1e30)
        codes, values = _rounded_weights(scores - highest, dtype), v[:, :, block] / sizes
        scale = _amax(values).amax(2, keepdim=True) / largest_value
        part = codes @ (_rounded_values(values / scale, dtype) * scale * sizes)[:, :, None]
        higher = torch.maximum(top, highest)
        old, new, top = (top - higher).exp(), (highest - higher).exp(), higher
        acc = acc * old + part.where(seen.any(-1, keepdim=True), 0) * new
        total = total * old + codes.sum(-1, keepdim=True) * new
    return (acc / total.where(total != 0, 1)).flatten(1, 2).to(args.q.dtype)
