"""Transformer blocks that run as a few kernels around their 8-bit layers."""

from torch import nn

from onepass.models.blocks.flux import Double, Single
from onepass.models.blocks.plan import Plan
from onepass.models.blocks.probe import verify
from onepass.models.blocks.swapped import follow
from onepass.models.blocks.transformer import PostNorm, PreNorm

__all__ = ["follow", "plan_for"]


def plan_for(block: nn.Module) -> Plan | None:
    """None for a module that resembles no known block. One that only resembles one raises `Unknown`."""
    for kind in PreNorm, PostNorm, Double, Single:
        if kind.suits(block):
            plan = kind(block)
            verify(block, plan)
            return plan
    return None
