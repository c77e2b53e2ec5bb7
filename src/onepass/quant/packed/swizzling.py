"""The layouts of cuBLAS, in which ComfyUI keeps its files and comfy-kitchen its tensors.

Scales lie in tiles of 128 rows by 4, padded with zeros. Within a tile, rows that are 32 apart are neighbours.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def swizzled_shape(rows: int, cols: int) -> tuple[int, int]:
    return rows + -rows % 128, cols + -cols % 4


def swizzled(scales: Tensor) -> Tensor:
    (rows, cols), shape = scales.shape, swizzled_shape(*scales.shape)
    padded = F.pad(scales.view(torch.uint8), (0, shape[1] - cols, 0, shape[0] - rows))
    return padded.view(shape[0] // 128, 4, 32, shape[1] // 4, 4).transpose(1, 3).reshape(shape).view(scales.dtype)


def unswizzled(scales: Tensor, rows: int, cols: int) -> Tensor:
    shape = swizzled_shape(rows, cols)
    tiles = scales.view(torch.uint8).reshape(shape[0] // 128, shape[1] // 4, 32, 4, 4)
    return tiles.transpose(1, 3).reshape(shape)[:rows, :cols].contiguous().view(scales.dtype)


def swapped_nibbles(codes: Tensor) -> Tensor:
    return codes << 4 | codes >> 4
