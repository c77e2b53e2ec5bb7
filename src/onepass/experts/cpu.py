"""On a CPU the two grouped GEMMs take nearly all the time, so the steps serve, around those kernels."""

from collections.abc import Callable
from typing import Any

import torch

from onepass.experts import steps
from onepass.experts.arguments import TENSORS, ExpertsArgs, ExpertsResults


def experts(args: ExpertsArgs, results: ExpertsResults) -> Callable[..., object]:
    options, count = args[TENSORS:], len(args.up)

    def fill(*tensors: Any) -> None:
        given = ExpertsArgs._make([*tensors[:TENSORS], *options])
        steps.check_indices(given.indices, count)
        with torch.no_grad():
            tensors[-1].copy_(steps.of_operator(given))

    return fill
