"""What a conversion did to a model."""

from collections import defaultdict
from dataclasses import dataclass, field

from onepass.nn.linear import QuantLinear


def described(layer: QuantLinear) -> str:
    return layer.weight.format.label + f", rotated in groups of {layer.rotation}" * bool(layer.rotation)


@dataclass(repr=False)
class Report:
    """By each module's name in `named_modules()`: what it now runs, or why it was left."""

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    _classes: dict[str, str] = field(default_factory=dict)

    def _update(self, later: "Report") -> None:
        self.swapped |= later.swapped
        self.left |= later.left
        self._classes |= later._classes

    def __repr__(self) -> str:
        lines = []
        for title, entries in ("Swapped", self.swapped), ("Left", self.left):
            lines.append(f"{title} {len(entries)} module{'' if len(entries) == 1 else 's'}")
            groups = defaultdict(list)
            for name, outcome in entries.items():
                groups[self._classes[name], outcome].append(name or "the model itself")
            for (kind, outcome), names in groups.items():
                lines.append(f"  {len(names)} x {kind} ({names[0]}{', ...' if names[1:] else ''}): {outcome}")
        return "\n".join(lines)
