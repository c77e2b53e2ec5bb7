"""Stands in for `pointnet2_ops.pointnet2_utils`: int32 indices, and features as (B, C, N).

from onepass.integrations import pointnet2_ops as pointnet2_utils
"""

import math
from typing import Any

import torch
from torch import Tensor

from onepass.points import clouds, indexed, neighbors, operators, sampling
from onepass.points.constants import MAX_NEIGHBOURS, MAX_POINTS
from onepass.points.index import search
from onepass.runtime import checks
from onepass.runtime.layout import compute_type

__all__ = [
    "GroupAll",
    "QueryAndGroup",
    "ball_query",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "three_interpolate",
    "three_nn",
]

_NEAR_ORIGIN = 1e-3  # a squared length up to which that library takes a point for padding


def _three(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        checks.tensor(name, tensor, indexed.LABELS)
        if tensor.dim() != 3:
            wanted = "(B, C, N)" if name == "features" else "(B, N, 3)"
            raise checks.ShapeError(f"{name} must have shape {wanted}, got {tuple(tensor.shape)}")


def _pair(**tensors: Tensor) -> tuple[Tensor, Tensor]:
    """A cloud and its queries, checked under that library's names."""
    _three(**tensors)
    (name, other), (points, queries) = tensors, (clouds.coordinates(*each) for each in tensors.items())
    checks.companion(other, queries, (points.dtype,), (len(points), queries.shape[1], points.shape[2]), name, points)
    return points, queries


def _as_float32(value: float) -> float:
    """Rounded to 24 bits by Veltkamp's splitting, which torch.compile can follow even for a radius that varies."""
    scaled = value * (2**29 + 1)
    return scaled - (scaled - value) if value < 2.0**128 else math.inf


def furthest_point_sample(xyz: Tensor, npoint: int) -> Tensor:
    """(B, npoint), from point 0 on. Other points within 0.032 of the origin are passed over; 0 fills what is left."""
    _three(xyz=xyz)
    xyz = clouds.coordinates("xyz", xyz.detach())
    unused = xyz.square().sum(-1, keepdim=True) <= _NEAR_ORIGIN
    unused[:, :1] = False
    found = search(xyz.masked_fill(unused, torch.nan), None)
    return sampling.sampled(found, checks.count("npoint", npoint, MAX_POINTS // max(len(xyz), 1))).clamp(min=0).int()


def ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """(B, npoint, nsample): the first points strictly inside each ball, then its first again; 0 for an empty ball."""
    (xyz, new_xyz), nsample = _pair(xyz=xyz, new_xyz=new_xyz), checks.count("nsample", nsample, MAX_NEIGHBOURS)
    single = _as_float32(checks.non_negative("radius", clouds.plain_number(radius)))  # as that library takes it
    indices = neighbors.ball_query(xyz, new_xyz, single, nsample, select="first", inclusive=False)
    return torch.where(indices >= 0, indices, indices[..., :1].clamp(min=0)).int()


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """The distances, not squared, and the indices of the three known points nearest each unknown one."""
    known, unknown = _pair(known=known, unknown=unknown)
    distances, indices = neighbors.knn(known.detach(), unknown.detach(), 3)
    return distances.sqrt(), indices.clamp(min=0).int()


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    """(B, C, npoint, nsample), for `idx` (B, npoint, nsample)."""
    checks.tensor("features", features, indexed.LABELS)
    _three(features=features)
    indices = indexed.checked_indices(
        features.transpose(1, 2), idx, name="idx", least=0, dtypes=indexed.LABELS
    ).flatten(1)[:, None]
    # With channels first there are no rows to read whole, and PyTorch's gather is all there is to do.
    return features.gather(2, indices.expand(-1, features.shape[1], -1)).view(*features.shape[:2], *idx.shape[1:])


def gather_operation(features: Tensor, idx: Tensor) -> Tensor:
    """(B, C, npoint), for `idx` (B, npoint)."""
    return grouping_operation(features, idx)


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """(B, C, n): the sum of the features at `idx` (B, n, 3) times `weight`, which gets no gradient."""
    _three(features=features, weight=weight)
    rows = features.transpose(1, 2)
    indices = indexed.checked_indices(rows, idx, name="idx")
    checks.companion("weight", weight, checks.FLOATS, idx.shape, "features", features)
    weights = weight.detach().to(compute_type(features.dtype))
    return operators.pooled(rows, indices, None, weights, "sum").transpose(1, 2).contiguous()


def _refilled(balls: Tensor) -> tuple[Tensor, Tensor]:
    """Spare places get members of their ball at random. Also gives the number of members."""
    spare = torch.nn.functional.pad(balls[..., 1:] == balls[..., :1], (1, 0))
    counts = (~spare).sum(-1, keepdim=True)
    drawn = balls.gather(-1, torch.randint(2**62, balls.shape, device=balls.device) % counts)
    return torch.where(spare, drawn, balls), counts[..., 0].float()


class QueryAndGroup(torch.nn.Module):
    """(B, 3 + C, npoint, nsample): each ball's points relative to its centre if `use_xyz`, then their features.

    The other arguments are VoteNet's. The relative points, and then the sizes of the balls, follow if asked for.
    """

    ret_grouped_xyz = normalize_xyz = sample_uniformly = ret_unique_cnt = False  # for pickles that have none

    def __init__(
        self,
        radius: float,
        nsample: int,
        use_xyz: bool = True,
        ret_grouped_xyz: bool = False,
        normalize_xyz: bool = False,
        sample_uniformly: bool = False,
        ret_unique_cnt: bool = False,
    ) -> None:
        super().__init__()
        if ret_unique_cnt and not sample_uniformly:
            raise ValueError("sample_uniformly must be True beside ret_unique_cnt, got False")
        self.radius, self.nsample, self.use_xyz, self.normalize_xyz = radius, nsample, use_xyz, normalize_xyz
        self.ret_grouped_xyz, self.sample_uniformly, self.ret_unique_cnt = (
            ret_grouped_xyz,
            sample_uniformly,
            ret_unique_cnt,
        )

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Any:
        if features is None and not self.use_xyz:
            raise ValueError("features must be a tensor when use_xyz is False, got None")
        balls, parts, extras = ball_query(self.radius, self.nsample, xyz, new_xyz), [], []
        if self.sample_uniformly:
            balls, counts = _refilled(balls)
            extras = [counts] if self.ret_unique_cnt else []
        if self.use_xyz or self.ret_grouped_xyz:
            offsets = grouping_operation(xyz.mT, balls) - new_xyz.mT[..., None]
            offsets = offsets / self.radius if self.normalize_xyz else offsets
            parts, extras = [offsets] if self.use_xyz else [], [offsets, *extras] if self.ret_grouped_xyz else extras
        if features is not None:
            parts.append(grouping_operation(features, balls))
        return (torch.cat(parts, 1), *extras) if extras else torch.cat(parts, 1)


class GroupAll(torch.nn.Module):
    """(B, 3 + C, 1, N): the whole cloud as one group; with `ret_grouped_xyz`, its points follow."""

    ret_grouped_xyz = False  # for pickles that have none

    def __init__(self, use_xyz: bool = True, ret_grouped_xyz: bool = False) -> None:
        super().__init__()
        self.use_xyz, self.ret_grouped_xyz = use_xyz, ret_grouped_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None) -> Any:
        parts = [xyz.mT] if features is None else [xyz.mT, features] if self.use_xyz else [features]
        grouped = torch.cat(parts, 1)[:, :, None]
        return (grouped, xyz.mT[:, :, None]) if self.ret_grouped_xyz else grouped
