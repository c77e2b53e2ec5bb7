"""The experts in plain PyTorch: the steps, whose GEMMs and conversions then take their references too."""

from torch import Tensor

from onepass.experts import steps
from onepass.experts.arguments import ExpertsArgs


def experts(args: ExpertsArgs) -> Tensor:
    if args.indices.is_cpu:
        steps.check_indices(args.indices, len(args.up))
    return steps.of_operator(args)
