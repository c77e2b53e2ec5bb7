"""The modules of transformers' experts interface, which declare how their stacked weights are laid out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onepass.nn.experts import QuantExperts
from onepass.quant import Quantized, dequantize
from onepass.runtime.compat import modules

_DECLARED = ("has_gate", "has_bias", "is_transposed")
_NORM = "post_expert_norm"
STACKS = ("gate_up", "down")  # as `QuantExperts` names them


class Layout(NamedTuple):
    """How a module stores one of its two stacks."""

    name: str  # of the parameter. That of any bias ends in "_bias".
    transposed: bool
    interleaved: bool  # each gate row is followed by its up row

    def rows(self, stored: Tensor) -> Tensor:
        """Anything whose second dimension is the outputs, with gate rows before up rows."""
        return torch.cat([stored[:, 0::2], stored[:, 1::2]], 1) if self.interleaved else stored

    def matrices(self, stored: Tensor) -> Tensor:
        """A view of shape (E, N, K), with its rows as they are stored."""
        return stored.mT if self.transposed else stored


def is_experts(module: object) -> bool:
    """In floats."""
    return all(name in vars(module) for name in _DECLARED) and "down_proj" in modules.own_parameters(module)  # type: ignore[arg-type]


def layouts(module: Any) -> dict[str, Layout]:
    """Of a module that `is_experts`, or of what was made from one."""
    module = module._original if isinstance(module, ConvertedExperts) else module
    interleaved = module.has_gate and not getattr(module, "is_concatenated", True)
    return {
        "gate_up": Layout("gate_up_proj" if module.has_gate else "up_proj", module.is_transposed, interleaved),
        "down": Layout("down_proj", module.is_transposed, False),
    }


def own_names(module: Any) -> list[str]:
    """Of the parameters that a conversion takes over."""
    original = module._original if isinstance(module, ConvertedExperts) else module
    return [each.name + end for each in layouts(module).values() for end in ("", "_bias")[: 1 + original.has_bias]]


def shapes(module: Any) -> dict[str, tuple[int, ...]]:
    """(E, N, K) of each stack."""
    if isinstance(module, QuantExperts):
        return {role: tuple(getattr(module, role).weight.shape) for role in STACKS}
    return {role: tuple(each.matrices(getattr(module, each.name)).shape) for role, each in layouts(module).items()}


def obstacle(module: Any) -> str | None:
    """Why it cannot be replaced, whatever its weights."""
    own = {*modules.own_parameters(module), *modules.own_buffers(module)} - {*own_names(module)}
    inner = [name for name, child in module.named_children() if name != _NORM and child.state_dict()]
    if others := [name for name in own if getattr(module, name) is not None] + inner:
        return f"it has more than its experts' weights: {others[0]}"
    return "its experts are spread over processes" if getattr(module, "_is_expert_parallel", False) else None


def _interleaved(rows: Tensor, dim: int) -> Tensor:
    return torch.stack(rows.chunk(2, dim), dim + 1).flatten(dim, dim + 1)


class _Activation:
    """The original's own, for gate rows that come before up rows."""

    def __init__(self, original: Any) -> None:
        self._original, self._interleaves = original, layouts(original)["gate_up"].interleaved

    def __call__(self, z: Tensor) -> Tensor:
        if not self._original.has_gate:
            return self._original.act_fn(z)
        return self._original._apply_gate(_interleaved(z, 1) if self._interleaves else z)


class ConvertedExperts(QuantExperts):
    """It keeps the module that it replaced, less the weights, for its activation and its norm. Pickles name this."""

    _original: Any

    @classmethod
    def around(
        cls, original: Any, weights: Mapping[str, Quantized], biases: Mapping[str, Tensor | None], inputs: str | None
    ) -> "ConvertedExperts":
        """`weights` and `biases` have gate rows before up rows. `original` is left as it is."""
        shell = modules.with_members(original, {}, {}, type(original))
        for name in "forward", "_old_forward", "_hf_hook":  # an offloader's
            vars(shell).pop(name, None)
        extras = {f"{role}_bias": biases[role] for role in STACKS}
        layer = cls.from_quantized(
            weights["gate_up"], weights["down"], activation=_Activation(shell), inputs=inputs, **extras
        )
        vars(layer)["_original"] = shell
        if getattr(original, "has_post_expert_norm", False):
            layer.add_module(_NORM, getattr(original, _NORM))
            vars(layer)["_after"] = shell._apply_post_expert_norm
        return layer.train(original.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return super().forward(hidden_states, top_k_index, top_k_weights)

    def in_floats(self) -> nn.Module:
        parameters = {}
        for role, layout in layouts(self).items():
            stack = getattr(self, role)
            for end, values in ("", dequantize(stack.weight)), ("_bias", stack.bias):
                if values is not None:
                    values = _interleaved(values, 1) if layout.interleaved else values
                    values = values if end else layout.matrices(values)
                    parameters[layout.name + end] = nn.Parameter(values.detach().contiguous())
        return modules.with_members(self._original, parameters, {}, type(self._original)).train(self.training)


def in_order(weight: Quantized, layout: Layout) -> Quantized:
    """A stack whose tensors each have a row for each output, with gate rows before up rows."""
    return weight._with({name: layout.rows(each) for name, each in weight._tensors().items()})


def biases_of(module: Any) -> dict[str, Tensor | None]:
    found: dict[str, Tensor | None] = dict.fromkeys(STACKS)
    for role, layout in layouts(module).items() if module.has_bias else ():
        bias = getattr(module, layout.name + "_bias")
        found[role] = nn.Parameter(layout.rows(bias.detach()), bias.requires_grad) if layout.interleaved else bias
    return found
