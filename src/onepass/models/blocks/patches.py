"""An image or video transformer's patch embedding, as the GEMM that it is."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from onepass.nn.swapping import has_foreign_forward, swap


def _as_gemm(conv: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """For patches that do not overlap. On three channels, cuDNN's convolution takes several times as long.

    The result lies channels last, as the tokens that are made of it should. Pickles name this function.
    """
    dims = len(conv.kernel_size)
    if len(args) != 1 or kwargs or args[0].dim() != dims + 2 or args[0].shape[1] != conv.in_channels:
        return None
    (patches,), weight = args, conv.weight.flatten(1)
    for dim, size in enumerate(conv.kernel_size, 2):
        patches = patches.unfold(dim, size, size)
    patches = patches.movedim(1, dims + 1).flatten(dims + 1)
    if padding := -weight.shape[1] % 8:  # tensor cores want whole 16 bytes
        patches, weight = F.pad(patches, (0, padding)), F.pad(weight, (0, padding))
    return F.linear(patches, weight, conv.bias).movedim(-1, 1)


class PatchConv2d(nn.Conv2d):
    """Pickles of release 0.1.0 name this class, and give a swapped `nn.Conv2d`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__class__ = nn.Conv2d  # type: ignore[assignment]
        swap(self, _as_gemm)


def swap_patches(module: nn.Module) -> list[str]:
    """The names of the children of `module` that now run as a GEMM."""
    names = []
    conv: Any
    for name, conv in module.named_children():
        embeds = "PatchEmbed" in type(module).__name__ or (name == "patch_embedding" and type(conv) is nn.Conv3d)
        if not embeds or type(conv) not in (nn.Conv2d, nn.Conv3d):
            continue
        dense = set(conv.padding) == {0} and set(conv.dilation) == {1} and conv.groups == 1
        if dense and conv.stride == conv.kernel_size and not has_foreign_forward(conv):
            swap(conv, _as_gemm)
            names.append(name)
    return names
