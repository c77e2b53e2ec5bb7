"""What holds for every op: registration, compilation, graphs, streams, layouts, threads and workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import GPU, Place
from table import OPS
from torch.utils._python_dispatch import TorchDispatchMode

import onepass

pytestmark = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
CPU, BEST = Place("numba", "cpu"), Place("triton", "cuda") if GPU else Place("numba", "cpu")
# What PyTorch may do around a kernel: allocate, make views and clear a buffer. Nothing that computes.
BOOKKEEPING = {
    "empty", "empty_like", "empty_strided", "new_empty", "view", "detach", "alias", "as_strided", "to", "zero_",
    "fill_", "lift_fresh", "resolve_conj", "resolve_neg", "t", "permute", "numpy_T", "transpose", "contiguous",
    "chunk", "split", "narrow", "slice", "reshape",
}  # fmt: skip


def assert_same(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert a.dtype == b.dtype
        torch.testing.assert_close(a.cpu().float(), b.cpu().float(), rtol=1e-6, atol=1e-6)  # atomics may reorder


def test_launches_its_own_kernels(op, on_kernels):
    calls = onepass.explain(op.run, op.sample(on_kernels, 20)).calls
    forwards = 1 if op.one_call_on == on_kernels.backend else op.operators
    assert [call.backend for call in calls] == [on_kernels.backend] * (forwards + bool(op.backward))
    for some, kernels in (
        [(calls[:-1], op.forward), (calls[-1:], op.backward)] if op.backward else [(calls, op.forward)]
    ):
        launched, prefixes = {kernel.name for call in some for kernel in call.kernels}, kernels[on_kernels.backend]
        assert all(name.startswith(prefixes) for name in launched), launched
        assert all(any(name.startswith(prefix) for name in launched) for prefix in prefixes), launched


def test_leans_on_no_composed_pytorch(op, on_kernels):
    if op.composed or op.sized_by_data or "sort" in op.forward[on_kernels.backend]:
        pytest.skip("PyTorch sorts, counts or weighs for this op")
    tensors = op.sample(on_kernels, 20)
    op.run(tensors)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        onepass.explain(op.run, tensors)  # which takes no shortcut, and so allocates where the profiler sees it
    used = {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}
    allowed = BOOKKEEPING | ({"mm"} if "torch.mm" in op.forward[on_kernels.backend] else set())
    checking = {"aminmax", "item", "_local_scalar_dense"} if on_kernels.device == "cpu" else set()  # indices
    assert used and used - allowed <= ({"set_", "copy_", "_to_copy"} if on_kernels.interpreted else set()) | checking


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "onepass":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def test_opcheck(op):
    with Recorder() as recorder:
        op.run(op.sample(BEST, 6))
    assert len(recorder.calls) == op.operators + bool(op.backward)
    for func, args in recorder.calls:
        if func.name().endswith("backward"):
            args = tuple(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args)
        # The schema check compares inputs by allclose, which has no FP8 kernel, so it gets their bytes as INT8.
        as_int8 = [arg.view(torch.int8) if getattr(arg, "dtype", None) == torch.float8_e4m3fn else arg for arg in args]
        torch.library.opcheck(func, tuple(as_int8), test_utils="test_schema")
        checks = "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"
        torch.library.opcheck(func, args, test_utils=checks)


def test_compiles_as_one_graph_for_any_size(op):
    torch.compiler.reset()
    compiled = torch.compile(op.call, fullgraph=True, dynamic=True, backend="inductor" if GPU else "aot_eager")
    for rows in (7, 19):
        tensors = op.sample(BEST, rows)
        with torch.compiler.set_stance("fail_on_recompile" if rows == 19 else "default"):
            assert_same(op.run(tensors, compiled), op.run(tensors))


def test_a_program_exported_without_gradients_runs_and_trains(op):
    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return op.call(*tensors)

    tensors = op.sample(BEST, 6)
    program = torch.export.export(Module(), tuple(tensor.detach() for tensor in tensors))
    assert "onepass" in str(program.graph)
    assert_same(op.run(tensors, program.module()), op.run(tensors))


def test_meta_tensors_give_the_shapes(op):
    if op.sized_by_data:
        pytest.skip("the shapes depend on the values")
    tensors = op.sample(CPU, 6)
    metas = [tensor.detach().to("meta").requires_grad_(tensor.requires_grad) for tensor in tensors]
    assert [(t.shape, t.dtype) for t in op.run(metas)] == [(t.shape, t.dtype) for t in op.run(tensors)]


def test_no_rows(op, on):
    results, some = op.run(op.sample(on, 0)), op.run(op.sample(on, 7))
    if op.sized_by_data:
        assert not any(result.any() for result in results) and min(map(len, results)) == 0
        return
    assert [tuple(t.shape) for t in results] == [tuple(0 if size == 7 else size for size in t.shape) for t in some]
    if op.backward:
        assert not any(gradient.any() for gradient in results[1:])


def _relaid(tensor, how):
    shape = tensor.shape
    if how == "offset":
        copy = tensor.new_empty(tensor.numel() + 1)[1:].view(shape)
    elif how == "columns":
        copy = tensor.new_empty(*shape[:-1], shape[-1] + 5)[..., 2:-3]
    elif how == "steps":
        copy = tensor.new_empty(*shape, 2)[..., 1]
    else:
        copy = tensor.new_empty(shape[::-1]).permute(*reversed(range(len(shape))))
    return copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("how", ["offset", "columns", "steps", "transposed"])
def test_any_layout(op, on, how):
    tensors = op.sample(on, 6)
    expected = op.run(tensors)
    for got, dense in zip(op.run([_relaid(tensor, how) for tensor in tensors]), expected, strict=True):
        torch.testing.assert_close(got.float(), dense.float(), rtol=1e-5, atol=1e-5)


def test_inputs_stay_as_they_were_and_results_repeat(op, on):
    tensors = op.sample(on, 9)
    before = [tensor.detach().clone() for tensor in tensors]
    assert_same(op.run(tensors), op.run(tensors))
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(tensors, before, strict=True))


def test_inference_mode(op):
    tensors = op.sample(BEST, 6)
    with torch.inference_mode():
        got = torch.utils._pytree.tree_leaves(op.call(*(tensor.clone() for tensor in tensors)))
    assert_same(got, op.run(tensors)[: len(got)])


@pytest.mark.parametrize("place", sorted({CPU, BEST}, key=str), ids=lambda place: place.backend)
def test_from_several_threads(op, place):
    samples = [op.sample(place, 1500 + i) for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(op.run, samples * 3))
    for got, tensors in zip(results, samples * 3, strict=True):
        for a, b in zip(got, op.run(tensors), strict=True):
            torch.testing.assert_close(a.float(), b.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_in_forked_dataloader_workers(op):
    tensors = op.sample(CPU, 1500)

    def work(_):
        return [result.detach().float() for result in torch.utils._pytree.tree_leaves(op.call(*tensors))]

    expected = work(None)  # the parent's threads are running by the time it forks
    loader = torch.utils.data.DataLoader(
        [0, 1], num_workers=2, collate_fn=work, multiprocessing_context="fork", timeout=60
    )
    for got in loader:
        assert_same(got, expected)


@pytest.mark.gpu
def test_in_a_cuda_graph_on_a_side_stream(op):
    if op.sized_by_data:
        pytest.skip("it must wait for the device")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        tensors, fresh = op.sample(BEST, 300), op.sample(BEST, 300)
        op.run(tensors)
        with torch.cuda.graph(graph, stream=stream):  # a launch on another stream, or a host sync, would fail here
            results = op.run(tensors)
        for tensor, values in zip(tensors, fresh, strict=True):
            tensor.detach().copy_(values.detach())
        graph.replay()
        for got, expected in zip(results, op.run(fresh), strict=True):
            torch.testing.assert_close(got.float(), expected.float(), rtol=1e-5, atol=1e-5)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_the_second_gpu(op):
    tensors = op.sample(BEST, 20)
    moved = [tensor.detach().to("cuda:1").requires_grad_(tensor.requires_grad) for tensor in tensors]
    for _ in range(2):
        results = op.run(moved)
        assert all(result.device.index == 1 for result in results) and torch.cuda.current_device() == 0
        assert_same(results, op.run(tensors))
