"""Stands in for `pointnet2_modules`, of pointnet2_ops and of VoteNet. Features are (B, C, N).

The parameters have those libraries' names, so that their checkpoints load.
"""

import re
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from onepass.integrations.pointnet2_ops import (
    GroupAll,
    QueryAndGroup,
    furthest_point_sample,
    gather_operation,
    three_interpolate,
    three_nn,
)

__all__ = ["PointnetFPModule", "PointnetSAModule", "PointnetSAModuleMSG", "PointnetSAModuleVotes", "build_shared_mlp"]


def build_shared_mlp(mlp_spec: Sequence[int], bn: bool = True) -> nn.Sequential:
    """For each width after the first, a 1 x 1 convolution, BatchNorm if `bn`, and ReLU."""
    layers = nn.Sequential()
    for width, following in pairwise(mlp_spec):
        layers.append(nn.Conv2d(width, following, 1, bias=not bn))
        layers.extend([nn.BatchNorm2d(following), nn.ReLU(True)] if bn else [nn.ReLU(True)])
    return layers


def _votenet_mlp(widths: Sequence[int], bn: bool) -> nn.Sequential:
    """The same layers, nested and initialised as VoteNet's are."""
    layers = nn.Sequential()
    for number, (width, following) in enumerate(pairwise(widths)):
        conv = nn.Conv2d(width, following, 1, bias=not bn)
        nn.init.kaiming_normal_(conv.weight)
        parts: OrderedDict[str, nn.Module] = OrderedDict(conv=conv)
        if conv.bias is None:
            parts["bn"] = nn.Sequential(OrderedDict(bn=nn.BatchNorm2d(following)))
        else:
            nn.init.zeros_(conv.bias)
        layers.add_module(f"layer{number}", nn.Sequential(OrderedDict(parts, activation=nn.ReLU(True))))
    return layers


def _with_xyz(widths: Sequence[int], use_xyz: bool) -> list[int]:
    return [width + 3 * (use_xyz and number == 0) for number, width in enumerate(widths)]


def _grouper(
    npoint: int | None, radius: float | None, nsample: int | None, use_xyz: bool, **options: bool
) -> nn.Module:
    if npoint is None:
        return GroupAll(use_xyz, options.get("ret_grouped_xyz", False))
    if radius is None or nsample is None:
        raise ValueError(f"radius and nsample must be numbers beside an npoint, got {radius} and {nsample}")
    return QueryAndGroup(radius, nsample, use_xyz, **options)


def _centres(xyz: Tensor, indices: Tensor) -> Tensor:
    return gather_operation(xyz.mT, indices).mT.contiguous()


