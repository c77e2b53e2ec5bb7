"""Experts whose weights are DTensors, cut by expert. Each process runs its own on all tokens; the results add up."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from onepass.experts import ops, steps
from onepass.experts.arguments import STACK_TENSORS, Stack


def on_own_experts(run: Callable[..., Tensor], input: Any, indices: Any, weights: Any, tensors: tuple[Any, ...]) -> Any:
    """Plain tensors count as the same in every process. The result is of the kind of `input`, and cut as that is."""
    codes, *_ = tensors
    mesh, count = codes.device_mesh, codes.shape[0]
    for each in tensors:
        placements = each.placements if isinstance(each, DTensor) else "a plain tensor"
        if each is not None and (placements != (Shard(0),) or count % mesh.size()):
            raise ValueError(
                f"the tensors of {count} experts must be cut evenly by expert, as Shard(0) on a mesh of one dimension,"
                f" got {placements} on {mesh}"
            )

    def whole(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        tensor = tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh, [Replicate()])
        return tensor.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    x, indices, weights = map(whole, (input, indices, weights))
    mine = tuple(each if each is None else each.to_local() for each in tensors)
    ops.check_call(x, indices, weights, Stack._make([*mine[:STACK_TENSORS], 1]))
    if indices.is_cpu and not torch.compiler.is_compiling():
        steps.check_indices(indices, count)
    share = count // mesh.size()
    own = indices - mesh.get_local_rank() * share
    result = DTensor.from_local(
        run(x, torch.where((own >= 0) & (own < share), own, share), weights, mine), mesh, [Partial()]
    )
    if isinstance(input, DTensor):
        return result.redistribute(mesh, [Replicate() if each.is_partial() else each for each in input.placements])
    return result.full_tensor()
