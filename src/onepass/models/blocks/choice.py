"""Which linear layers and experts are quantised, and why the others do not."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from onepass.models import experts
from onepass.models.blocks.direct_reads import read_directly
from onepass.models.names import ancestry, dotted
from onepass.models.offloading import is_offloaded_whole, placing_hook
from onepass.models.trace import PLAIN
from onepass.nn.experts import QuantExperts
from onepass.nn.linear import is_linear, weight_of
from onepass.nn.swapping import has_foreign_forward, is_observed
from onepass.runtime import checks
from onepass.runtime.compat import modules

_HEAD = re.compile(r"(lm_|mlm_)?heads?(_dist)?|classifier|score|qa_outputs")
_ROUTER = re.compile(r"router|(^|\.)gate($|\.)")
TIED, KEPT_IN_FLOAT32 = "its weight is tied to another module's", "it is kept in float32 in a float16 model"


def _matches(name: str, pattern: str) -> bool:
    return bool(name) and (fnmatchcase(name, pattern) or fnmatchcase(name, "*." + pattern))


def _patterns(skip: Sequence[str], names: Iterable[str]) -> Sequence[str]:
    for pattern in skip:
        if not any(_matches(name, pattern) for name in names):
            raise ValueError(f"skip must hold names or globs that match model.named_modules(), got {pattern!r}")
    return skip


class Choice:
    """`chosen` lists the names that each layer to convert goes by, and `left` the reasons for the others."""

    def __init__(self, model: nn.Module, skip: Sequence[str], min_features: int) -> None:
        if is_linear(model):
            raise TypeError("model must hold its linear layers, got a bare one: use onepass.nn.QuantLinear(model)")
        if experts.is_experts(model):
            raise TypeError("model must hold its experts, got a bare module of them: use onepass.nn.QuantExperts")
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._patterns, self._least = _patterns(skip, self._modules), min_features
        self._heads, self._owners, names = set(), defaultdict(set), defaultdict(list)
        for name, module in self._modules.items():
            names[module].append(name)
            for parameter in module.parameters(recurse=False):
                self._owners[id(parameter)].add(module)
            for getter in "get_output_embeddings", "get_classifier":
                with suppress(AttributeError, NotImplementedError, TypeError):
                    self._heads.add(getattr(module, getter)())
        self._narrow = any(parameter.dtype == torch.float16 for parameter in model.parameters())
        self.chosen: list[list[str]] = []
        self.left: dict[str, str] = {}
        for module, known_as in names.items():
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
                self.left[known_as[0]] = "it is an embedding"
            elif is_linear(module) or experts.is_experts(module):
                nature = self._by_nature(module) if is_linear(module) else self._of_experts(module)
                reasons = [*map(self._by_place, known_as), nature]
                if reason := next(filter(None, reasons), None):
                    self.left[known_as[0]] = reason
                else:
                    self.chosen.append(known_as)
        del self._modules, self._heads, self._owners  # or they would keep the weights that are replaced

    def _by_place(self, name: str) -> str | None:
        line = ancestry(name)
        for pattern in self._patterns:
            if any(_matches(above, pattern) for above in line):
                return f"skip has {pattern!r}"
        if any(self._modules[above] in self._heads or _HEAD.fullmatch(above.rpartition(".")[2]) for above in line):
            return "it is a head"
        if self._is_router(line):
            return "it is a router"
        for above, below in pairwise(line):
            holder = self._modules[above]
            if is_offloaded_whole(holder):
                return f"{type(holder).__name__} is offloaded as a whole"
            # A layer of PEFT's holds the model's own beside what it trains.
            own = next((each for each in ("base_layer", "original_module") if each in modules.children(holder)), None)
            if own and below != dotted(above, own):
                return "it is part of an adapter"
        return None if experts.is_experts(self._modules[name]) else read_directly(self._modules, name)

    def _is_router(self, line: list[str]) -> bool:
        """It gives a score for each of the experts beside it, or beside the module that holds it."""
        layer = self._modules[line[-1]]
        beside = [each for above in line[-3:-1] for each in self._modules[above].children()] if is_linear(layer) else []
        counts = [
            experts.shapes(each)["down"][0]
            for each in beside
            if isinstance(each, QuantExperts) or experts.is_experts(each)
        ]
        return getattr(layer, "out_features", None) in counts and bool(
            _ROUTER.search(".".join(line[-1].split(".")[-2:]))
        )

    def _of_experts(self, module: Any) -> str | None:
        if reason := experts.obstacle(module):
            return reason
        if self._has_hooks(module):
            return "it has hooks"
        if getattr(placing_hook(module), "offload", False) and getattr(module, "has_post_expert_norm", False):
            return "it is offloaded, and has a norm after its experts"
        stacks = [getattr(module, layout.name) for layout in experts.layouts(module).values()]
        return next(filter(None, (self._by_weight(stack, stack, stack.shape[1:]) for stack in stacks)), None)

    @staticmethod
    def _has_hooks(layer: nn.Module) -> bool:
        observed = (
            modules.has_forward_hooks(layer) or has_foreign_forward(layer)
            if placing_hook(layer)
            else is_observed(layer)
        )
        return modules.KNOWN and (observed or modules.has_backward_hooks(layer))

    def _by_nature(self, layer: Any) -> str | None:
        cls = type(layer)
        if is_parametrized(layer):
            return "its weight is parametrized"
        if isinstance(layer, nn.Linear) and (
            cls.forward is not nn.Linear.forward or cls.__call__ is not nn.Module.__call__
        ):
            return "it has a forward of its own"
        if self._has_hooks(layer):
            return "it has hooks"
        weight = weight_of(layer)
        return self._by_weight(layer.weight, weight, () if weight is None else weight.shape[1:])

    def _by_weight(self, stored: Any, weight: Any, widths: Sequence[int]) -> str | None:
        """`widths` are the sizes that are inputs of a GEMM."""
        if weight is None or type(stored) not in PLAIN or weight.dtype not in checks.FLOATS or weight.is_sparse:
            return "its weight is not a plain float tensor"
        if len(self._owners[id(stored)]) > 1:
            return TIED
        if self._narrow and weight.dtype == torch.float32:
            return KEPT_IN_FLOAT32
        if min(weight.shape[-2:]) < max(self._least, 1):
            return f"it has fewer than {max(self._least, 1)} inputs or outputs"
        return "its inputs are not a multiple of 16" if any(width % 16 for width in widths) else None
