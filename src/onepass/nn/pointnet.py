"""The two layers of a PointNet++, with no grouped tensor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from onepass.nn.layers import GELUTanh, LayerNorm
from onepass.nn.linear import result_type
from onepass.points import clouds, operators
from onepass.points.clouds import Ragged
from onepass.points.constants import MAX_NEIGHBOURS, MAX_POINTS
from onepass.points.index import PointIndex, search
from onepass.points.indexed import interpolate
from onepass.points.ops import ball_pool
from onepass.points.sampling import sampled
from onepass.runtime import checks


def _widths(channels: int | Sequence[int]) -> list[int]:
    given = channels if isinstance(channels, Sequence) else [channels]
    if not (widths := [checks.count("channels", width, least=1) for width in given]):
        raise ValueError(f"channels must be one or more positive widths, got {channels!r}")
    return widths


def _after_first_linear(widths: list[int]) -> list[torch.nn.Module]:
    """LayerNorm sees one point at a time, so padding and the other clouds of a batch change nothing."""
    layers: list[torch.nn.Module] = [LayerNorm(widths[0]), GELUTanh()]
    return layers + ([torch.nn.Linear(widths[0], widths[1]), *_after_first_linear(widths[1:])] if widths[1:] else [])


def _real(points: Tensor, lengths: Tensor | None) -> Tensor:
    real = points.isfinite().all(-1)
    if lengths is not None and points.dim() == 3:
        real = real & (torch.arange(points.shape[1], device=points.device) < lengths.to(points.device)[:, None])
    return real[..., None]


def _check_features(
    name: str, features: Tensor | None, points: Tensor, width: int, layer: torch.nn.Module | None
) -> None:
    """`layer` is the linear one that reads them."""
    if features is not None or width:
        checks.companion(name, features, checks.FLOATS, (*points.shape[:-1], width), "points", points)
        if (
            features is not None
            and type(layer) is torch.nn.Linear
            and result_type(features) != result_type(layer.weight)
        ):
            raise checks.DtypeError(f"{name} must have the module's dtype, {layer.weight.dtype}, got {features.dtype}")


class SetAbstraction(torch.nn.Module):
    """Pools `linear(features[p]) + (points[p] - centre) @ position_weight / radius` over the ball around each centre.

    A bias, LayerNorm and GELU follow, and then a linear layer, LayerNorm and GELU for each further width in
    `channels`. The centres are `count` farthest points, unless queries are given.
    """

    __module__ = "onepass.nn"

    def __init__(
        self,
        in_channels: int,
        channels: int | Sequence[int],
        radius: float,
        count: int | None = None,
        *,
        reduce: str = "max",
        axes: int = 3,
    ) -> None:
        super().__init__()
        clouds.check_reduction(reduce)
        if axes not in (2, 3):
            raise ValueError(f"axes must be 2 or 3, got {axes!r}")
        self.in_channels, widths = checks.count("in_channels", in_channels), _widths(channels)
        self.radius, self.reduce = checks.non_negative("radius", radius), reduce
        self.count = None if count is None else checks.count("count", count, MAX_POINTS)
        self.linear = torch.nn.Linear(in_channels, widths[0], bias=False) if in_channels else None
        self.position_weight = torch.nn.Parameter(torch.empty(axes, widths[0]))
        self.bias = torch.nn.Parameter(torch.empty(widths[0]))
        self.mlp = torch.nn.Sequential(*_after_first_linear(widths))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.uniform_(self.position_weight, -1, 1)
        torch.nn.init.uniform_(self.bias, -0.5, 0.5)

    def forward(
        self,
        points: Tensor | PointIndex,
        features: Tensor | None = None,
        queries: Tensor | None = None,
        *,
        point_lengths: Tensor | None = None,
        query_lengths: Tensor | None = None,
        point_offsets: Tensor | None = None,
        query_offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The centres and their features. A cloud short of points gets NaN centres, which every op takes as absent.

        For a packed batch, sampled centres are packed too, `count` to each cloud.
        """
        found = search(points, queries, Ragged(point_lengths, point_offsets), Ragged(query_lengths, query_offsets))
        cloud, bounds = found.points, found.point_bounds
        if cloud.shape[-1] != (axes := self.position_weight.shape[0]):
            raise checks.ShapeError(f"points must have the module's {axes} axes, got {cloud.shape[-1]}: see its `axes`")
        _check_features("features", features, cloud, self.in_channels, self.linear)
        if queries is None:
            if self.count is None:
                raise ValueError("queries must be a tensor when the module has no count, got None")
            indices = sampled(found, self.count)
            if cloud.dim() == 2:
                query_offsets = torch.arange(indices.shape[0] + 1, device=cloud.device) * self.count
                indices = indices.flatten()
            queries = torch.where(indices[..., None] >= 0, operators.gathered(cloud, indices), torch.nan)
        weight = self.position_weight / (self.radius if 0 < self.radius < math.inf else 1)
        if self.linear is None or features is None:
            lifted = weight.new_zeros(weight.shape[1]).expand(*cloud.shape[:-1], -1)
        else:  # padding may hold NaN, which would reach the weight's gradient
            padded = bounds is not None and cloud.dim() == 3
            lifted = self.linear(torch.where(_real(cloud, bounds), features, 0) if padded else features)
        pooled = ball_pool(
            points,
            queries,
            lifted,
            self.radius,
            reduce=self.reduce,
            position_weight=weight,
            point_lengths=point_lengths,
            query_lengths=query_lengths,
            point_offsets=point_offsets,
            query_offsets=query_offsets,
        )
        del lifted
        return queries, torch.where(_real(queries, query_lengths), self.mlp(pooled + self.bias.to(pooled.dtype)), 0)

    def extra_repr(self) -> str:
        return f"radius={self.radius:g}, count={self.count}, reduce={self.reduce!r}"


