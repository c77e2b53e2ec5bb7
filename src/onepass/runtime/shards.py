"""DTensors: each process runs an op on its own shards, and autograd sees to the rest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    """How an op's tensors may be sharded. The op must treat every place along the aligned dimensions apart."""

    leader: int  # the tensor whose sharding the results follow
    aligned_dims: Sequence[int]  # for each tensor, how many first dimensions line up with the leader's


def is_sharded(tensor: Any) -> bool:
    """Without importing `torch.distributed.tensor`, which takes half a second."""
    return hasattr(tensor, "device_mesh")


def on_shards(function: Callable[..., Any], tensors: Sequence[Any], rule: Rule) -> Any:
    """`function(*tensors)`. What is sharded any other way is gathered first, and plain tensors count as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    (lead, counts), mesh = rule, next(tensor for tensor in tensors if is_sharded(tensor)).device_mesh
    copies = [Replicate()] * mesh.ndim
    tensors = [t if t is None or is_sharded(t) else DTensor.from_local(t, mesh, copies) for t in tensors]
    main = tensors[lead]
    kept: list[Any] = [p if type(p) is Shard and p.dim < counts[lead] else Replicate() for p in main.placements]

    def local(tensor: Any, count: int) -> Tensor:
        if tensor.device_mesh != mesh:
            raise ValueError(f"DTensors must share one device mesh, got {tensor.device_mesh} and {mesh}")
        shared = [p.is_shard() and not (p.dim < count and tensor.shape[p.dim] == main.shape[p.dim]) for p in kept]
        placements = tuple(Replicate() if whole else p for p, whole in zip(kept, shared, strict=True))
        tensor = tensor if tensor.placements == placements else tensor.redistribute(mesh, placements)
        return tensor.to_local(
            grad_placements=[Partial() if whole else p for p, whole in zip(kept, shared, strict=True)]
        )

    def spread(result: Tensor | None) -> Tensor | None:
        if result is None:
            return None
        dims = [p.dim for p in kept if p.is_shard()]
        shape = torch.Size([main.shape[dim] if dim in dims else size for dim, size in enumerate(result.shape)])
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(result.contiguous(), mesh, kept, shape=shape, stride=strides)

    results = function(*(None if t is None else local(t, count) for t, count in zip(tensors, counts, strict=True)))
    return tuple(map(spread, results)) if type(results) is tuple else spread(results)


def distributed(tensor: Tensor, mesh: Any, dim: int | None, src_data_rank: int | None) -> Tensor:
    """A DTensor that is cut along `dim`, or whole in every process. Its part is a copy, to let go of `tensor`."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    placements, sent = [Replicate() if dim is None else Shard(dim)], tensor.detach()
    sent = sent.view(torch.int8) if tensor.dtype.itemsize == 1 else sent  # collectives take no FP8
    mine = distribute_tensor(sent, mesh, placements, src_data_rank=src_data_rank).to_local()
    mine = mine.clone(memory_format=torch.contiguous_format).view(tensor.dtype)
    return DTensor.from_local(mine, mesh, placements, shape=tensor.shape, stride=tensor.stride())
