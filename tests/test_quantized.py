"""A `Quantized` moves, slices and joins itself, and keeps its values. The oracle is plain indexing of those."""

import random

import pytest
import torch

from onepass import Quantized, dequantize, quantize

PERS = ["tensor", "row", (1, 128), (128, 128)]


def values(q):
    return dequantize(q, torch.float64)


@pytest.mark.parametrize("per", PERS, ids=str)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_slice_has_the_values_of_that_part(per, dtype):
    q, rng = quantize(torch.randn(300, 400), dtype, per, rotation=16), random.Random(0)
    for _ in range(10):
        dim = rng.choice([0, 1, -1, -2])
        start, end = sorted(rng.sample([0, 128, 256, q.shape[dim]], 2))
        part = q.narrow(dim, start, end - start)
        assert torch.equal(values(part), values(q).narrow(dim, start, end - start))
        assert part.codes.untyped_storage().data_ptr() == q.codes.untyped_storage().data_ptr()


@pytest.mark.parametrize("per", PERS, ids=str)
def test_joined_matrices_have_the_values_of_their_parts(per):
    parts = [quantize(torch.randn(rows, 200) * rows, torch.int8, per) for rows in (128, 256, 7)]
    whole = Quantized.cat(parts)
    assert whole.shape == (391, 200) and torch.equal(values(whole), torch.cat([values(part) for part in parts]))
    again = Quantized.cat([whole.narrow(0, 0, 128), whole.narrow(0, 128, 263)])
    assert again.codes.data_ptr() == whole.codes.data_ptr() and torch.equal(values(again), values(whole))


def test_it_moves_whole():
    moved = quantize(torch.randn(4, 16), torch.float8_e5m2, rotation=4).to("meta")
    assert moved.codes.is_meta and moved.scale.is_meta and (moved.rotation, moved.format.name) == (4, "e5m2")


def test_what_would_change_the_values_is_refused():
    blocks, rotated = quantize(torch.randn(200, 256), per=(128, 128)), quantize(torch.randn(8, 256), rotation=16)
    for call, error, message in [
        (lambda: blocks.narrow(0, 64, 64), ValueError, "start must be a multiple of 128"),
        (lambda: rotated.narrow(1, 0, 8), ValueError, r"start \+ length must be a multiple of 16"),
        (lambda: rotated.narrow(0, 4, 5), ValueError, "length must be from 0 to 4, got 5"),
        (lambda: Quantized.cat([blocks, blocks]), ValueError, r"parts\[0\] must have whole blocks"),
        (lambda: Quantized.cat([rotated, blocks]), ValueError, r"parts\[1\] must be like"),
        (lambda: Quantized.cat([]), TypeError, "parts must be a list of one or more"),
        (lambda: blocks.to(torch.float16), TypeError, "dequantize"),
    ]:
        with pytest.raises(error, match=message):
            call()
