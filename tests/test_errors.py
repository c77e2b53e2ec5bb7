"""Bad input is refused before any launch, by a message that names the argument, what came and what would do."""

import math

import pytest
import torch
from torch import ones, tensor

import onepass
from onepass import Quantized, ball_pool, dequantize, farthest_points, layer_norm, quantize, scaled_linear
from onepass.integrations import pointnet2_ops, torch_cluster
from onepass.norm import solve

X, CLOUD, BUFFER = ones(2, 4), ones(1, 5, 3), ones(9)
PACKED = [CLOUD[0]] * 3
with onepass.backend("reference"):
    INDEX = onepass.PointIndex(CLOUD, 1)
FP8, INT8 = torch.float8_e4m3fn, torch.int8
TURNED = Quantized(ones(3, 4).to(FP8), ones(()), "tensor", rotation=4)
from_quantized = onepass.nn.QuantLinear.from_quantized


def q(*shape, dtype=FP8):
    return Quantized(ones(shape).to(dtype), ones(()), "tensor")


def with_scale(operand, scale):
    operand.scale = scale
    return operand


BAD = [
    (lambda: layer_norm([1.0], 1), TypeError, "input must be a tensor, got list"),
    (lambda: layer_norm(X.long(), 4), TypeError, "input must have dtype float32 or .*, got torch.int64"),
    (lambda: layer_norm(X.to_sparse(), 4), TypeError, "input must be a dense tensor"),
    (lambda: layer_norm(X, 3), ValueError, r"normalized_shape .* \(2, 4\), got \(3,\)"),
    (lambda: layer_norm(X, ()), RuntimeError, "normalized_shape must be one or more"),
    (lambda: layer_norm(X, (1, 2, 4)), ValueError, "normalized_shape"),
    (lambda: layer_norm(X, ones(4)), TypeError, "normalized_shape must be an int or a tuple"),
    (lambda: layer_norm(ones(1).expand(2**29 + 1), 2**29 + 1), ValueError, "at most 536870912"),
    (lambda: layer_norm(X, 4, ones(3)), ValueError, r"weight must have shape \(4,\), got \(3,\)"),
    (lambda: layer_norm(X, 4, ones(4).double()), TypeError, "weight must have dtype float32, got torch.float64"),
    (lambda: layer_norm(X, 4, None, ones(4, device="meta")), ValueError, "bias must be on the device of input, cpu"),
    (lambda: layer_norm(X, 4, eps=math.nan), ValueError, "eps must be a number, got nan"),
    (lambda: layer_norm(X, 4, quantize_to=torch.int16), TypeError, "quantize_to must be float8_e4m3fn or"),
    (lambda: layer_norm(X, X.shape, quantize_to=torch.int8), ValueError, "must be one dimension beside quantize_to"),
    (lambda: onepass.rms_norm(X, 4, weight_offset=1), ValueError, "weight_offset must be 0 when there is no weight"),
    (lambda: onepass.rms_norm(X, 4, X[0].double()), TypeError, "weight must have dtype float32 or bfloat16 or float16"),
    (lambda: onepass.add_rms_norm(X, None, 4), TypeError, "residual must be a tensor, got NoneType"),
    (lambda: onepass.add_rms_norm(X, X[:1], 4), ValueError, "residual must have shape .2, 4., got .1, 4."),
    (lambda: onepass.add_layer_norm(X, X.double(), 4), TypeError, "residual must have dtype float32 or .*, got"),
    (lambda: onepass.add_layer_norm(X, X, 4, gate=ones(3, 4)), ValueError, "gate must have shape .4,. or .2, 4., got"),
    (lambda: onepass.ada_layer_norm(X[None], X, X), ValueError, "scale must .* or .1, 1, 4. or .1, 2, 4., got .2, 4"),
    (lambda: onepass.ada_layer_norm(X, X, None), TypeError, "shift must be a tensor, got NoneType"),
    (lambda: onepass.gelu(X, "fast"), ValueError, """approximate must be "none" or "tanh", got 'fast'"""),
    (lambda: onepass.gelu(X[0, 0], quantize_to=torch.int8), ValueError, "input must have at least one dimension"),
    (lambda: onepass.swiglu(X, X[0]), ValueError, "up must have shape .2, 4., got .4,."),
    (lambda: onepass.swiglu(X, None), TypeError, "up must be a tensor, got NoneType"),
    (lambda: onepass.geglu(X, X.half()), TypeError, "up must have dtype float32, got torch.float16"),
    (lambda: layer_norm(X, 4, eps="1e-5"), TypeError, "eps must be a Python number, got str"),
    (lambda: solve(X, ones(4), ones(4), ones(7), 2, 4, 0.0), ValueError, "output must be contiguous and hold 8"),
    (lambda: solve(X.half(), ones(4), ones(4), X, 2, 4, 0.0), TypeError, "input must have dtype float32"),
    (lambda: solve(0, ones(4), ones(4), X, 2, 4, 0.0), ValueError, "input must be the address .* got 0"),
    (lambda: solve(X, 1.5, ones(4), X, 2, 4, 0.0), TypeError, "gamma must be a float32 tensor or an address"),
    (lambda: solve(X, ones(4), ones(4), X, -2, 4, 0.0), ValueError, "M must be at least 0, got -2"),
    (lambda: solve(X, ones(4), ones(4), X, 2, 4.0, 0.0), TypeError, "N must be an int, got float"),
    (lambda: solve(BUFFER[:8], ones(4), ones(4), BUFFER[1:], 2, 4, 0.0), ValueError, "overlaps"),
    (lambda: onepass.gelu_tanh(X.int()), TypeError, "input must have dtype"),
    (
        lambda: quantize(X, torch.uint8),
        TypeError,
        "dtype must be float8_e4m3fn or float8_e5m2 or int8, got torch.uint8",
    ),
    (lambda: quantize(X, per="column"), ValueError, "per must be .* got 'column'"),
    (lambda: quantize(X, per=(1, 64)), ValueError, r"per must be .* got \(1, 64\)"),
    (lambda: quantize(ones(())), ValueError, 'per must be "tensor"'),
    (lambda: quantize(X, scale=ones(2)), ValueError, r"scale must have shape \(2, 1\), got \(2,\)"),
    (lambda: quantize(X, per="tensor", scale=ones(()).half()), TypeError, "scale must have dtype float32"),
    (lambda: quantize(X, scale=0), ValueError, "scale must be a positive number"),
    (lambda: quantize(X, scale=math.inf), ValueError, "scale must be a positive number"),
    (lambda: Quantized(X, ones(()), "tensor"), TypeError, "codes must have dtype"),
    (lambda: Quantized(X.to(FP8), ones(2, 1), (128, 128)), ValueError, r"scale must have shape \(1, 1\)"),
    (lambda: quantize(X, rotation=8), ValueError, r"rotation must be None or one of \(4, 16, 64, 256\), got 8"),
    (lambda: quantize(X, rotation=16), ValueError, r"rotation must divide the last dimension of \(2, 4\), got 16"),
    (lambda: quantize(ones(256), per=(1, 128), rotation=256), ValueError, "and the blocks' width, 128, got 256"),
    (lambda: scaled_linear(q(2, 4), TURNED), ValueError, "a must have the rotation of w, 4, got None"),
    (lambda: onepass.nn.QuantLinear(X), TypeError, "linear must be an nn.Linear or .*, got Tensor"),
    (lambda: from_quantized(TURNED, inputs=None), ValueError, "rotation must be None when inputs are left"),
    (lambda: from_quantized(TURNED, inputs=0.0), ValueError, "inputs must be .* got 0.0"),
    (lambda: from_quantized(TURNED)(ones(5)), ValueError, r"input must have shape \(..., 4\), got \(5,\)"),
    (lambda: onepass.nn.QuantMLP(torch.nn.RMSNorm(4), *[from_quantized(TURNED)] * 2), ValueError, "up and down must"),
    (lambda: dequantize(X), TypeError, "q must be a Quantized"),
    (lambda: dequantize(q(2, 4), INT8), TypeError, "dtype must be float32"),
    (lambda: dequantize(with_scale(q(2, 4), ones(3))), ValueError, r"q.scale must have shape \(\)"),
    (lambda: scaled_linear(X, q(3, 4)), TypeError, "a must be a Quantized or a bfloat16 or float16 tensor"),
    (lambda: scaled_linear(q(2, 4), X), TypeError, "w must be a Quantized"),
    (lambda: scaled_linear(q(2, 4), q(3, 5)), ValueError, r"a must have shape \(..., 5\).* got \(2, 4\)"),
    (lambda: scaled_linear(q(2, 4), q(1, 3, 4)), ValueError, r"w must have shape \(N, K\)"),
    (lambda: scaled_linear(q(2, 4), q(3, 4, dtype=INT8)), TypeError, "both be INT8 or both be FP8"),
    (lambda: scaled_linear(q(2, 4), with_scale(q(3, 4), ones(3))), ValueError, "w.scale must have shape"),
    (lambda: scaled_linear(q(2, 4), q(3, 4), ones(4)), ValueError, r"bias must have shape \(3,\)"),
    (lambda: scaled_linear(q(2, 4), q(3, 4), activation="relu"), ValueError, "activation must be one of"),
    (lambda: scaled_linear(q(2, 4), q(3, 4), activation="swiglu"), ValueError, "even number of rows"),
    (lambda: scaled_linear(q(2, 4), q(3, 4), gate=ones(3, 3)), ValueError, "gate must end in 3 and broadcast"),
    (lambda: scaled_linear(q(2, 4), q(3, 4), residual=ones(3)), ValueError, r"residual must have shape \(2, 3\)"),
    (lambda: scaled_linear(q(2, 4), q(3, 4), out_dtype=torch.int32), TypeError, "needs INT8 operands"),
    (lambda: scaled_linear(q(2, 4), q(3, 4), out_dtype=FP8), TypeError, "out_dtype must be"),
    (lambda: scaled_linear(q(2, 4), q(3, 4), quantize_to=torch.half), TypeError, "quantize_to must be"),
    (lambda: scaled_linear(q(2, 4), q(3, 4), accumulate="exact"), ValueError, "accumulate must be"),
    (
        lambda: scaled_linear(*[q(4, 4, dtype=INT8)] * 2, ones(4), out_dtype=torch.int32),
        ValueError,
        "bias must be None",
    ),
    (lambda: ball_pool(CLOUD, CLOUD, CLOUD, -1), ValueError, "radius must be zero or positive, got -1"),
    (lambda: ball_pool(CLOUD, CLOUD, CLOUD, math.nan), ValueError, "radius must be zero or positive, got nan"),
    (lambda: ball_pool(X[0], CLOUD, CLOUD, 1), ValueError, r"points must have shape \(B, P, D\) or .*, got \(4,\)"),
    (lambda: ball_pool(*[CLOUD] * 3, 1, point_lengths=tensor([6])), ValueError, "lengths must be from 0 to 5, got 6"),
    (lambda: ball_pool(*[CLOUD] * 3, 1, query_lengths=tensor([1, 1])), ValueError, r"must have shape \(1,\), got \(2,"),
    (lambda: ball_pool(*[CLOUD] * 3, 1, query_lengths=ones(1)), TypeError, "query_lengths must have dtype int64"),
    (lambda: ball_pool(*[CLOUD] * 3, 1, point_offsets=tensor([0, 5])), ValueError, "give point_lengths"),
    (lambda: ball_pool(*PACKED, 1, point_offsets=tensor([0, 4, 3, 5])), ValueError, "never fall, got 4 and then 3"),
    (lambda: ball_pool(*PACKED, 1, query_offsets=tensor([0, 6])), ValueError, "run from 0 to 5, got 0 to 6"),
    (lambda: ball_pool(*PACKED, 1, point_offsets=tensor([0, 2, 5])), ValueError, "as many clouds as .* 2, got 1"),
    (lambda: ball_pool(*PACKED, 1, position_weight=X), ValueError, r"position_weight must have shape \(3, 3\)"),
    (lambda: ball_pool(INDEX, CLOUD, CLOUD, 2), ValueError, "radius must be at most the PointIndex's, 1.0, got 2"),
    (lambda: ball_pool(INDEX, CLOUD, CLOUD, 1, point_lengths=tensor([1])), ValueError, "given to the PointIndex"),
    (lambda: ball_pool(CLOUD, ones(2, 5, 3), CLOUD, 1), ValueError, r"queries must have shape \(1, Q, 3\)"),
    (lambda: ball_pool(CLOUD, CLOUD, ones(1, 3, 5), 1), ValueError, r"features must have shape \(1, 5, C\)"),
    (lambda: ball_pool(CLOUD, CLOUD.double(), CLOUD, 1), TypeError, "queries must have dtype float32"),
    (lambda: ball_pool(CLOUD.bool(), CLOUD, CLOUD, 1), TypeError, "points must have dtype float32 or"),
    (lambda: ball_pool(CLOUD, CLOUD, CLOUD.to("meta"), 1), ValueError, "features must be on the device of points"),
    (lambda: ball_pool(CLOUD, CLOUD[:, :1].expand(1, 2**31, 3), CLOUD, 1), ValueError, "at most 1073741824 queries"),
    (lambda: ball_pool(CLOUD, CLOUD, CLOUD, 1, reduce="median"), ValueError, "reduce must be .* got 'median'"),
    (lambda: onepass.knn(CLOUD, None, 1025), ValueError, "k must be from 0 to 1024, got 1025"),
    (lambda: onepass.knn(CLOUD, None, 1, query_lengths=tensor([1])), ValueError, "must be None when queries is None"),
    (lambda: onepass.ball_query(CLOUD, None, 1, 2, select="any"), ValueError, "select must be .* got 'any'"),
    (lambda: onepass.gather_neighbors(CLOUD, tensor([[0]]).expand(1, 2**30 + 1)), ValueError, "most 1073741824 rows"),
    (lambda: onepass.pool_neighbors(CLOUD, tensor([[[0]]]).expand(1, 2**40, 2)), ValueError, "most 1073741824 rows"),
    (lambda: onepass.radius_graph(INDEX, None, 2), ValueError, "radius must be at most the PointIndex's"),
    (lambda: farthest_points(CLOUD, 6), ValueError, "count must be at most the number of points in a cloud, 5, got 6"),
    (lambda: farthest_points(CLOUD, 3, point_lengths=tensor([2])), ValueError, "in a cloud, 2, got 3"),
    (lambda: farthest_points(CLOUD[0], 3, point_offsets=tensor([0, 3, 5])), ValueError, "in a cloud, 2, got 3"),
    (lambda: farthest_points(CLOUD, 1, start=5), ValueError, "start must be below .* 5, got 5"),
    (lambda: farthest_points(CLOUD, 1, start=tensor([-1])), ValueError, r"start\[0\] must be from 0 to 4, got -1"),
    (lambda: onepass.voxel_downsample(CLOUD, 0), ValueError, "size must be positive and finite, got 0"),
    (lambda: onepass.interpolate(CLOUD, None, CLOUD), TypeError, "queries must be a tensor, got NoneType"),
    (lambda: onepass.gather_neighbors(CLOUD, tensor([[5]])), ValueError, "indices must be from -1 to 4, got 5"),
    (lambda: onepass.gather_neighbors(CLOUD, tensor([[0], [0]])), ValueError, r"indices must have shape \(1, Q"),
    (lambda: onepass.pool_neighbors(CLOUD, tensor([[0]])), ValueError, r"indices must have shape \(1, Q, k\)"),
    (lambda: onepass.pool_neighbors(X, tensor([0]), offsets=tensor([0, 2])), ValueError, "must run from 0 to 1"),
    (lambda: onepass.nn.SetAbstraction(4, 8, 1, 2)(CLOUD, CLOUD), ValueError, r"features must have shape \(1, 5, 4"),
    (lambda: onepass.nn.SetAbstraction(0, 8, 1)(CLOUD), ValueError, "queries must be a tensor when .* no count"),
    (lambda: onepass.nn.FeaturePropagation(3, 2, 8)(*[CLOUD] * 3), TypeError, "skip must be a tensor, got NoneType"),
    (lambda: torch_cluster.knn(CLOUD, X, 1), ValueError, r"x must have shape \(N, D\) .* got \(1, 5, 3\)"),
    (lambda: onepass.knn(CLOUD, None, 1, norm=3), ValueError, "norm must be 1 or 2, got 3"),
    (lambda: ball_pool(X, X, X, 1, position_weight=ones(4, 4)), ValueError, "needs points of 2 or 3 axes, got 4"),
    (lambda: onepass.voxelize(CLOUD, (1, 2)), ValueError, "size must be one number, or one for each of 3 axes, got 2"),
    (lambda: farthest_points(CLOUD, tensor([6])), ValueError, r"count\[0\] must be at most .* 5, got 6"),
    (lambda: farthest_points(CLOUD, tensor([-1])), ValueError, "count must be at least 0, got -1"),
    (lambda: onepass.chamfer_distance(CLOUD, CLOUD[..., :2]), ValueError, r"y must have shape \(1, 5, 3\)"),
    (lambda: onepass.chamfer_distance(X, X, x_lengths=tensor([1])), ValueError, "give x_offsets"),
    (lambda: torch_cluster.fps(X[:, :3], tensor([1, 0])), ValueError, "batch must be sorted"),
    (lambda: torch_cluster.fps(X[:, :3], ratio=1.5), ValueError, "ratio must be from 0 to 1"),
    (lambda: onepass.nn.BallPool(-0.1), ValueError, "radius must be zero or positive"),
    (lambda: onepass.backend("cuda"), ValueError, "name must be one of 'triton', 'numba', 'reference', got 'cuda'"),
    (lambda: onepass.explain(X), TypeError, "op must be a callable .* got a tensor$"),
    (lambda: dequantize(TURNED, X), TypeError, "dtype must be float32 or .*, got a tensor$"),
    (lambda: from_quantized(q(3, 4))(X.to("meta")), ValueError, "input must be on the device of the layer, cpu"),
    (lambda: from_quantized(q(3, 4))(q(2, 4, dtype=INT8)), TypeError, "input must have FP8 codes, .* got torch.int8"),
    (lambda: from_quantized(TURNED)(q(2, 4)), ValueError, "input must have the rotation of the layer, 4, got None"),
    (lambda: onepass.nn.SetAbstraction(0, 8, 1, 2)(CLOUD[..., :2]), ValueError, "points must .* 3 axes, got 2"),
    (lambda: onepass.nn.SetAbstraction(3, 8, 1, 2)(CLOUD, CLOUD.double()), TypeError, "features .* module's dtype"),
    (lambda: onepass.nn.FeaturePropagation(3, 0, 8)(CLOUD, CLOUD, CLOUD.half()), TypeError, "the module's dtype"),
    (lambda: onepass.nn.SetAbstraction(3, [8, -1], 1), ValueError, "channels must be at least 1, got -1"),
    (lambda: torch_cluster.knn_graph(CLOUD[0], 1024), ValueError, "k must be from 0 to 1023, got 1024"),
    (lambda: torch_cluster.radius(CLOUD[0], CLOUD[0], -1), ValueError, "r must be zero or positive"),
    (lambda: torch_cluster.knn(CLOUD[0], CLOUD[0].double(), 1), TypeError, "y must have dtype float32"),
    (lambda: pointnet2_ops.ball_query(1, 2048, CLOUD, CLOUD), ValueError, "nsample must be from 0 to 1024, got 2048"),
    (lambda: pointnet2_ops.three_nn(ones(2, 5, 3), CLOUD), ValueError, r"unknown must have shape \(1, 5, 3\)"),
    (lambda: pointnet2_ops.gather_operation(CLOUD, tensor([[-1]])), ValueError, "idx must be from 0 to 2, got -1"),
    (lambda: onepass.explain("layer_norm"), TypeError, "op must be a callable"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD, ids=[f"{i}-{row[2][:24]}" for i, row in enumerate(BAD)])
def test_refused(call, kind, message):
    def attempt():
        with pytest.raises(kind, match=message):
            call()

    assert onepass.explain(attempt).calls == []
