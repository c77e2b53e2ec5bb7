"""A vision transformer's patch embedding, as the matrix product that it is."""

import torch.nn.functional as F
from torch import Tensor, nn


class PatchConv2d(nn.Conv2d):
    """For patches that do not overlap. On three channels, cuDNN's convolution takes several times as long.

    The result lies channels last, as the tokens that are made of it should. Pickles name this class.
    """

    def forward(self, input: Tensor) -> Tensor:
        (height, width), K = self.kernel_size, self.weight[0].numel()
        if input.dim() != 4 or input.shape[1] != self.in_channels:
            return super().forward(input)
        patches = input.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
        operands = patches, self.weight.flatten(1)
        # Matrix units want whole 16 bytes.
        x, weight = (F.pad(each, (0, -K % 8)) if K % 8 else each for each in operands)
        return F.linear(x, weight, self.bias).permute(0, 3, 1, 2)


def swap_patches(module: nn.Module) -> list[str]:
    """The names of the children of `module` that now are such products."""
    children = module.named_children() if "PatchEmbed" in type(module).__name__ else ()
    found = {name: child for name, child in children if type(child) in (nn.Conv2d, PatchConv2d)}
    plain = [
        name for name, conv in found.items()
        if (conv.stride, conv.padding, conv.dilation, conv.groups) == (conv.kernel_size, (0, 0), (1, 1), 1)
    ]  # fmt: skip
    for name in plain:
        found[name].__class__ = PatchConv2d
    return plain
