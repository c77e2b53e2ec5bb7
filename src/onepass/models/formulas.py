"""Recognising a trace as one norm or one activation, whatever its casts and the order of its factors."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from onepass.models.trace import CASTS, Node, Trace, Unknown

Term = Any  # a number, the name of a tensor, or a tuple of an operation and its operands
_X = "the input"
_OTHER = "it computes something other than LayerNorm, RMSNorm or GELU"


@dataclass(frozen=True)
class Norm:
    centre: bool
    eps: float
    weight: str | None
    offset: float
    bias: str | None
    shape: tuple[int, ...] | None  # None for the last dimension, whatever its size
    dtype: torch.dtype
    builtin: str | None  # the function of PyTorch's that the module calls, which decides the result's strides

    @property
    def name(self) -> str:
        return "layer_norm" if self.centre else "rms_norm"


@dataclass(frozen=True)
class Activation:
    name: str
    dtype: torch.dtype


def _joined(op: str, terms: tuple[Term, ...]) -> Term:
    flat = [part for term in terms for part in (term[1:] if type(term) is tuple and term[0] == op else (term,))]
    return flat[0] if len(flat) == 1 else (op, *sorted(flat, key=repr))


def _add(*terms: Term) -> Term:
    return _joined("add", tuple(term for term in terms if term != 0))


def _mul(*terms: Term) -> Term:
    return _joined("mul", terms)


def _pow(base: Term, exponent: Term) -> Term:
    if exponent in (2, 3):
        return _mul(*[base] * int(exponent))
    return ("pow", base[1], -0.5) if exponent == -1 and base[::2] == ("pow", 0.5) else ("pow", base, exponent)


def _div(a: Term, b: Term) -> Term:
    return _mul(a, 1 / b if type(b) is float else _pow(b, -1.0))


def _centred(x: Term) -> Term:
    return _add(x, _mul(-1.0, ("mean", x)))


def _norm(x: Term, centre: bool, eps: float, weight: Term, bias: Term) -> Term:
    x = _centred(x) if centre else x
    normed = _mul(x, _pow(_add(("mean", _pow(x, 2)), eps), -0.5), *([] if weight is None else [weight]))
    return normed if bias is None else _add(normed, bias)


def _tanh_form(*factors: Term) -> Term:
    return _mul(0.5, _X, _add(1.0, ("tanh", _mul(*factors))))


_ROOT = math.sqrt(2 / math.pi)
_ACTIVATIONS = {
    **{(name, _X): name for name in ("gelu", "gelu_tanh", "silu")},
    _mul(0.5, _X, _add(1.0, ("erf", _div(_X, math.sqrt(2))))): "gelu",
    _tanh_form(_ROOT, _add(_X, _mul(0.044715, _X, _X, _X))): "gelu_tanh",
    _tanh_form(round(_ROOT, 10), _X, _add(1.0, _mul(0.044715, _X, _X))): "gelu_tanh",  # "fast" GELU's ten digits
}


class _Algebra:
    """Turns nodes into terms. Each method takes the arguments of the torch function that it is named after."""

    def __init__(self, trace: Trace) -> None:
        self._dtypes = {node.dtype for node in trace.nodes if node.op in ("input", "attribute")}
        self.numbers = {0.0}
        self.builtins: list[tuple[str, tuple[int, ...]]] = []
        self._wide = torch.float32

    def term(self, node: Any) -> Term:
        if type(node) in (int, float):
            self.numbers.add(float(node))
            return float(node)
        if not isinstance(node, Node):
            return node
        if node.op in ("input", "attribute"):
            return _X if node.op == "input" else node.target
        if node.op in CASTS:
            if not all(isinstance(arg, (Node, torch.dtype)) for arg in (*node.args, *node.kwargs.values())):
                raise Unknown("it moves a tensor")
            if node.dtype not in (*self._dtypes, torch.float32, torch.float64):
                raise Unknown(f"it rounds to {node.dtype}")
            return self.term(node.args[0])
        op, args = node.op, [self.term(arg) for arg in node.args]
        if op[0] == "r" and op not in ("rsqrt", "rms_norm"):
            op, args = op[1:], args[::-1]
        self._wide = torch.float64 if node.args[0].dtype == torch.float64 else torch.float32
        return getattr(self, op)(*args, **{key: self.term(value) for key, value in node.kwargs.items()})

    add, mul, pow, div, truediv = map(staticmethod, (_add, _mul, _pow, _div, _div))

    def sub(self, a: Term, b: Term) -> Term:
        return _add(a, _mul(-1.0, b))

    def square(self, x: Term) -> Term:
        return _pow(x, 2)

    def sqrt(self, x: Term) -> Term:
        return _pow(x, 0.5)

    def rsqrt(self, x: Term) -> Term:
        return _pow(x, -0.5)

    def tanh(self, x: Term) -> Term:
        return "tanh", x

    def erf(self, x: Term) -> Term:
        return "erf", x

    def silu(self, x: Term, inplace: bool = False) -> Term:
        return "silu", x

    def gelu(self, x: Term, approximate: str = "none") -> Term:
        return "gelu" if approximate == "none" else "gelu_tanh", x

    def mean(self, x: Term, dim: Any = None, keepdim: bool = False) -> Term:
        if dim not in (-1, (-1,), [-1]) or not keepdim:
            raise Unknown("it does not normalise over the last dimension")
        return "mean", x

    def var(self, x: Term, dim: Any, *, unbiased: bool = True, correction: float = 1, keepdim: bool = False) -> Term:
        if unbiased and correction:
            raise Unknown("it uses the unbiased variance")
        return self.mean(_pow(_centred(x), 2), dim, keepdim)

    def layer_norm(self, x: Term, shape: Any, weight: Term = None, bias: Term = None, eps: float = 1e-5) -> Term:
        self.builtins.append(("layer_norm", tuple(shape)))
        return _norm(x, True, self.term(eps), weight, bias)

    def rms_norm(self, x: Term, shape: Any, weight: Term = None, eps: float | None = None) -> Term:
        self.builtins.append(("rms_norm", tuple(shape)))
        return _norm(x, False, self.term(torch.finfo(self._wide).eps if eps is None else eps), weight, None)


def recognise(trace: Trace) -> Norm | Activation:
    inputs = sum(node.op == "input" for node in trace.nodes)
    if inputs != 1 or trace.calls_children or not isinstance(trace.result, Node):
        raise Unknown(_OTHER)
    algebra, dtype = _Algebra(trace), trace.result.dtype
    assert dtype is not None
    try:
        term = algebra.term(trace.result)
        if term in _ACTIVATIONS:
            return Activation(_ACTIVATIONS[term], dtype)
    except (TypeError, AttributeError, ZeroDivisionError) as error:  # a function or an argument that no formula has
        raise Unknown(_OTHER) from error
    shapes = {node.target: node.shape for node in trace.nodes if node.op == "attribute"}
    names = [None, *shapes]
    for centre, eps, weight, offset, bias in product((False, True), algebra.numbers, names, (0.0, 1.0), names):
        if term == _norm(_X, centre, eps, weight and _add(weight, offset), bias):
            used = [shapes[name] for name in (weight, bias) if name]
            builtin, shape = algebra.builtins[0] if algebra.builtins else (None, used[0][-1:] if used else None)
            if any(other != shape for other in used) or (builtin is None and shape in ((), (1,))):
                raise Unknown("its weights are not one for each element of a row")
            return Norm(centre, eps, weight, offset, bias, shape, dtype, builtin)
    raise Unknown(_OTHER)
