"""The arguments and results of the operator that measures scales and encodes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class QuantizeArgs(NamedTuple):
    input: Tensor
    dtype: torch.dtype
    group: Sequence[int]
    rotation: int  # 1 for none


class QuantizeResults(NamedTuple):
    codes: Tensor
    scale: Tensor
