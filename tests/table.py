"""One row for each public op. Every generic test runs over these rows, so a new op cannot skip them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils import _pytree

import onepass


@dataclass(frozen=True)
class Op:
    name: str
    call: Callable  # of tensors only
    sample: Callable  # (place, rows) -> those tensors; the ones that get gradients require them
    forward: dict  # backend -> the kernels that it launches, or prefixes of their names
    backward: dict | None = None
    sized_by_data: bool = False
    operators: int = 1  # that its forward calls
    one_call_on: str | None = None  # a backend that goes past those operators when nothing traces them
    composed: bool = False  # it does small sums of its own in PyTorch

    def run(self, tensors, call=None):
        """Every result, then every gradient."""
        results = _pytree.tree_leaves((call or self.call)(*tensors))
        if self.backward is None:
            return results
        values, leaves = [result.detach() for result in results], [tensor for tensor in tensors if tensor.requires_grad]
        return [*values, *torch.autograd.grad(results, leaves, values)]


def _both(*kernels):
    return {"triton": kernels, "numba": kernels}


def _trainable(on, *shape):
    return on.randn(*shape).requires_grad_()


def _codes(on, *shape):
    return [on(torch.randn(shape).to(torch.float8_e4m3fn)), on(torch.rand(*shape[:-1], 1) + 0.5)]


def _linear(a, a_scale, w, w_scale, bias, **options):
    return onepass.scaled_linear(
        onepass.Quantized(a, a_scale, "row"), onepass.Quantized(w, w_scale, "row"), bias, **options
    )


def _solve(x, gamma, beta):
    output = torch.empty_like(x, memory_format=torch.contiguous_format)
    onepass.norm.solve(x.contiguous(), gamma.contiguous(), beta.contiguous(), output, len(x), len(gamma), 1e-5)
    return output


_GEMM = {"triton": ("gemm_",), "numba": ("gemm_many_rows",)}


def _norm(name, call, *shapes):
    """Its input is (2, rows, 48), as is any operand whose shape is None."""

    def sample(on, rows):
        return [_trainable(on, *shape or (2, rows, 48)) for shape in (None, *shapes)]

    return Op(name, call, sample, _both("norm_forward"), {"triton": ("norm_",), "numba": ("norm_backward",)})


def _activation(function, count):
    def sample(on, rows):
        return [_trainable(on, rows, 48) for _ in range(count)]

    return Op(function.__name__, function, sample, _both("activation_forward"), _both("activation_backward"))


def _search(name, call, kernels, **facts):
    return Op(name, call, lambda on, rows: [on.randn(1, 40, 3), on.randn(1, rows, 3)], kernels, **facts)


def _lists(on, rows):
    return [_trainable(on, 2, 9, 5), on(torch.randint(-1, 9, (2, rows, 3)))]


OPS = [
    _norm("layer_norm", lambda x, weight, bias: onepass.layer_norm(x, x.shape[-1:], weight, bias), [48], [48]),
    _norm("rms_norm", lambda x, weight: onepass.rms_norm(x, 48, weight, weight_offset=1), [48]),
    _norm(
        "add_layer_norm",
        lambda x, residual, weight, gate: onepass.add_layer_norm(x, residual, 48, weight, gate=gate),
        None,
        [48],
        [2, 1, 48],
    ),
    _norm("add_rms_norm", lambda x, residual, weight: onepass.add_rms_norm(x, residual, [48], weight), None, [48]),
    _norm("ada_layer_norm", onepass.ada_layer_norm, [2, 48], None),
    Op(
        "rms_norm-codes",
        lambda x: onepass.rms_norm(x, 48, quantize_to=torch.int8),
        lambda on, rows: [on.randn(rows, 48)],
        _both("norm_forward"),
    ),
    Op("solve", _solve, lambda on, rows: [on.randn(rows, 48), on.randn(48), on.randn(48)], _both("norm_forward")),
    _activation(onepass.gelu_tanh, 1),
    _activation(onepass.gelu, 1),
    _activation(onepass.geglu, 2),
    _activation(onepass.swiglu, 2),
    Op(
        "swiglu-codes",
        lambda x: onepass.swiglu(*x.chunk(2, -1), quantize_to=torch.int8),
        lambda on, rows: [on.randn(rows, 48)],
        _both("activation_codes"),
    ),
    Op(
        "quantize",
        onepass.quantize,
        lambda on, rows: [on.randn(rows, 48)],
        {"triton": ("quant_encode",), "numba": ("quant_measure_and_encode",)},
    ),
    Op(
        "quantize-tensor",
        lambda x: onepass.quantize(x, torch.int8, "tensor"),
        lambda on, rows: [on.randn(rows, 48)],
        {
            "triton": ("quant_tile_maxima", "quant_scales", "quant_encode"),
            "numba": ("quant_segment_maxima", "quant_scales", "quant_encode"),
        },
    ),
    Op(
        "quantize-rotated",
        lambda x: onepass.quantize(x, torch.int8, rotation=16),
        lambda on, rows: [on.randn(rows, 48)],
        {"triton": ("quant_encode",), "numba": ("quant_rotate_and_encode",)},
    ),
    Op(
        "quantize-given",
        lambda x, scale: onepass.quantize(x, torch.int8, "row", scale),
        lambda on, rows: [on.randn(rows, 48), on(torch.rand(rows, 1) / 16 + 0.01)],
        _both("quant_encode"),
    ),
    Op(
        "dequantize",
        lambda codes, scale: onepass.dequantize(onepass.Quantized(codes, scale, "row")),
        lambda on, rows: _codes(on, rows, 48),
        _both("quant_decode"),
    ),
    Op("scaled_linear", _linear, lambda on, rows: [*_codes(on, rows, 48), *_codes(on, 24, 48), on.randn(24)], _GEMM),
    Op(
        "scaled_linear-fused",
        lambda *tensors: _linear(*tensors[:5], activation="swiglu", residual=tensors[5], quantize_to=torch.int8),
        lambda on, rows: [*_codes(on, rows, 48), *_codes(on, 32, 48), on.randn(32), on.randn(rows, 16)],
        _GEMM,
    ),
    Op(
        "ball_pool",
        lambda points, queries, features: onepass.ball_pool(points, queries, features, 0.9),
        lambda on, rows: [on.randn(1, 40, 3), on.randn(1, rows, 3), _trainable(on, 1, 40, 5)],
        _both("pool_search"),
        _both("pool_scatter"),
    ),
    _search("ball_query", lambda points, queries: onepass.ball_query(points, queries, 0.9, 4), _both("ball_search")),
    _search(
        "radius_graph",
        lambda points, queries: onepass.radius_graph(points, queries, 0.9),
        {"triton": ("ball_search", "ball_order"), "numba": ("ball_search",)},
        sized_by_data=True,
    ),
    _search(
        "knn",
        lambda points, queries: onepass.knn(points, queries, 2),
        {"triton": ("nearest_search",), "numba": ("tree_", "sort", "nearest_search")},
    ),
    Op(
        "farthest_points",
        lambda points, like: onepass.farthest_points(points, like.shape[0] % 32),
        lambda on, rows: [on.randn(2, 40, 3), on.randn(rows, 1)],
        {"triton": ("farthest_held",), "numba": ("tree_", "sort", "farthest_pruned")},
    ),
    Op(
        "voxel_downsample",
        lambda points, features: onepass.voxel_downsample(points, 1.0, features),
        lambda on, rows: [on.randn(2, rows, 3), on.randn(2, rows, 5)],
        {"triton": ("voxel_pool", "voxel_", "grid_"), "numba": ("sort", "list_pool")},
        operators=3,
        one_call_on="triton",
        sized_by_data=True,
    ),
    Op(
        "interpolate",
        onepass.interpolate,
        lambda on, rows: [on.randn(1, 9, 3), on.randn(1, rows, 3), _trainable(on, 1, 9, 5)],
        {"triton": ("nearest_search", "list_pool"), "numba": ("tree_", "sort", "nearest_search", "list_pool")},
        _both("list_scatter"),
        operators=2,
        composed=True,
    ),
    Op("gather_neighbors", onepass.gather_neighbors, _lists, _both("list_gather"), _both("list_scatter")),
    Op("pool_neighbors", onepass.pool_neighbors, _lists, _both("list_pool"), _both("pool_scatter")),
]


def kernels(call, *args, **kwargs):
    """The names of the kernels that a call launches, in order."""
    return [kernel.name for made in onepass.explain(call, *args, **kwargs).calls for kernel in made.kernels]
