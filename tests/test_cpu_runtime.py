"""What the CPU kernels share: compiling, the disk cache and threads."""

import errno
import multiprocessing
import os
import signal
import threading
import time
import warnings

import numba
import numba.extending
import numpy as np
import pytest
import torch
from oracles import same_bits
from processes import python

import onepass
from onepass.runtime import compat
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
        monkeypatch.setattr(cpu_threads, "GOMP_PARALLEL", None)
    threads, results = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(_gradients())
            assert onepass.explain(_gradients).calls[0].kernels[0].config["threads"] == count
    finally:
        torch.set_num_threads(threads)
    assert all(map(same_bits, *results))


def _holds_in_a_fork(check):
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(0 if check() else 1))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join(60)
    code = child.exitcode
    child.kill()
    return code == 0


def test_a_forked_child_with_threads_does_not_hang():
    x = torch.randn(1 << 20)
    expected = onepass.gelu_tanh(x).numpy()
    assert _holds_in_a_fork(lambda: np.array_equal(onepass.gelu_tanh(x).numpy(), expected))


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


# Prints whether a GELU that is spread over two threads is right, and how many warnings said that it fell back.
_GELU = """
import warnings, torch
{before}
import onepass
torch.set_num_threads(2)
x = torch.linspace(-4, 4, 1 << 17)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    results = [onepass.gelu_tanh(x) for _ in range(3)]
expected = torch.nn.functional.gelu(x.double(), approximate="tanh").float()
print(all(torch.allclose(result, expected, atol=1e-6) for result in results))
print(sum(issubclass(each.category, onepass.FallbackWarning) for each in caught))
print(onepass.explain(onepass.gelu_tanh, x).calls[0].backend)
"""


@pytest.mark.parametrize(
    "removal",
    [
        "import numba._dispatcher as module; del module.compute_fingerprint",
        "import numba.core.caching as module; del module.Cache.load_overload, module._Cache.load_overload",
        pytest.param("import numba.core.codegen as module; del module.CPUCodegen.magic_tuple", marks=pytest.mark.slow),
    ],
)
def test_a_private_name_of_numba_is_gone(removal):
    assert python(_GELU.format(before=removal)) == ["True", "1", "numba"]


def test_the_plain_path_can_be_forced_and_uses_no_private_name():
    before = "import numba._dispatcher as module; module.compute_fingerprint = lambda args: exit(3)"
    assert python(_GELU.format(before=before), ONEPASS_FAST_PATH="0") == ["True", "0", "numba"]


def _doubled(x):
    return 2 * x


def _compiled_anew():
    """Whether a new process would have to compile `_doubled`."""
    doubled = cpu_compile.kernel(_doubled)
    assert doubled(21) == 42
    return not doubled.stats.cache_hits


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    if not compat.FAST_PATH:
        pytest.skip("the plain path keeps no cache")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", ["empty", "cut short", "zeros"])
def test_a_damaged_cache_file_is_replaced(cache_folder, suffix, damage):
    assert _compiled_anew() and not _compiled_anew()
    (file,) = cache_folder.rglob(f"*.{suffix}")
    half = file.read_bytes()[: file.stat().st_size // 2]
    file.write_bytes({"empty": b"", "cut short": half, "zeros": half + bytes(len(half) + 1)}[damage])
    assert _compiled_anew() and not _compiled_anew()


def test_a_kernel_runs_when_its_cache_cannot_be_written(cache_folder, monkeypatch):
    def full(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert _compiled_anew() and _compiled_anew()


def test_an_interrupt_in_a_forked_worker_with_two_threads_is_raised():
    """The result is freed as the exception passes, so no thread may still be writing it."""

    def interrupted():
        torch.set_num_threads(2)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.005)
                while True:
                    onepass.gelu(x)
        return np.array_equal(onepass.gelu(x).numpy(), expected)

    x = torch.randn(1 << 24)
    expected = onepass.gelu(x).numpy()
    assert _holds_in_a_fork(interrupted)


@pytest.mark.skipif(not compat.FAST_PATH, reason="only Numba's private locks cover a compilation that is not ours")
def test_a_fork_while_another_thread_compiles():
    compiling = threading.Event()

    def slow_to_compile():
        pass

    @numba.extending.overload(slow_to_compile)
    def _():
        compiling.set()
        time.sleep(0.3)
        return lambda: None

    thread = threading.Thread(target=numba.njit(lambda: slow_to_compile()))
    onepass.gelu(torch.ones(1))
    thread.start()
    compiling.wait()
    assert _holds_in_a_fork(lambda: cpu_compile.kernel(lambda x: x + 1)(1) == 2)
    thread.join()
