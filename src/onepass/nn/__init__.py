"""The ops as modules. Pickles name this package, so the classes say that they live here."""

from onepass.nn.experts import QuantExperts
from onepass.nn.layers import GELUTanh, LayerNorm, RMSNorm
from onepass.nn.linear import QuantLinear
from onepass.nn.mlp import QuantMLP
from onepass.nn.pointnet import FeaturePropagation, SetAbstraction
from onepass.nn.points import BallPool

__all__ = [
    "BallPool",
    "FeaturePropagation",
    "GELUTanh",
    "LayerNorm",
    "QuantExperts",
    "QuantLinear",
    "QuantMLP",
    "RMSNorm",
    "SetAbstraction",
]
