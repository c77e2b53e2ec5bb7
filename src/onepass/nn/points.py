"""Modules for point clouds."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from onepass.points.ops import pool_with_radius_sq
from onepass.runtime import checks


class BallPool(torch.nn.Module):
    """`ball_pool` at a fixed radius. The buffer `radius_sq` moves with the module, and stays float64 under any cast."""

    __module__ = "onepass.nn"
    radius_sq: Tensor

    def __init__(self, radius: float) -> None:
        super().__init__()
        radius = checks.non_negative("radius", radius)
        self._initial_radius_sq = radius * radius  # for a module that was built on the meta device
        self.register_buffer("radius_sq", torch.tensor(radius * radius, dtype=torch.float64))

    def forward(self, points: Tensor, queries: Tensor, features: Tensor) -> Tensor:
        return pool_with_radius_sq(points, queries, features, self.radius_sq)

    def extra_repr(self) -> str:
        return f"radius={(self._initial_radius_sq if self.radius_sq.is_meta else self.radius_sq.item()) ** 0.5:g}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = self.radius_sq
        target = fn(kept.new_empty(0, dtype=torch.float32)).device
        if kept.is_meta:
            kept = torch.tensor(self._initial_radius_sq, dtype=torch.float64, device="cpu")
        self.radius_sq = kept.to("cpu" if target.type == "mps" else target)  # MPS has no float64
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        key = prefix + "radius_sq"
        stored = state_dict.get(key)
        if isinstance(stored, Tensor) and stored.numel() == 1 and not stored.is_meta:
            checks.non_negative(key, stored.item())
            state_dict[key] = stored.double()  # `assign=True` would keep another dtype
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
