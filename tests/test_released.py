"""What users stored with release 0.1.0 is read to the same bits. `released/write.py` wrote the files."""

import copy
import io
import lzma
import pickle

import pytest
import torch
from oracles import same_bits
from released import models
from released.write import FOLDER
from torch import nn

import onepass

QUANTIZED = ["int8", "adapted", "by_hand"]


@pytest.fixture(autouse=True)
def as_they_were_written():
    with torch.no_grad(), onepass.backend("reference"):
        yield


def stored(name):
    return torch.load(io.BytesIO(lzma.decompress((FOLDER / f"{name}.pt.xz").read_bytes())), weights_only=False)


PIXELS, OUTPUTS = stored("outputs")


def rebuilt(name):
    model = models.BUILDERS[name]()
    model.load_state_dict(stored(f"{name}-state"))
    return model


def check_output(got, name):
    """Another processor may round attention otherwise, and so tip a code over. A wrong weight is off by far more."""
    wanted, _ = OUTPUTS[name]
    assert (got - wanted).norm() < 0.02 * wanted.norm()


def check(model, name):
    state, wanted, (_, kernels) = model.state_dict(), stored(f"{name}-state"), OUTPUTS[name]
    assert state.keys() == wanted.keys() and all(same_bits(state[key], wanted[key]) for key in wanted)
    assert [call.op for call in onepass.explain(model, PIXELS).calls] == kernels  # so it is fused as it was
    check_output(model(PIXELS), name)
    assert torch.equal(model.requires_grad_(False)(PIXELS), rebuilt(name).requires_grad_(False)(PIXELS))


@pytest.mark.parametrize("name", models.BUILDERS)
def test_a_state_dict(name):
    check(rebuilt(name), name)


@pytest.mark.parametrize("name", models.BUILDERS)
def test_a_pickled_model(name):
    model = stored(f"{name}-model")
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        each.load_state_dict(stored(f"{name}-state"))  # which runs any hooks that the pickle brought
        check(each, name)
    check(stored(f"{name}-model"), name)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_checkpoint_and_an_adapter(name):
    with torch.device("meta"):
        model = models.by_hand() if name == "by_hand" else models.Model().eval()
    onepass.load_quantized(model, FOLDER / f"{name}.safetensors")
    if name == "adapted":
        onepass.lora.load(model, FOLDER / "adapter")
    check(model, name)


@pytest.mark.parametrize("name", QUANTIZED)
def test_an_exported_program(name):
    program, names = stored(f"{name}-program"), {"torch": torch, "device": torch.device}
    assert "torch.ops.onepass.scaled_linear.v2" in program["code"]
    exec(program["code"], names)
    (got,) = names["forward"](nn.Module(), *program["inputs"])
    check_output(got, name)
    assert torch.equal(got, torch.export.export(rebuilt(name).requires_grad_(False), (PIXELS,)).module()(PIXELS))


def test_a_pickled_quantized():
    for q, values in pickle.loads((FOLDER / "quantized.pickle").read_bytes()):
        assert type(q) is onepass.Quantized and q.rotation == 4
        torch.testing.assert_close(onepass.dequantize(q), values)
        assert same_bits(q.codes, onepass.quantize(PIXELS, q.codes.dtype, rotation=4).codes)
