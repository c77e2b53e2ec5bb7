"""What the CPU kernels share: compiling, the disk cache and threads."""

import multiprocessing
import os
import warnings

import pytest
import torch
from oracles import same_bits
from processes import python

import onepass
from onepass.runtime.cpu import compile as cpu_compile
from onepass.runtime.cpu import rows as cpu_rows
from onepass.runtime.cpu import threads as cpu_threads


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
