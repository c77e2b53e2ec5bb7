"""What a conversion did to a model."""

from collections import defaultdict
from dataclasses import dataclass, field

from torch.nn import Module

from onepass.nn.experts import QuantExperts
from onepass.nn.holder import CodesHolder


def described(layer: CodesHolder | QuantExperts) -> str:
    if isinstance(layer, QuantExperts):
        stepwise = layer._function is None or layer._after is not None
        return (
            f"{layer.num_experts} experts in {described(layer.gate_up)}"
            + ", with its activation or norm unfused" * stepwise
        )
    groups = f" in groups of {layer.per[1]}" if layer._packing == "int4" else ""
    return layer._format().label + groups + f", rotated in groups of {layer.rotation}" * bool(layer.rotation)


def converted_share(model: Module) -> float:
    layers = [module for module in model.modules() if isinstance(module, CodesHolder)]
    codes = {id(layer.codes) for layer in layers}
    converted = sum(layer.codes.numel() * layer._format().packing * layer._dtype.itemsize for layer in layers)
    rest = sum(each.numel() * each.element_size() for each in model.parameters() if id(each) not in codes)
    return converted / max(converted + rest, 1)


@dataclass(repr=False)
class Report:
    """By each module's name in `named_modules()`: what it now runs, or why it was left."""

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    _classes: dict[str, str] = field(default_factory=dict)
    share: float | None = None  # of the model's bytes, as they were in floats, that quantised layers now hold

    def _update(self, later: "Report") -> None:
        self.swapped |= later.swapped
        self.left |= later.left
        self._classes |= later._classes
        self.share = later.share

    def __repr__(self) -> str:
        lines = []
        for title, entries in ("Swapped", self.swapped), ("Left", self.left):
            lines.append(f"{title} {len(entries)} module{'' if len(entries) == 1 else 's'}")
            groups = defaultdict(list)
            for name, outcome in entries.items():
                groups[self._classes[name], outcome].append(name or "the model itself")
            for (kind, outcome), names in groups.items():
                lines.append(f"  {len(names)} x {kind} ({names[0]}{', ...' if names[1:] else ''}): {outcome}")
        if self.share is not None:
            lines.append(f"Converted {self.share:.1%} of the bytes of the model's parameters")
        return "\n".join(lines)
