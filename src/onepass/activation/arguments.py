"""The arguments and results of the activation operators."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class ActivationArgs(NamedTuple):
    """`name(input) * up`, as `codes` if there is such a type."""

    input: Tensor
    up: Tensor | None
    name: str
    codes: torch.dtype | None


class ActivationResults(NamedTuple):
    out: Tensor
    scale: Tensor | None  # for codes


class BackwardArgs(NamedTuple):
    grad: Tensor
    input: Tensor
    up: Tensor | None
    name: str
    wanted: Sequence[bool]  # for each of the `Gradients`


class Gradients(NamedTuple):
    d_input: Tensor | None
    d_up: Tensor | None


class ForwardTensors(NamedTuple):
    """A number for each tensor of an elementwise kernel: its address, or the stride of its rows."""

    x: int
    up: int
    y: int


class BackwardTensors(NamedTuple):
    dy: int
    x: int
    up: int
    dx: int
    d_up: int
