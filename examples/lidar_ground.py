"""Train a small PointNet++ to tell a survey's ground from the rest, and test it on an area that it never saw.

python examples/lidar_ground.py survey.laz
python examples/lidar_ground.py survey.laz --pyg  # PyTorch Geometric's layers, with onepass beneath them
"""

import math
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import survey
import torch
from matplotlib.figure import Figure
from torch import Tensor

import onepass
from onepass.nn import FeaturePropagation, SetAbstraction

GROUND = 2  # the LAS class
HELD_OUT = 0.25  # the eastern share of the points
CROP, CROPS = 1024, 8  # points in a training cloud, and clouds in a step


class Network(torch.nn.Module):
    """It sees only the positions of points relative to one another, in units of their spacing."""

    def __init__(self) -> None:
        super().__init__()
        self.near = torch.nn.ModuleList(SetAbstraction(0, 24, radius) for radius in (1.5, 3))
        self.around = SetAbstraction(48, 48, 2.5, reduce="mean")
        self.wide = SetAbstraction(48, [48, 48], 8)
        self.back = FeaturePropagation(48, 96, [64, 32])
        self.head = torch.nn.Linear(32, 1)

    def forward(self, points: Tensor) -> Tensor:
        near = torch.cat([layer(points, None, points)[1] for layer in self.near], -1)
        around = self.around(points, near, points)[1]
        centres = onepass.gather_neighbors(points, onepass.farthest_points(points, points.shape[1] // 16))
        wide = self.wide(points, around, centres)[1]
        return self.head(self.back(centres, points, wide, torch.cat([near, around], -1)))[..., 0]


def pyg_network() -> torch.nn.Module:
    from pyg_pointnet import PointNet2

    from onepass.integrations import pyg

    pyg.register()  # all that the model needs of onepass
    return PointNet2()


def train(network: torch.nn.Module, points: Tensor, ground: Tensor, steps: int) -> None:
    flat = onepass.PointIndex(points[:, :2].contiguous(), 0)
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
    for step in range(1, steps + 1):
        rows = onepass.knn(flat, points[torch.randint(len(points), (CROPS,)), :2], CROP)[1]
        crops, turn = points[rows] - points[rows[:, :1]], torch.randn(CROPS, 2, 2).to(points)
        crops[..., :2] = crops[..., :2] @ torch.linalg.qr(turn).Q
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            network(crops), ground[rows].float(), pos_weight=(~ground).sum() / ground.sum()
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)
    network.eval()


def balanced_accuracy(said: Tensor, ground: Tensor) -> float:
    return (said[ground].double().mean() + (~said[~ground]).double().mean()).item() / 2


def best_threshold(points: Tensor, ground: Tensor) -> Tensor:
    """Ground as whatever is low above the lowest point nearby, at the radius and height that best suit the labels."""
    flat, z, guesses = points[:, :2].contiguous(), points[:, 2:], []
    for radius in 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12:
        height = (z - onepass.ball_pool(flat, flat, z, radius, reduce="min"))[:, 0]
        heights, order = height.sort()
        gain = torch.where(ground[order], 1 / ground.sum(), -1 / (~ground).sum()).double().cumsum(0)
        last_of_its_height = torch.searchsorted(heights, heights, right=True) - 1
        guesses.append(height <= heights[gain[last_of_its_height].argmax()])
    return max(guesses, key=lambda said: balanced_accuracy(said, ground))


def draw(xy: np.ndarray, maps: dict[str, Tensor], path: Path) -> None:
    figure = Figure((4 * len(maps), 6), layout="constrained")
    for axes, (title, ground) in zip(figure.subplots(1, len(maps), sharey=True), maps.items(), strict=True):
        axes.scatter(*xy.T, c=np.where(ground.cpu(), "saddlebrown", "lightgreen"), s=2, linewidths=0)
        axes.set(aspect="equal", title=title)
    figure.suptitle("The held-out area, with ground in brown")
    figure.savefig(path, dpi=150, bbox_inches="tight")


def main() -> None:
    parser = survey.parser(__doc__, "lidar_ground.png")
    parser.add_argument("--steps", type=int, default=600, help="default: 600")
    parser.add_argument("--pyg", action="store_true", help="train a model made of PyTorch Geometric's layers")
    args = parser.parse_args()
    if args.steps < 10:
        parser.error(f"--steps must be 10 or more, got {args.steps}")
    if args.pyg and find_spec("torch_geometric") is None:
        parser.error("--pyg needs torch-geometric, which onepass[examples] has")
    torch.manual_seed(0)
    found, device = survey.read(args.file), "cuda" if torch.cuda.is_available() else "cpu"
    xyz, ground = (
        torch.tensor(found.xyz, device=device),
        torch.tensor(np.array(found.classification) == GROUND).to(device),
    )
    held = xyz[:, 0] > xyz[:, 0].kthvalue(math.ceil((1 - HELD_OUT) * len(xyz))).values
    for name, area, least in ("training", ~held, CROP), ("held-out", held, 16):
        if not 0 < ground[area].sum() < area.sum() or area.sum() < least:
            raise SystemExit(
                f"{args.file} must have {least} points in its {name} area, some of class {GROUND} and some not; it has"
                f" {area.sum()}, and {ground[area].sum()} of that class"
            )
    spacing = onepass.knn(xyz[~held, :2], None, 16)[0][:, -1].median().mul(math.pi / 16).sqrt()
    if spacing == 0:
        raise SystemExit(f"{args.file} must have points that are spread out, but most lie on top of 16 others")
    points = ((xyz - xyz.mean(0)) / spacing).float()  # far from the origin, float32 would be too coarse

    network, start = (pyg_network() if args.pyg else Network()).to(device), time.perf_counter()
    train(network, points[~held], ground[~held], args.steps)
    print(f"trained on {(~held).sum():,} points in {time.perf_counter() - start:.0f} s on {device}")
    with torch.no_grad():
        said = {
            "network": network(points[held][None])[0] > 0,
            "best threshold": best_threshold(points[held], ground[held]),
        }
    scored = {f"{name}: {balanced_accuracy(guess, ground[held]):.3f}": guess for name, guess in said.items()}
    draw(xyz[held, :2].cpu().numpy(), {"the file's classes": ground[held], **scored}, args.out)
    print(f"balanced accuracy on {held.sum():,} held-out points, {', '.join(scored)}; the picture is {args.out}")


if __name__ == "__main__":
    main()
