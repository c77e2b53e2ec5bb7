"""The operator that a compiled graph calls where q and k come straight from the rotary kernel."""

import importlib
from typing import Any

import torch
from torch import Tensor

from onepass.attention.arguments import AttentionArgs, Segment
from onepass.attention.ops import quantized_attention
from onepass.rotary.segments import rotary
from onepass.runtime import device


def _allocate(inputs: list[Tensor], weights: Any, cos: Any, sin: Any, eps: Any, of_queries: int, *rest: Any) -> Tensor:
    (B, _, heads, D), (_, v, *_) = inputs[0].shape, rest
    return v.new_empty((B, sum(x.shape[1] for x in inputs[:of_queries]), heads, D)).transpose(1, 2)


def _run(*args: Any) -> Tensor:
    inputs, weights, cos, sin, eps, of_queries, interleaved, v, *options = args
    segments, out = list(map(Segment, inputs, weights, cos, sin, eps)), _allocate(*args)
    queries, keys, launcher = segments[:of_queries], segments[of_queries:], "onepass.attention.gpu.launcher"
    backend = quantized_attention.binder(v.device)
    if backend is not None and backend.__module__ == launcher and out.numel() and v.numel():
        with device.on_device(v.get_device()):
            importlib.import_module(launcher).positioned_attention(
                queries, keys, interleaved, AttentionArgs(v, v, v, *options), out
            )
        return out
    q, k = (
        rotary(*map(list, zip(*each, strict=True)), interleaved, v.dtype).transpose(1, 2) for each in (queries, keys)
    )
    return out.copy_(quantized_attention(q, k, v, *options))


# The lists are `rotary`'s, first for the segments of q and then for those of k. From v on, the arguments are those of
# `attention`. Heads have 64 or 128 channels.
torch.library.define(
    "onepass::positioned_attention",
    "(Tensor[] inputs, Tensor?[] weights, Tensor[] cos, Tensor[] sin, float[] eps, int of_queries, bool interleaved,"
    " Tensor v, Tensor? mask, bool causal, float scale, ScalarType? values) -> Tensor",
)
torch.library.impl("onepass::positioned_attention", "default", _run)
torch.library.register_fake("onepass::positioned_attention", _allocate)
positioned_attention = torch.ops.onepass.positioned_attention.default
