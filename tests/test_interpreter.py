"""The interpreter, as `interpreter.py` repairs it, converts as PyTorch and a GPU do."""

import pytest
import torch
from conftest import GPU
from oracles import same_bits

triton = pytest.importorskip("triton")
tl = triton.language
DEVICE = "cuda" if GPU else "cpu"


@triton.jit
def _convert(source, target, N: tl.constexpr):
    tl.store(target + tl.arange(0, N), tl.load(source + tl.arange(0, N)).to(target.dtype.element_ty))


@triton.jit
def _faults(values, out):
    nan, small = tl.load(values), tl.load(values + 1)
    tl.store(out, tl.maximum(nan, 1.0))
    tl.store(out + 1, tl.exp2(small))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_round_to_nearest_even(dtype):
    if GPU and dtype.itemsize == 1 and (torch.version.hip or torch.cuda.get_device_capability() < (9, 0)):
        pytest.skip("this GPU's FP8 casts are not used")
    x = torch.cat([torch.randn(4093) * torch.randn(4093).exp(), torch.tensor([1.97, 1.00390625, -0.0])]).to(DEVICE)
    narrow, back = torch.empty_like(x, dtype=dtype), torch.empty_like(x)
    _convert[(1,)](x, narrow, 4096)
    _convert[(1,)](narrow, back, 4096)
    assert same_bits(narrow, x.to(dtype)) and same_bits(back, narrow.float())


@pytest.mark.skipif(bool(torch.version.hip), reason="AMD's exp2 keeps subnormals")
def test_maximum_drops_nan_and_exp2_flushes():
    out = torch.empty(2, device=DEVICE)
    _faults[(1,)](torch.tensor([torch.nan, -130], device=DEVICE), out)
    assert out.tolist() == [1, 0]
