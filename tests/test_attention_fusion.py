"""The rotary kernel's codes for 8-bit attention: the operator, and the rule that calls it."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from test_attention import BF16, error, exact
from test_fusion import DEVICE, POSITIONED, rewritten

import onepass
from onepass.attention import ops
from onepass.attention.positioned import positioned_attention
from onepass.fusion import rotary
from onepass.rotary.segments import NO_NORM


def turned(x, weight, cos, sin, eps, interleaved):
    """In float64, as complex numbers."""
    x = x.double()
    if eps != NO_NORM:
        x = x / (x.square().mean((-2, -1) if weight.dim() == 2 else -1, keepdim=True) + eps).sqrt() * weight
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(32), slice(32, None))
    z = torch.complex(x[..., first], x[..., second]) * torch.complex(cos[:, :, None, first], sin[:, :, None, first])
    x[..., first], x[..., second] = z.real, z.imag
    return x


def segment(on, tokens, heads, norm, interleaved):
    x, angles = on.randn(2, tokens, 2, heads, 64, dtype=BF16)[:, :, 1], on.randn(1 if norm else 2, tokens, 32)
    angles[..., 0] = 0
    angles = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 1, 2)
    weight = norm and 1 + on.randn(*[heads] * (norm == "token"), 64, dtype=BF16) / 8
    return x * 3 if norm else x, weight, angles.cos(), angles.sin(), 0.1 if norm else NO_NORM


@pytest.mark.parametrize(
    ("lengths", "norm", "interleaved", "masked"),
    [((150,), "token", True, False), ((37, 163), "head", True, True), ((130,), None, False, False)],
)
@pytest.mark.parametrize("on", ["triton", "reference"], indirect=True)
def test_the_operator(on, lengths, norm, interleaved, masked):
    lengths, key_heads = [each * (9 if GPU else 1) for each in lengths], 2 if norm else 1
    queries, keys = ([segment(on, n, heads, norm, interleaved) for n in lengths] for heads in (2, key_heads))
    if not norm:
        keys[0][0][..., 0] += 40  # which the angles leave in place, and the mean takes out
    q, k = (torch.cat([turned(*each, interleaved) for each in part], 1).transpose(1, 2) for part in (queries, keys))
    v = on.randn(2, key_heads, sum(lengths), 64, dtype=BF16)
    mask = on(torch.rand(2, sum(lengths)) < 0.8) if masked else None
    if masked:
        keys[0][0][~mask[:, : lengths[0]]] = torch.nan
    lists = map(list, zip(*queries, *keys, strict=True))
    got = positioned_attention(*lists, len(lengths), interleaved, v, mask, not norm, 0.125, torch.int8)
    assert error(got, exact(q, k, v, None if mask is None else mask[:, None, None], not norm)) < 0.02


@pytest.mark.parametrize("keys_are_kept", [False, True])
def test_the_rule(monkeypatch, keys_are_kept):
    monkeypatch.setattr(rotary, "DEVICES", (DEVICE,))
    monkeypatch.setattr(ops, "_unprofitable", lambda request: None)
    monkeypatch.setattr(ops, "_too_small", OrderedDict())

    def block(q, k, v, weight, cos, sin):
        q, k = (F.rms_norm(x, (64,), weight).transpose(1, 2) for x in (q, k))
        q, k = (x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin for x in (q, k))
        y = onepass.attention(q, k, v.transpose(1, 2), is_causal=True, values="int8").transpose(1, 2).flatten(2) * 2
        return (y, k) if keys_are_kept else (y,)

    angles = torch.randn(100, 32, device=DEVICE).repeat(1, 2)
    args = (
        *torch.randn(3, 2, 100, 2, 64, device=DEVICE),
        torch.rand(64, device=DEVICE) + 0.5,
        angles.cos(),
        angles.sin(),
    )
    (got, *_), counts = rewritten(block, *(each.to(BF16) for each in args))
    assert counts[POSITIONED] == (not keys_are_kept) and error(got, block(*args)[0].double()) < 0.025
