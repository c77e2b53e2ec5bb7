"""Recognising an activation by its values, however a model or a decomposition has spelt it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch.fx import Node

from onepass.fusion import nodes
from onepass.fusion.nodes import aten

_erf = np.vectorize(math.erf)
# Analytic functions only. Two of those that agree at many points agree between them, which a clamp would not.
_OPERATORS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(nodes.ADD, np.add),
    **dict.fromkeys(nodes.MUL, np.multiply),
    aten.sub.Tensor: np.subtract,
    aten.div.Tensor: np.divide,
    aten.neg.default: np.negative,
    aten.reciprocal.default: np.reciprocal,
    aten.pow.Tensor_Scalar: np.power,
    aten.exp.default: np.exp,
    aten.tanh.default: np.tanh,
    aten.erf.default: _erf,
    aten.sigmoid.default: lambda x: 1 / (1 + np.exp(-x)),
}
_POINTS = np.concatenate([np.linspace(-8.05, 8, 54), [-300, -30, 0, 30, 300, 6e4]])
_KNOWN = {
    "gelu": _POINTS * 0.5 * (1 + _erf(_POINTS / math.sqrt(2))),
    "gelu_tanh": _POINTS * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))),
    "silu": _POINTS / (1 + np.exp(-_POINTS)),
}
_TOLERANCE = 2.0**-22  # room for constants that are written to seven digits


class Activation(NamedTuple):
    name: str
    result: Node


def after(source: Node) -> Activation | None:
    """The activation that is all that is done with `source`, if there is one."""
    values, waiting = {source: _POINTS}, list(source.users)
    while waiting:
        node = waiting.pop()
        known = all(arg in values if isinstance(arg, Node) else type(arg) in (int, float) for arg in node.args)
        if (cast := nodes.cast_source(node)) is not None:
            values[node] = values[cast]
        elif known and nodes.calls(node, *_OPERATORS) and nodes.is_float(node):
            with np.errstate(all="ignore"):
                values[node] = _OPERATORS[node.target](*(values[a] if isinstance(a, Node) else a for a in node.args))
        else:
            continue
        waiting += node.users
    ends = [node for node in values if any(user not in values for user in node.users)]
    if len(ends) != 1:
        return None
    (result,) = ends
    while (cast := nodes.cast_source(result)) is not None and nodes.only_user(cast) is result:
        result = cast
    for name, expected in _KNOWN.items():
        if np.allclose(values[result], expected, rtol=_TOLERANCE, atol=_TOLERANCE):
            return Activation(name, result)
    return None
