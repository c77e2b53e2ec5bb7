"""Benchmarks of `QuantLinear` on a CPU, from float32 input, beside float32 and ONNX Runtime's dynamic INT8."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import onepass
from onepass.bench.case import FP8_ERROR, Case, Race, Timed, label, relative_error
from onepass.nn import QuantLinear
from onepass.nn.linear import Adapter

SHAPES = [(512, 3072, 768), (64, 4096, 4096), (1, 4096, 4096)]


def _onnx_runtime(plain: nn.Linear, x: Tensor) -> Timed | None:
    """The fused node that its optimiser makes of a dynamically quantised layer."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        return None
    onnx, runtime = import_module("onnx"), import_module("onnxruntime")
    weight, helper = onepass.quantize(plain.weight, torch.int8), onnx.helper
    stored = {"codes": weight.codes.T, "scale": weight.scale.flatten(), "bias": plain.bias}
    node = helper.make_node("DynamicQuantizeMatMul", ["x", "codes", "scale", "", "bias"], ["y"], domain="com.microsoft")
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    constants = [onnx.numpy_helper.from_array(tensor.contiguous().numpy(), name) for name, tensor in stored.items()]
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "layer", *ends, constants), opset_imports=versions, ir_version=8
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the next turn
    return partial(runtime.InferenceSession(model.SerializeToString(), options).run, None, {"x": x.numpy()})


def race(M: int, N: int, K: int, dtype: torch.dtype, rank: int) -> Race:
    plain, x = nn.Linear(K, N).requires_grad_(False), torch.randn(M, K)
    layer, weight = QuantLinear(plain, dtype), plain.weight.double()
    peers: dict[str, Any] = {"float32": lambda: partial(plain, x)}
    if rank:
        adapter = Adapter(torch.randn(rank, K) / K, torch.randn(N, rank) / rank).requires_grad_(False)
        layer.adapters["a"], weight = adapter, weight + adapter.up.double() @ adapter.down.double()
    elif dtype == torch.int8:
        peers["ONNX Runtime"] = partial(_onnx_runtime, plain, x)
    true = F.linear(x[:64].double(), weight, plain.bias.double())
    return Race(partial(layer, x), lambda: relative_error([layer(x)[:64]], [true]), 1.5 * FP8_ERROR, peers)


def cases(quick: bool) -> Iterator[Case]:
    for rank in 0, 32:
        for dtype in torch.int8, torch.float8_e4m3fn:
            for shape in SHAPES[: 1 if quick else None]:
                work = "QuantLinear" + f", rank-{rank} LoRA" * bool(rank)
                yield Case(work, label(shape, dtype), partial(race, *shape, dtype, rank), settled=True)
