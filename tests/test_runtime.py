from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import python

import onepass
from onepass.runtime import backends


def backends_of(call, *args):
    return [made.backend for made in onepass.explain(call, *args).calls]


def test_import_loads_neither_triton_nor_numba_and_the_cpu_needs_no_triton():
    assert python(
        "import sys, torch, onepass; print('triton' in sys.modules, 'numba' in sys.modules)\n"
        "sys.modules['triton'] = None\n"
        "print(onepass.explain(onepass.gelu_tanh, torch.ones(2)).calls[0].backend)"
    ) == ["False", "False", "numba"]


def test_a_missing_backend_warns_once_says_why_and_still_computes():
    code = """
import sys, warnings, torch, onepass
sys.modules['numba'] = None
with warnings.catch_warnings(record=True, action='always') as seen:
    values = [onepass.gelu_tanh(torch.ones(1)), onepass.gelu_tanh(torch.ones(1)), onepass.layer_norm(torch.ones(2), 2)]
print(len(seen), 'numba cannot run on cpu: importing it failed' in str(seen[0].message), round(values[0].item(), 4))
"""
    assert python(code) == ["1", "True", "0.8412"]


def test_forcing_nests_is_per_thread_and_reaches_the_backward():
    x = torch.ones(3, requires_grad=True)
    with onepass.backend("reference"):
        with onepass.backend("numba"):
            assert backends_of(onepass.gelu_tanh, x) == ["numba"]
        assert backends_of(onepass.gelu_tanh, x) == ["reference"]
        assert ThreadPoolExecutor(1).submit(backends_of, onepass.gelu_tanh, x).result() == ["numba"]

    def late_backward():
        with onepass.backend("reference"):
            y = onepass.gelu_tanh(x)
        y.sum().backward()

    assert backends_of(late_backward) == ["reference", "reference"]
    y = onepass.gelu_tanh(x).sum()
    assert backends_of(y.backward) == ["numba"]


def test_a_forced_backend_that_cannot_run_raises():
    for name in "numba", "triton":
        with onepass.backend(name), pytest.raises(RuntimeError, match=f"forced backend {name} cannot run on meta"):
            onepass.gelu_tanh(torch.ones(2, device="meta"))


def test_other_devices_get_the_reference_with_no_warning():
    assert backends.choose(torch.device("mps")) == ("reference", "there are no kernels for mps devices")


def test_explain_reads_well_and_shows_copies():
    text = str(onepass.explain(onepass.layer_norm, torch.ones(4, 6).T, 4))
    assert text.splitlines()[0] == "norm: numba (the tensors are on cpu)"
    assert "copy(strides=(1, 6))" in text and "norm_forward(items=6, threads=1)" in text


def test_inductor_trains_a_block():
    def block(x, weight):
        return onepass.gelu_tanh(onepass.layer_norm(x.T * 2, 8, weight)).square().sum()

    inputs = torch.randn(8, 6, requires_grad=True), torch.randn(8, requires_grad=True)
    compiled = torch.autograd.grad(torch.compile(block, fullgraph=True)(*inputs), inputs)
    torch.testing.assert_close(compiled, torch.autograd.grad(block(*inputs), inputs))
