"""An INT8 MLP whose weights are shared out among processes, with its norm sharded over the sequence.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, init_device_mesh
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import onepass
from onepass.distributed import ColwiseParallel, RowwiseParallel


@torch.no_grad()
def main() -> None:
    if "WORLD_SIZE" not in os.environ:
        raise SystemExit(f"Start this with torchrun: {__doc__.splitlines()[-1]}")
    count = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh, rank, hidden = init_device_mesh(device, (count,)), dist.get_rank(), 1024 * count
    torch.manual_seed(0)
    layers = onepass.nn.LayerNorm(512), nn.Linear(512, hidden), onepass.nn.GELUTanh(), nn.Linear(hidden, 512)
    model, x = nn.Sequential(*layers).to(device), torch.randn(2, 32 * count, 512).to(device)
    mine, expected = (tokens.chunk(count, 1)[rank].contiguous() for tokens in (x, model(x)))

    onepass.quantize_model(model, torch.int8)
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    error = (parallelize_module(model, mesh, plan)(mine) - expected).norm() / expected.norm()
    if rank == 0:
        held = sum(model[i].codes.to_local().nbytes for i in (1, 3))
        print(f"{count} processes on {device} hold {held:,} bytes of codes each; relative error: {error:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
