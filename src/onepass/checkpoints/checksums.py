"""A tensor's checksum: the CRC-32 of each 4 MiB of its bytes, in hexadecimal. Threads share the pieces."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

PIECE = 4 << 20


def checksum(tensor: Tensor) -> str:
    if tensor.numel() == 0:
        return ""
    data = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
    pieces = [data[start : start + PIECE] for start in range(0, len(data), PIECE)]
    if len(pieces) == 1:
        return f"{zlib.crc32(data):08x}"
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return "".join(f"{value:08x}" for value in pool.map(zlib.crc32, pieces))
