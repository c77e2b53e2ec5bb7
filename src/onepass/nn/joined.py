"""One GEMM for several layers that read one input, such as q, k and v, whose weights lie end to end in memory.

Each layer has a storage of its own over its part of that memory, so savers see nothing shared. The whole is found by
the addresses that the parts have at each call, and is let go of when any part is.
"""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from onepass.activation.constants import GATED
from onepass.gemm import scaled_linear
from onepass.nn.linear import Input, QuantLinear
from onepass.nn.weight import Codes
from onepass.quant import Quantized
from onepass.quant.constants import STRIP, STRIP_PER, scale_shape
from onepass.quant.quantized import assembled, unchecked
from onepass.runtime import layout
from onepass.runtime.compat.modules import is_exporting, member, members
from onepass.runtime.compat.pytorch import write_count


class _Whole(NamedTuple):
    codes: Tensor
    scale: Tensor
    further: Tensor | None = None  # a packed format's zero points or global scales, which are listed after the scales


# By the addresses of the parts' codes and then of their scales, and the stamps of any orders. An entry holds the memory
# at those addresses, so they cannot be reused.
_WHOLES: dict[tuple[int, ...], _Whole] = {}
_apart: ContextVar[list[tuple[int, ...]] | None] = ContextVar("apart", default=None)  # what `joining` has yet to join


