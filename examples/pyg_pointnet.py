"""A PointNet++ in plain PyTorch Geometric, which knows nothing of onepass. `lidar_ground.py --pyg` trains it."""

import torch
from torch import Tensor
from torch_geometric.nn import MLP, PointNetConv, fps, knn_interpolate, radius


class Abstraction(torch.nn.Module):
    """Pools each ball around a share of the points."""

    def __init__(self, channels: list[int], share: float, reach: float) -> None:
        super().__init__()
        self.conv, self.share, self.reach = PointNetConv(MLP(channels), add_self_loops=False), share, reach

    def forward(self, x: Tensor | None, pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        centres = fps(pos, batch, self.share) if self.share < 1 else slice(None)
        edges = radius(pos, pos[centres], self.reach, batch, batch[centres], max_num_neighbors=64).flip(0)
        return self.conv((x, None), (pos, pos[centres]), edges), pos[centres], batch[centres]


class PointNet2(torch.nn.Module):
    """A score for each point of some clouds (B, P, 3), whose unit is the spacing of the points."""

    def __init__(self) -> None:
        super().__init__()
        self.near = Abstraction([3, 16, 32], 1, 2)
        self.around = Abstraction([32 + 3, 32, 48], 0.25, 3)
        self.wide = Abstraction([48 + 3, 48, 48], 0.25, 8)
        self.back, self.head = MLP([48 + 48, 48]), MLP([48 + 32, 64, 32, 1])

    def forward(self, clouds: Tensor) -> Tensor:
        B, P, _ = clouds.shape
        x0, pos0, batch0 = self.near(None, clouds.flatten(0, 1), torch.arange(B * P, device=clouds.device) // P)
        x1, pos1, batch1 = self.around(x0, pos0, batch0)
        x2, pos2, batch2 = self.wide(x1, pos1, batch1)
        x1 = self.back(torch.cat([knn_interpolate(x2, pos2, pos1, batch2, batch1), x1], 1)).relu()
        return self.head(torch.cat([knn_interpolate(x1, pos1, pos0, batch1, batch0), x0], 1)).view(B, P)
