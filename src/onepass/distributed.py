"""Styles for `torch.distributed.tensor.parallel.parallelize_module` that take onepass's layers.

Those for `QuantLinear` have the arguments of PyTorch's, and leave other layers to those.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, parallel
from torch.nn import Module, Parameter

from onepass.nn.experts import QuantExperts
from onepass.nn.linear import QuantLinear
from onepass.runtime import shards
from onepass.runtime.compat import modules

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel"]


class _ShardedLinear(QuantLinear):
    """Its codes, scales and bias are DTensors, so that `torch.distributed.checkpoint` sees the whole of each."""

    def forward(self, input: Any) -> Tensor:
        if len(self.adapters):
            raise RuntimeError(f"a sharded QuantLinear must have no adapters, got {list(self.adapters)}")
        codes: Any = self.codes
        bias: Any = self.bias
        mesh, by_inputs = codes.device_mesh, codes.placements[0].dim == 1
        if isinstance(bias, DTensor):  # where the processes' results are added up, each brings its share
            bias = bias.to_local(grad_placements=[Partial()]) / mesh.size() if by_inputs else bias.to_local()
        buffers = {name: t.to_local() if isinstance(t, DTensor) else t for name, t in modules.own_buffers(self).items()}
        local = modules.with_members(self, {"bias": bias, "codes": codes.to_local()}, buffers, QuantLinear)
        local.out_features, local.in_features = local._quantized().shape
        result = local.forward(input.to_local(grad_placements=None if by_inputs else [Partial()]))
        shape = torch.Size([*input.shape[:-1], self.out_features])
        placement = Partial() if by_inputs else Shard(len(shape) - 1)
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(result, mesh, [placement], shape=shape, stride=strides)


def _shard(style: Any, layer: QuantLinear, mesh: DeviceMesh, dim: int) -> Module:
    if isinstance(layer, _ShardedLinear) or len(layer.adapters):
        raise ValueError(f"a QuantLinear must be whole and have no adapters when it is sharded, got {layer}")
    weight = layer._quantized().shard(mesh, dim, src_data_rank=style.src_data_rank)
    for name, tensor in weight._tensors().items():
        setattr(layer, name, tensor)
    if layer.bias is not None:
        bias = shards.distributed(layer.bias, mesh, 0 if dim == 0 else None, style.src_data_rank)
        layer.bias = Parameter(bias, layer.bias.requires_grad)
    layer.__class__ = _ShardedLinear
    return distribute_module(
        layer,
        mesh,
        lambda *_: None,
        partial(style._prepare_input_fn, style.input_layouts, (Shard(-1) if dim else Replicate(),)),
        partial(style._prepare_output_fn, style.output_layouts, style.use_local_output),
    )


class _QuantStyle(parallel.ParallelStyle):
    """Goes before one of PyTorch's styles, which gets the other layers."""

    _dim: int  # of the (N, K) weight, along which it is cut

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        if isinstance(module, QuantLinear):
            return _shard(self, module, device_mesh, self._dim)
        return super()._apply(module, device_mesh)  # type: ignore[safe-super]


class ColwiseParallel(_QuantStyle, parallel.ColwiseParallel):
    """Each process makes some of the outputs, with the bits that the whole layer gives them."""

    _dim = 0


class RowwiseParallel(_QuantStyle, parallel.RowwiseParallel):
    """Each process takes some of the inputs, and quantises them under scales of its own."""

    _dim = 1


class ExpertParallel(parallel.ParallelStyle):
    """For `QuantExperts`: each process keeps some of the experts and runs them on all tokens. The results add up."""

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        if not isinstance(module, QuantExperts):
            raise TypeError(f"ExpertParallel must be given a QuantExperts, got {type(module).__name__}")
        if shards.is_sharded(module.down.codes) or module._after is not None:
            raise ValueError("a QuantExperts must be whole, and have no norm after its experts, when it is sharded")
        if module.num_experts % device_mesh.size():
            raise ValueError(
                f"num_experts must be a multiple of {device_mesh.size()} processes, got {module.num_experts}"
            )
        for stack in module.gate_up, module.down:
            for name, tensor in {**modules.own_parameters(stack), **modules.own_buffers(stack)}.items():
                if tensor is not None:
                    part = shards.distributed(tensor, device_mesh, 0, self.src_data_rank)
                    setattr(stack, name, Parameter(part, tensor.requires_grad) if name == "bias" else part)
        return module
