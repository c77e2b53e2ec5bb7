"""Turning a model's linear layers and experts into quantised ones, and fusing the blocks around them."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from onepass.models import blocks, experts, offloading
from onepass.models.attention import switch_attention
from onepass.models.blocks.patches import swap_patches
from onepass.models.libraries import make_savable, place
from onepass.models.names import ancestry, checked_model, dotted
from onepass.models.recipe import Recipe, Target
from onepass.models.report import Report, converted_share, described
from onepass.models.swap import accelerate
from onepass.models.trace import Unknown
from onepass.nn.experts import QuantExperts
from onepass.nn.holder import CodesHolder
from onepass.nn.linear import QuantLinear
from onepass.quant import Quantized


def _without_fast_path(module: Any) -> None:
    """PyTorch's encoder would hand the weights to a kernel of its own, unless these say that it cannot."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def _unknown_blocks(model: nn.Module, report: Report) -> list[str]:
    """The outermost members of module lists that hold several 8-bit layers, and no block that `report` names."""
    named = {
        name
        for name in report.swapped | report.left
        if not isinstance(model.get_submodule(name), (QuantLinear, QuantExperts))
    }
    holders = {above for name in named for above in ancestry(name)}
    found: dict[str, None] = {}
    for path, module in model.named_modules():
        for child, block in module.named_children() if isinstance(module, (nn.ModuleList, nn.Sequential)) else ():
            name, layers = dotted(path, child), sum(isinstance(inner, QuantLinear) for inner in block.modules())
            if (
                layers > 1
                and name not in holders
                and not any(each in found or each in named for each in ancestry(name))
            ):
                found[name] = None
    return list(found)


def _stacked_experts(model: nn.Module) -> list[str]:
    """Modules with a stack of matrices as one parameter. A convolution's kernel, or a table of positions, is none."""
    return [
        name
        for name, module in model.named_modules()
        if not hasattr(module, "kernel_size")
        and not isinstance(module, CodesHolder)
        and any(each.dim() == 3 and len(each) > 1 and min(each.shape[1:]) >= 16 for each in module.parameters(False))
    ]


def fuse_blocks(model: nn.Module, recipe: Recipe | None = None) -> Report:
    """Fuse the known blocks around the `QuantLinear` layers that `model` has now, and `accelerate` the rest."""
    report, skipped, plans = Report(), set(), blocks.Plans()
    for name, module in model.named_modules():
        for child in swap_patches(module):
            report.swapped[dotted(name, child)] = "a matrix product, in its own type"
        if isinstance(module, QuantExperts):
            report.swapped[name] = described(module)
        elif isinstance(module, QuantLinear):
            report.swapped[name] = described(module)
            if recipe is not None and recipe.quantize_grad:
                module.quantize_grad = True
        elif any(isinstance(inner, QuantLinear) for inner in module.modules()):
            _without_fast_path(module)
            try:
                if (plan := plans.of(module)) is not None:
                    blocks.follow(module, plan)
                    report.swapped[name] = plan.title
                    skipped |= {name, *(dotted(name, m.path) for m in plan.members.values() if m.cls)}
            except Unknown as reason:
                report.left[name] = f"not fused: {reason}"
    report.left |= dict.fromkeys(_unknown_blocks(model, report), "not fused: it is not of a known kind")
    for name in _stacked_experts(model):
        why = "" if experts.is_experts(model.get_submodule(name)) else ", as it is not of transformers' interface"
        report.left[name] = "its experts stay in floats" + why
    report.share = converted_share(model)
    rest = accelerate(model)  # within fused blocks too, for the calls that they leave to their own forward
    report._classes = rest._classes
    for ours, theirs in (report.swapped, rest.swapped), (report.left, rest.left):
        ours |= {name: outcome for name, outcome in theirs.items() if name not in skipped and name not in ours}
    if recipe is not None and recipe.attention:
        switch_attention(model, report)
    make_savable(model, recipe)
    return report


def converted_experts(recipe: Recipe, ready: Mapping[str, Quantized], module: nn.Module) -> QuantExperts:
    """`ready` has any stacks that were quantised as they were read."""
    weights = {
        role: ready[role].to(getattr(module, layout.name).device)
        if role in ready
        else recipe.stack(getattr(module, layout.name), layout)
        for role, layout in experts.layouts(module).items()
    }
    return experts.ConvertedExperts.around(module, weights, experts.biases_of(module), recipe.inputs)


def convert(model: nn.Module, recipe: Recipe, targets: Iterable[Target]) -> None:
    for names, rotation in targets:  # by name, so that nothing here keeps a replaced layer alive
        if experts.is_experts(model.get_submodule(names[0])):
            make: Any = partial(converted_experts, recipe, {})
        else:
            make = partial(QuantLinear, dtype=recipe.dtype, per=recipe.per, inputs=recipe.inputs, rotation=rotation)
        place(model, names, offloading.converted(model.get_submodule(names[0]), make))


def quantize_model(
    model: nn.Module,
    dtype: torch.dtype | str,
    *,
    skip: str | Iterable[str] = (),
    min_features: int = 256,
    rotate: bool = True,
    quantize_grad: bool = False,
    attention: bool = False,
    group_size: int | None = None,
    quantize_inputs: bool | None = None,
) -> Report:
    """Quantises the linear layers and the experts of `model` and fuses its known blocks, in place. Returns a report.

    Embeddings, heads and routers are left, as are layers with fewer than `min_features` inputs or outputs. `skip`
    leaves more: each is a module's name, the end of one, or a glob, and covers all within that module. INT8 is rotated,
    unless `rotate` is False. `quantize_grad` makes the backward's GEMM 8-bit too, for a second copy of each weight.
    `attention` runs the attention of transformers' and diffusers' models in 8 bits, where that is faster.

    `dtype` may also be "int4", in groups of `group_size`, "nvfp4", "mxfp4" or "mxfp8". Those leave inputs in 16 bits
    and the 8-bit types quantise them, unless `quantize_inputs` says otherwise.
    """
    checked_model(model)
    recipe = Recipe.checked(dtype, skip, min_features, rotate, quantize_grad, attention, group_size, quantize_inputs)
    chosen, left = recipe.targets(model)
    convert(model, recipe, chosen)
    report = fuse_blocks(model, recipe)
    report.left = left | report.left | left
    return report
