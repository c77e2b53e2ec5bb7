"""The steps of `nn.fused` for any layers: those that are not 8-bit, or have adapters or hooks, are simply called."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from onepass.nn import fused
from onepass.quant import Quantized

Input = Tensor | Quantized


def share(layers: Sequence[Any]) -> bool:
    return len(layers) > 0 and fused.fusable(*layers) and fused.read_alike(*layers)


def normed(layers: Sequence[Any], x: Tensor, norm: fused.Norm, *added: Any) -> tuple[Any, Tensor]:
    return fused.normed(layers[0] if share(layers) else None, x, norm, *added)


def projected(a: Input, layers: Sequence[Any]) -> Sequence[Tensor]:
    return fused.projected(a, layers) if share(layers) else [layer(a) for layer in layers]


def hidden(a: Input, ups: Sequence[Any], name: str | None, activate: Callable[[Tensor], Tensor], down: Any) -> Any:
    """`ups` is the one layer, or the gate and then it. `name` is the epilogue's for `activate`, if it has one."""
    if name is not None and fused.fusable(*ups):
        return fused.hidden(a, ups[-1], name, down if fused.fusable(down) else None, ups[0] if ups[1:] else None)
    results = projected(a, ups)
    return activate(results[0]) * results[1] if ups[1:] else activate(results[0])


def added(layer: Any, a: Input, residual: Tensor, gate: Tensor | None = None) -> Tensor:
    """`residual + layer(a) * gate`."""
    if fused.fusable(layer):
        return layer._product(a, residual.dtype, residual=residual, gate=gate)
    return residual + (layer(a) if gate is None else layer(a) * gate)


def sizes(layer: Any) -> tuple[int, int] | None:
    """K and N of a linear layer, or of what wraps one."""
    for names in ("in_features", "out_features"), ("nx", "nf"):
        if all(hasattr(layer, name) for name in names):
            return getattr(layer, names[0]), getattr(layer, names[1])
    return None
