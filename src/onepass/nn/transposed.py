"""A second copy of a weight, transposed and quantised anew, with which the input's gradient is an 8-bit GEMM too."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from onepass.gemm import scaled_linear
from onepass.quant import Quantized, dequantize, quantize
from onepass.runtime.compat.pytorch import write_count


class _Copy(NamedTuple):
    source: tuple[int | None, ...]  # the addresses of the codes and scales that it was made from, and their writes
    weight: Quantized


_COPIES: WeakKeyDictionary[UntypedStorage, _Copy] = WeakKeyDictionary()  # by the memory of the codes


def input_gradient(grad: Tensor, weight: Quantized, rotation: int | None) -> Tensor:
    """`grad @ weight`, with both rotated in groups of `rotation` outputs."""
    source = weight.codes.data_ptr(), weight.scale.data_ptr(), write_count(weight.codes), write_count(weight.scale)
    copy = _COPIES.get(memory := weight.codes.untyped_storage())
    if copy is None or copy.source != source:
        values, dtype = dequantize(weight).T.contiguous(), torch.int8 if weight.format.group else weight.format.storage
        copy = _COPIES[memory] = _Copy(source, quantize(values, dtype, rotation=rotation))
    codes = quantize(grad, weight.format.input_format.storage, rotation=rotation)
    result = scaled_linear(codes, copy.weight, out_dtype=grad.dtype)
    assert isinstance(result, Tensor)
    return result