class PointnetSAModuleMSG(nn.Module):
    """Set abstraction at several radii: the `npoint` centres, or None for the whole cloud, and their features."""

    def __init__(
        self,
        npoint: int | None,
        radii: Sequence[float | None],
        nsamples: Sequence[int | None],
        mlps: Sequence[Sequence[int]],
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__()
        if not len(radii) == len(nsamples) == len(mlps):
            lengths = f"{len(radii)}, {len(nsamples)} and {len(mlps)}"
            raise ValueError(f"radii, nsamples and mlps must be of one length, got {lengths}")
        self.npoint = npoint
        self.groupers = nn.ModuleList(_grouper(npoint, *ball, use_xyz) for ball in zip(radii, nsamples, strict=True))
        self.mlps = nn.ModuleList(build_shared_mlp(_with_xyz(widths, use_xyz), bn) for widths in mlps)

    def forward(self, xyz: Tensor, features: Tensor | None) -> tuple[Tensor | None, Tensor]:
        centres = None if self.npoint is None else _centres(xyz, furthest_point_sample(xyz, self.npoint))
        scales = zip(self.groupers, self.mlps, strict=True)
        return centres, torch.cat([mlp(grouper(xyz, centres, features)).max(3).values for grouper, mlp in scales], 1)


class PointnetSAModule(PointnetSAModuleMSG):
    """Set abstraction at one radius."""

    def __init__(
        self,
        mlp: Sequence[int],
        npoint: int | None = None,
        radius: float | None = None,
        nsample: int | None = None,
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__(npoint, [radius], [nsample], [mlp], bn, use_xyz)


class PointnetSAModuleVotes(nn.Module):
    """VoteNet's set abstraction. It also gives the centres' indices, and with `ret_unique_cnt` the balls' sizes."""

    def __init__(
        self,
        *,
        mlp: Sequence[int],
        npoint: int | None = None,
        radius: float | None = None,
        nsample: int | None = None,
        bn: bool = True,
        use_xyz: bool = True,
        pooling: str = "max",
        sigma: float | None = None,
        normalize_xyz: bool = False,
        sample_uniformly: bool = False,
        ret_unique_cnt: bool = False,
    ) -> None:
        super().__init__()
        if pooling not in ("max", "avg", "rbf"):
            raise ValueError(f'pooling must be "max", "avg" or "rbf", got {pooling!r}')
        self.npoint, self.radius, self.nsample, self.pooling = npoint, radius, nsample, pooling
        self.sigma = radius / 2 if sigma is None and radius is not None else sigma
        if pooling == "rbf" and self.sigma is None:
            raise ValueError('sigma or radius must be a number when pooling is "rbf", got None')
        options = {
            "normalize_xyz": normalize_xyz,
            "sample_uniformly": sample_uniformly,
            "ret_unique_cnt": ret_unique_cnt,
        }
        self.grouper = _grouper(npoint, radius, nsample, use_xyz, ret_grouped_xyz=True, **options)
        self.mlp_module = _votenet_mlp(_with_xyz(mlp, use_xyz), bn)

    def forward(self, xyz: Tensor, features: Tensor | None = None, inds: Tensor | None = None) -> tuple[Any, ...]:
        if inds is None and self.npoint is not None:
            inds = furthest_point_sample(xyz, self.npoint)
        elif inds is not None and inds.shape[1:] != (self.npoint,):
            raise ValueError(f"inds must have shape (B, {self.npoint}), got {tuple(inds.shape)}")
        centres = None if inds is None else _centres(xyz, inds)
        grouped, offsets, *counts = self.grouper(xyz, centres, features)
        values = self.mlp_module(grouped)
        if self.pooling == "rbf" and self.sigma is not None:
            values = values * (offsets.square().sum(1, keepdim=True) / (-2 * self.sigma**2)).exp()
        return centres, values.max(3).values if self.pooling == "max" else values.mean(3), inds, *counts


def _rename_votenets(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    step = 3 if any(isinstance(layer, nn.BatchNorm2d) for layer in module.mlp) else 2
    for key in list(state):
        if found := re.fullmatch(rf"{re.escape(prefix)}mlp\.layer(\d+)\.(conv|bn\.bn)\.(\w+)", key):
            number, part, leaf = found.groups()
            state[f"{prefix}mlp.{step * int(number) + (part != 'conv')}.{leaf}"] = state.pop(key)


class PointnetFPModule(nn.Module):
    """Feature propagation from the `known` points to the `unknown`. It loads either library's names for its layers."""

    def __init__(self, mlp: Sequence[int], bn: bool = True) -> None:
        super().__init__()
        self.mlp = build_shared_mlp(mlp, bn)
        self.register_load_state_dict_pre_hook(_rename_votenets)

    def forward(
        self, unknown: Tensor, known: Tensor | None, unknow_feats: Tensor | None, known_feats: Tensor
    ) -> Tensor:
        if known is None:
            joined = known_feats.expand(-1, -1, unknown.shape[1])
        else:
            distances, indices = three_nn(unknown, known)
            weights = 1 / (distances + 1e-8)
            joined = three_interpolate(known_feats, indices, weights / weights.sum(2, keepdim=True))
        joined = joined if unknow_feats is None else torch.cat([joined, unknow_feats], 1)
        return self.mlp(joined[..., None])[..., 0]