class FeaturePropagation(torch.nn.Module):
    """Interpolates features onto the queries, joins the queries' own `skip` features, and applies a linear layer,
    LayerNorm and GELU for each width in `channels`."""

    __module__ = "onepass.nn"

    def __init__(self, in_channels: int, skip_channels: int, channels: int | Sequence[int], k: int = 3) -> None:
        super().__init__()
        self.in_channels, self.k = checks.count("in_channels", in_channels), checks.count("k", k, MAX_NEIGHBOURS)
        self.skip_channels, widths = checks.count("skip_channels", skip_channels), _widths(channels)
        first = torch.nn.Linear(in_channels + skip_channels, widths[0])
        self.mlp = torch.nn.Sequential(first, *_after_first_linear(widths))

    def forward(
        self,
        points: Tensor | PointIndex,
        queries: Tensor,
        features: Tensor,
        skip: Tensor | None = None,
        *,
        point_lengths: Tensor | None = None,
        query_lengths: Tensor | None = None,
        point_offsets: Tensor | None = None,
        query_offsets: Tensor | None = None,
    ) -> Tensor:
        checks.tensor("queries", queries)
        found = search(points, queries, Ragged(point_lengths, point_offsets), Ragged(query_lengths, query_offsets))
        # Joining them promotes their types, so one of the two may be narrower than the module.
        _check_features("features", features, found.points, self.in_channels, self.mlp[0] if skip is None else None)
        _check_features("skip", skip, queries, self.skip_channels, None)
        joined = interpolate(
            points,
            queries,
            features,
            self.k,
            point_lengths=point_lengths,
            query_lengths=query_lengths,
            point_offsets=point_offsets,
            query_offsets=query_offsets,
        )
        real = _real(queries, query_lengths)
        joined = joined if skip is None else torch.cat([joined, torch.where(real, skip, 0)], -1)
        return torch.where(real, self.mlp(joined), 0)

    def extra_repr(self) -> str:
        return f"k={self.k}"
