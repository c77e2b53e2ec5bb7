"""With a GPU, the Triton backend is tested on it; without one, in Triton's interpreter."""

import gc
import importlib.util
import os
from dataclasses import dataclass, replace

import pytest
import torch

gc.set_threshold(200_000, 20, 100)  # the compilers make objects by the million
GPU = torch.cuda.is_available()
TRITON = importlib.util.find_spec("triton") is not None
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    if TRITON:
        import interpreter
        import quicker

        interpreter.repair()
        quicker.interpreting()

import onepass  # noqa: E402
from onepass.points import plan  # noqa: E402


@dataclass(frozen=True)
class Place:
    backend: str
    device: str

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    def __call__(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def randn(self, *shape, dtype=torch.float32):
        return self(torch.randn(shape, dtype=torch.float64), dtype)


def _enter(name):
    if name == "triton" and not TRITON:
        pytest.skip("Triton is not installed")
    with onepass.backend(name):
        yield Place(name, "cuda" if GPU and name != "numba" else "cpu")


@pytest.fixture(params=["triton", "numba", "reference"])
def on(request):
    """Forces each backend in turn, and puts values on its device."""
    yield from _enter(request.param)


@pytest.fixture(params=["triton", "numba"])
def on_kernels(request):
    yield from _enter(request.param)


@pytest.fixture(params=["triton"])
def on_triton(request):
    yield from _enter(request.param)


@pytest.fixture(params=["brute", "structure"])
def by(request, on, monkeypatch):
    """Each backend with each of its ways to search a cloud, whatever its size."""
    large, search = request.param == "structure", plan.search
    if on.backend == "reference" and large:
        pytest.skip("the reference has no grid or tree")
    for choice in "cpu_uses_grid", "uses_grid", "uses_tree":
        monkeypatch.setattr(plan, choice, lambda *sizes: large)
    monkeypatch.setattr(plan, "search", lambda *sizes: replace(search(*sizes), ordered=large))
    monkeypatch.setattr(plan, "HELD_BYTES", 0 if large else plan.HELD_BYTES)
    if on.backend != "triton":
        yield on
        return
    from onepass.points.gpu import pool, sampling

    for launcher in pool, sampling:
        launcher._launch.cache_clear()
    yield on
    for launcher in pool, sampling:
        launcher._launch.cache_clear()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    onepass.runtime.backends.warn_once.cache_clear()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow, as a machine with a GPU does")
    parser.addoption("--targets", action="store_true", help="also compile every kernel for every GPU, as CI does")
    parser.addoption("--sweep", action="store_true", help="also fuse every architecture of test_sweep.py")
    parser.addoption("--writers", action="store_true", help="also have other libraries write files, as CI does")
    parser.addoption("--rounds", type=int, default=2, help="how many seeds each test of test_stress.py gets")


def pytest_generate_tests(metafunc):
    if "round" in metafunc.fixturenames:
        metafunc.parametrize("round", range(metafunc.config.getoption("--rounds")))


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: "sm_90" not in item.name or "spills" not in item.name)  # the longest test goes first
    items.sort(key=lambda item: item.name == "test_two_processes")  # last, or both would compile every kernel
    for item in items:
        if item.get_closest_marker("huge"):
            item.add_marker(pytest.mark.xdist_group("huge"))  # one at a time
            if not GPU or torch.cuda.get_device_properties(0).total_memory < 40 << 30:
                item.add_marker(pytest.mark.skip(reason="needs a GPU with 40 GiB"))
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("slow") and not (GPU or config.getoption("--slow")):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
        for name in "targets", "sweep", "writers":
            if item.get_closest_marker(name) and not config.getoption(f"--{name}"):
                item.add_marker(pytest.mark.skip(reason=f"needs --{name}"))