def _addresses(codes: Sequence[Tensor], scales: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([tensor.data_ptr() for tensor in (*codes, *scales)])


def _stamps(orders: Sequence[Tensor]) -> tuple[Any, ...]:
    """Orders that were found equal count as equal only until one is written to or replaced."""
    return tuple([(order.data_ptr(), write_count(order)) for order in orders])


def _has_whole_rows(layer: QuantLinear) -> bool:
    """Whether each tensor has a row for each output. The parts of a packed one must stay on 16-byte boundaries."""
    return layer.per == "row" or (bool(layer._packing) and layer.out_features % 16 == 0)


def _scale_names(layer: QuantLinear) -> list[str]:
    return ["scale", *[name for name in layer._optional if name != "order"]]


def _scales(layers: Sequence[Any]) -> list[Tensor]:
    return [member(layer, name) for name in _scale_names(layers[0]) for layer in layers]


def _orders(layers: Sequence[Any]) -> list[Tensor]:
    return [member(layer, "order") for layer in layers if "order" in layer._optional]


def _agree(orders: Sequence[Tensor]) -> bool:
    if any(type(order) is not Tensor or order.is_meta or write_count(order) is None for order in orders):
        return False
    return all(order.device == orders[0].device and torch.equal(order, orders[0]) for order in orders[1:])


def _columns(codes: Sequence[Tensor], scales: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """The parts of each field of `_Whole`."""
    return [codes, *(scales[i : i + len(codes)] for i in range(0, len(scales), len(codes)))]


def joinable(layers: Sequence[Any]) -> bool:
    if len(layers) < 2 or not all(type(layer) is QuantLinear and _has_whole_rows(layer) for layer in layers):
        return False
    first, *others = [
        (each._format().name, each.rotation, each.in_features, each._dtype, each.bias is None, each.codes.device)
        + (each.per, each.scale.dtype, each._optional)
        for each in layers
    ]
    return all(other == first for other in others)


def join(layers: Sequence[Any]) -> None:
    """Lay the weights end to end, if one GEMM can serve them all. Their tensors stay the same objects."""
    if joinable(layers):
        _lay_out([layer.codes for layer in layers], _scales(layers), _orders(layers))


def _lay_out(codes: Sequence[Tensor], scales: Sequence[Tensor], orders: Sequence[Tensor] = ()) -> None:
    if any(type(each) is not Codes or each.is_meta or not each.numel() for each in codes):
        return
    if len(set(key := _addresses(codes, scales))) < len(key) or key + _stamps(orders) in _WHOLES or not _agree(orders):
        return
    with torch.inference_mode(False):
        whole = _concatenated(codes, scales)
        for parts, joined in zip(_columns(codes, scales), cast(Sequence[Tensor], whole), strict=False):
            memory, start = joined.untyped_storage(), joined.storage_offset() * joined.itemsize
            for part in parts:
                if part.is_cuda:  # an offloader may have made it on another stream, which must not reuse it yet
                    part.record_stream(torch.cuda.current_stream(part.device))
                own = memory[start : start + part.nbytes]
                part.data = joined.new_empty(0).set_(own, 0, part.shape, joined.stride())
                start += part.nbytes
    _WHOLES[key := _addresses(codes, scales) + _stamps(orders)] = whole
    for part in *codes, *scales, *orders:
        weakref.finalize(part.untyped_storage(), _forget, key, weakref.ref(whole.codes))


def _concatenated(codes: Sequence[Tensor], scales: Sequence[Tensor]) -> _Whole:
    return _Whole(*map(layout.end_to_end, _columns(codes, scales)))


def _forget(key: tuple[int, ...], codes: weakref.ref[Tensor]) -> None:
    if key in _WHOLES and _WHOLES[key].codes is codes():
        del _WHOLES[key]


def joining(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled graph, which now joins those of its inputs that `joined_gemm` finds apart, for the next call."""

    def call(*inputs: Any) -> Any:
        apart: list[tuple[int, ...]] = []
        token = _apart.set(apart)
        try:
            results = compiled(*inputs)
        finally:
            _apart.reset(token)
        if apart and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            tensors = {each.data_ptr(): each for each in inputs if type(each) in (Tensor, Codes)}
            for key in apart:
                if all(address in tensors for address in key):
                    parts = [tensors.pop(address) for address in key]
                    _lay_out(parts[: len(key) // 2], parts[len(key) // 2 :])
        return results

    return call


def gemm(
    a: Input,
    layers: Sequence[QuantLinear],
    dtype: torch.dtype,
    activation: str | None = None,
    quantize_to: torch.dtype | None = None,
) -> Any:
    """The layers' results side by side, or their gated `activation`; None if they are not joined. `a` is encoded."""
    codes, scales, present = [], [], []
    for layer in layers:
        parameters, buffers, _ = members(layer)
        codes.append(parameters["codes"])
        scales.append(buffers["scale"])
        if (bias := member(layer, "bias")) is not None:
            present.append(bias)
    if torch.compiler.is_compiling():
        # Addresses are known only when the graph runs. An exported program's weights are loaded apart.
        if (
            is_exporting()
            or not (isinstance(a, Quantized) and a.per == "row" and joinable(layers))
            or layers[0]._packing
        ):
            return None
        bias, codes = torch.cat(present).detach() if present else None, [each.detach() for each in codes]
        result, scale = joined_gemm(a.codes, a.scale, codes, scales, bias, activation, dtype, quantize_to)
        return result if quantize_to is None else unchecked(result, scale, STRIP_PER, dtype)
    first, orders = layers[0], []
    if first._optional and all(layer._optional == first._optional for layer in layers):
        scales, orders = _scales(layers), _orders(layers)
    whole = _WHOLES.get(_addresses(codes, scales) + _stamps(orders))
    if whole is None or len(present) not in (0, len(layers)):
        return None
    bias = torch.cat(present) if present else None
    if first._packing:
        tensors = dict(zip(("codes", *_scale_names(first)), whole, strict=False), order=orders[0] if orders else None)
        weight = assembled(tensors, first.per, dtype)
    else:
        weight = unchecked(whole.codes, whole.scale, "row", dtype, first.rotation)
    return scaled_linear(a, weight, bias, activation=activation, out_dtype=dtype, quantize_to=quantize_to)


def _run(
    a: Tensor,
    a_scale: Tensor,
    codes: list[Tensor],
    scales: list[Tensor],
    bias: Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
    quantize_to: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    if (whole := _WHOLES.get(key := _addresses(codes, scales))) is None:
        whole = _concatenated(codes, scales)  # at a first call, or after an offloader's move, which costs far more
        if (apart := _apart.get()) is not None and len(set(key)) == len(key):
            apart.append(key)
    input, weight = unchecked(a, a_scale, "row", dtype), unchecked(whole.codes, whole.scale, "row", dtype)
    result = scaled_linear(input, weight, bias, activation=activation, out_dtype=dtype, quantize_to=quantize_to)
    return (result.codes, result.scale) if isinstance(result, Quantized) else (result, a_scale.new_empty(0))


def _allocate(
    a: Tensor,
    a_scale: Tensor,
    codes: list[Tensor],
    scales: list[Tensor],
    bias: Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
    quantize_to: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    shape = *a.shape[:-1], sum(each.shape[0] for each in codes) // (2 if activation in GATED else 1)
    scale = a_scale.new_empty((0,) if quantize_to is None else scale_shape(shape, STRIP))
    return a.new_empty(shape, dtype=quantize_to or dtype), scale


torch.library.define(
    "onepass::scaled_linear.joined",
    "(Tensor a, Tensor a_scale, Tensor[] codes, Tensor[] scales, Tensor? bias, str? activation,"
    " ScalarType dtype, ScalarType? quantize_to) -> (Tensor, Tensor)",
)
torch.library.impl("onepass::scaled_linear.joined", "default", _run)
torch.library.register_fake("onepass::scaled_linear.joined", _allocate)
joined_gemm = torch.ops.onepass.scaled_linear.joined
