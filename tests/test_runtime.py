import multiprocessing
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import same_bits

import onepass
from onepass.runtime import backends
from onepass.runtime.cpu import compile as cpu_compile
from onepass.runtime.cpu import rows as cpu_rows
from onepass.runtime.cpu import threads as cpu_threads


def python(code, **env):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | env
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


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


@pytest.mark.slow
def test_a_cpu_with_no_float16_instructions_and_nowhere_to_cache():
    code = """
import torch, onepass, numba.core.caching
numba.core.caching.CacheImpl._locator_classes = []
x = torch.arange(-32768, 32768).short().view(torch.float16)
got, expected = onepass.geglu(x, x.flip(0)), onepass.geglu(x.float(), x.flip(0).float()).half()
print(onepass.runtime.cpu.math.NATIVE_HALF, bool(((got == expected) | (got.isnan() & expected.isnan())).all()))
"""
    native, equal = python(code, NUMBA_CPU_NAME="generic")
    assert equal == "True" and native == str(os.uname().machine in ("arm64", "aarch64"))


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


@pytest.mark.slow
def test_inductor_trains_a_block():
    def block(x, weight):
        return onepass.gelu_tanh(onepass.layer_norm(x.T * 2, 8, weight)).square().sum()

    inputs = torch.randn(8, 6, requires_grad=True), torch.randn(8, requires_grad=True)
    compiled = torch.autograd.grad(torch.compile(block, fullgraph=True)(*inputs), inputs)
    torch.testing.assert_close(compiled, torch.autograd.grad(block(*inputs), inputs))


def _gradients():
    torch.manual_seed(0)
    x, weight = torch.randn(3000, 512, requires_grad=True), torch.randn(512, requires_grad=True)
    return torch.autograd.grad(onepass.layer_norm(x, 512, weight), (x, weight), x.detach())


@pytest.mark.parametrize("openmp", [True, False])
def test_the_thread_count_does_not_change_the_bits(openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(cpu_threads, "_openmp_parallel", None)
    threads, results = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(_gradients())
            assert onepass.explain(_gradients).calls[0].kernels[0].config["threads"] == count
    finally:
        torch.set_num_threads(threads)
    assert all(map(same_bits, *results))


def test_a_forked_child_with_threads_does_not_hang():
    x = torch.randn(1 << 20)
    expected = onepass.gelu_tanh(x).numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(int((onepass.gelu_tanh(x).numpy() != expected).any()))
    )
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join(60)
    code = child.exitcode
    child.kill()
    assert code == 0


def _hungry(begin, end, size):
    if begin > 0:
        cpu_rows.workspace(0.0, size, (True,))[1][0][0] = 1


def test_a_failure_on_a_worker_thread_reaches_the_caller():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with pytest.raises(MemoryError):
            cpu_threads.spread(cpu_compile.kernel(_hungry), 1000, 10**6, 2**58)
    finally:
        torch.set_num_threads(threads)
