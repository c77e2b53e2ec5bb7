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

    def run(self, tensors, call=None):
        """Every result, then every gradient."""
        results = _pytree.tree_leaves((call or self.call)(*tensors))
        if self.backward is None:
            return results
        (result,), leaves = results, [tensor for tensor in tensors if tensor.requires_grad]
        return [result.detach(), *torch.autograd.grad(result, leaves, result.detach())]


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


_GEMM = {"triton": ("gemm_",), "numba": ("gemm_decode", "torch.mm", "gemm_scales", "gemm_accumulate", "gemm_finish")}

OPS = [
    Op(
        "layer_norm",
        lambda x, weight, bias: onepass.layer_norm(x, x.shape[-1:], weight, bias),
        lambda on, rows: [_trainable(on, rows, 48), _trainable(on, 48), _trainable(on, 48)],
        _both("norm_forward"),
        _both("norm_backward", "norm_parameter_grads"),
    ),
    Op("solve", _solve, lambda on, rows: [on.randn(rows, 48), on.randn(48), on.randn(48)], _both("norm_forward")),
    Op(
        "gelu_tanh",
        onepass.gelu_tanh,
        lambda on, rows: [_trainable(on, rows, 48)],
        _both("activation_forward"),
        _both("activation_backward"),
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
        {"triton": ("pool_max",), "numba": ("grid_build", "pool_max")},
        _both("pool_scatter"),
    ),
]


def kernels(call, *args, **kwargs):
    """The names of the kernels that a call launches, in order."""
    return [kernel.name for made in onepass.explain(call, *args, **kwargs).calls for kernel in made.kernels]
