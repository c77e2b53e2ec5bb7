"""Running the graph rules without Inductor, which takes many seconds for each graph, and judging a model's blocks."""

import contextlib
from collections import Counter
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.utils._pytree import tree_leaves, tree_map_only

import onepass
from onepass import fusion
from onepass.fusion import rotary
from onepass.runtime.compat import compiler


def as_it_is(rules):
    """A backend that runs a rewritten graph node by node."""

    def rewrite(functional, inputs):
        rules(functional.graph)
        functional.recompile()
        return functional

    return aot_autograd(fw_compiler=rewrite, decompositions=select_decomp_table())


@contextlib.contextmanager
def without_inductor():
    """For `onepass.compile`, with the rotary rule on CPUs too. Gets the counts of each graph."""
    counts, rewrite = [], fusion.rewrite
    torch.compiler.reset()
    with (
        patch.object(compiler, "inductor", lambda module, inputs, rules: as_it_is(rules)(module, inputs)),
        patch.object(fusion, "rewrite", lambda graph: counts.append(rewrite(graph)) or counts[-1]),
        patch.object(rotary, "DEVICES", ("cpu", "cuda")),
    ):
        yield counts


class Verdict(NamedTuple):
    error: float  # the worst of any kind of block, as a share of what it adds to its input
    planned: bool  # whether `quantize_model` fused blocks
    rules: Counter


def _floats(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and each.is_floating_point()]


def _copied(values):
    return tree_map_only(torch.Tensor, torch.clone, values)


@torch.no_grad()
def judged(model, call):
    """Convert and compile a model, and give the first block of each kind the same arguments with and without that."""
    onepass.quantize_model(model, torch.int8, min_features=16)
    calls, errors = {}, []

    def record(block, args, kwargs):
        calls.setdefault(type(block), (block, _copied((args, kwargs))))

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        call(model)
    with without_inductor() as counts:
        onepass.compile(model)
        for block, given in calls.values():
            if {"_fusion", "_dynamic_shapes"}.isdisjoint(vars(block)):
                continue
            (args, kwargs), (others, options) = _copied(given), _copied(given)
            got, true = _floats(block(*args, **kwargs)), _floats(type(block).forward(block, *others, **options))
            for ours, theirs in zip(got, true, strict=True):
                added = [theirs - each for each in _floats(given) if each.shape == theirs.shape] + [theirs]
                errors.append(float((ours - theirs).norm() / min(map(torch.norm, added)).clamp(min=1e-6)))
    planned = any("_fusion" in vars(module) for module in model.modules())
    return Verdict(float(torch.tensor([0.0, *errors]).max()), planned, sum(counts, Counter()))
