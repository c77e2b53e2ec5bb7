"""A vision transformer's patch embedding, as the GEMM that it is."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from onepass.nn.swapping import has_foreign_forward, swap


def _as_gemm(conv: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """For patches that do not overlap. On three channels, cuDNN's convolution takes several times as long.

    The result lies channels last, as the tokens that are made of it should. Pickles name this function.
    """
    if len(args) != 1 or kwargs or args[0].dim() != 4 or args[0].shape[1] != conv.in_channels:
        return None
    (input,), (height, width), weight = args, conv.kernel_size, conv.weight.flatten(1)
    patches = input.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
    if padding := -weight.shape[1] % 8:  # tensor cores want whole 16 bytes
        patches, weight = F.pad(patches, (0, padding)), F.pad(weight, (0, padding))
    return F.linear(patches, weight, conv.bias).permute(0, 3, 1, 2)


class PatchConv2d(nn.Conv2d):
    """Pickles of release 0.1.0 name this class, and give a swapped `nn.Conv2d`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__class__ = nn.Conv2d  # type: ignore[assignment]
        swap(self, _as_gemm)


def swap_patches(module: nn.Module) -> list[str]:
    """The names of the children of `module` that now run as a GEMM."""
    names = []
    for name, conv in module.named_children() if "PatchEmbed" in type(module).__name__ else ():
        if type(conv) is not nn.Conv2d or has_foreign_forward(conv):
            continue
        if (conv.stride, conv.padding, conv.dilation, conv.groups) == (conv.kernel_size, (0, 0), (1, 1), 1):
            swap(conv, _as_gemm)
            names.append(name)
    return names
