"""Styles for `torch.distributed.tensor.parallel.parallelize_module` that take `QuantLinear` too.

They have the arguments of PyTorch's, and leave other layers to those.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor, parallel
from torch.nn import Module, Parameter

from onepass.nn.linear import QuantLinear
from onepass.quant.constants import group_of

__all__ = ["ColwiseParallel", "RowwiseParallel"]


class _ShardedLinear(QuantLinear):
    """Its codes, scales and bias are DTensors, so that `torch.distributed.checkpoint` sees the whole of each."""

    def forward(self, input: Any) -> Tensor:
        if len(self.adapters):
            raise RuntimeError(f"a sharded QuantLinear must have no adapters, got {list(self.adapters)}")
        codes: Any = self.codes
        mesh, by_inputs, bias = codes.device_mesh, codes.placements[0].dim == 1, self.bias
        if isinstance(bias, DTensor):  # where the processes' results are added up, each brings its share
            bias = bias.to_local(grad_placements=[Partial()]) / mesh.size() if by_inputs else bias.to_local()
        buffers = {name: t.to_local() if isinstance(t, DTensor) else t for name, t in self._buffers.items()}
        local: Any = object.__new__(QuantLinear)
        vars(local).update(vars(self), _buffers=buffers, _parameters={"bias": bias})
        local.out_features, local.in_features = local.codes.shape
        result = local.forward(input.to_local(grad_placements=None if by_inputs else [Partial()]))
        shape = torch.Size([*input.shape[:-1], self.out_features])
        placement = Partial() if by_inputs else Shard(len(shape) - 1)
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(result, mesh, [placement], shape=shape, stride=strides)


def _shard(style: Any, layer: QuantLinear, mesh: Any, dim: int) -> Module:
    group, size = group_of(layer.per), layer.codes.shape[dim]
    step = max(group[dim], 1) if dim == 0 else max(group[1], layer.rotation or 1, 16)
    if size % (step * mesh.size()):
        name = "in_features" if dim else "out_features"
        raise ValueError(f"{name} must be a multiple of {step} for each of {mesh.size()} processes, got {size}")
    if isinstance(layer, _ShardedLinear) or len(layer.adapters):
        raise ValueError(f"a QuantLinear must be whole and have no adapters when it is sharded, got {layer}")

    def placed(tensor: Tensor, cut: bool) -> Tensor:
        """Collectives take no FP8, so codes go as bytes. A slice is copied, to let go of the whole."""
        placements, sent = [Shard(dim) if cut else Replicate()], tensor.detach()
        sent = sent.view(torch.int8) if tensor.dtype.itemsize == 1 else sent
        mine = distribute_tensor(sent, mesh, placements, src_data_rank=style.src_data_rank).to_local()
        mine = mine.clone(memory_format=torch.contiguous_format).view(tensor.dtype)
        return DTensor.from_local(mine, mesh, placements, shape=tensor.shape, stride=tensor.stride())

    layer.codes, layer.scale, layer._joint = placed(layer.codes, True), placed(layer.scale, group[dim] > 0), None
    if layer.bias is not None:
        layer.bias = Parameter(placed(layer.bias, dim == 0), layer.bias.requires_grad)
    layer.__class__ = _ShardedLinear
    return distribute_module(
        layer, mesh, lambda *_: None,
        partial(style._prepare_input_fn, style.input_layouts, (Shard(-1) if dim else Replicate(),)),
        partial(style._prepare_output_fn, style.output_layouts, style.use_local_output),
    )  # fmt: skip


class _QuantStyle(parallel.ParallelStyle):
    """Goes before one of PyTorch's styles, which gets the other layers."""

    _dim: int  # of the (N, K) weight, along which it is cut

    def _apply(self, module: Module, device_mesh: Any) -> Module:
        if isinstance(module, QuantLinear):
            return _shard(self, module, device_mesh, self._dim)
        return super()._apply(module, device_mesh)  # type: ignore[safe-super]


class ColwiseParallel(_QuantStyle, parallel.ColwiseParallel):
    """Each process makes some of the outputs, with the bits that the whole layer gives them."""

    _dim = 0


class RowwiseParallel(_QuantStyle, parallel.RowwiseParallel):
    """Each process takes some of the inputs, and quantises them under scales of its own."""

    _dim = 1
