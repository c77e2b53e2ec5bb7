"""Stand-ins for PyTorch's norm and activation modules."""

import torch
from torch import Tensor

from onepass.activation import gelu_tanh
from onepass.norm import layer_norm, rms_norm


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with its arguments and its state dict."""

    __module__ = "onepass.nn"

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with its arguments and its state dict."""

    __module__ = "onepass.nn"

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GELUTanh(torch.nn.Module):
    """`torch.nn.GELU(approximate="tanh")`."""

    __module__ = "onepass.nn"

    def forward(self, input: Tensor) -> Tensor:
        return gelu_tanh(input)
