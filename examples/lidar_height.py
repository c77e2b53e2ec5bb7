"""Each lidar point's height above the lowest point within a radius, checked against SciPy and drawn as a map.

python examples/lidar_height.py survey.las --radius 6
"""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import survey
import torch
from matplotlib.figure import Figure
from scipy.spatial import cKDTree

import onepass

CHECKED_POINTS = 200_000  # SciPy's lists of neighbours would fill the memory on a large survey
CHECKED_CHANNELS, NEAREST = 128, 16


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the best of three times in milliseconds."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return result, min(times)


def scipy_balls(points: np.ndarray, queries: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """All neighbours in one array, and where each query's begin."""
    balls = cKDTree(points).query_ball_point(queries, radius, workers=torch.get_num_threads(), return_sorted=False)
    return np.concatenate(balls), np.cumsum([0, *map(len, balls[:-1])])


def draw(points: np.ndarray, height: np.ndarray, radius: float, path: Path) -> None:
    figure, order = Figure((10, 6), layout="constrained"), np.argsort(height)
    axes = figure.subplots()
    dots = axes.scatter(*points[order, :2].T, c=height[order], s=1, linewidths=0)
    axes.set(aspect="equal", xlabel="x", ylabel="y")
    figure.colorbar(dots, label=f"height above the lowest point within {radius:g}", shrink=0.6)
    figure.savefig(path, dpi=150, bbox_inches="tight")


def main() -> None:
    parser = survey.parser(__doc__, "lidar_height.png")
    parser.add_argument("--radius", type=float, default=6.0, help="in the file's units (default: 6)")
    parser.add_argument("--horizontal", action="store_true", help="ignore z in the distance, to see whole trees")
    args = parser.parse_args()
    if not 0 <= args.radius < math.inf:
        parser.error(f"--radius must be zero or a positive number, got {args.radius}")

    xyz = np.ascontiguousarray(survey.read(args.file).xyz)  # in float32, other points would be neighbours
    points, z = xyz * [1, 1, not args.horizontal], xyz[:, 2]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cloud, depth = torch.from_numpy(points)[None].to(device), torch.from_numpy(-z)[None, :, None].to(device)
    height, ours = timed(lambda: onepass.ball_pool(cloud, cloud, depth, args.radius) - depth)
    height = height.flatten().cpu().numpy()
    draw(xyz, height, args.radius, args.out)

    some = slice(None, None, math.ceil(len(z) / CHECKED_POINTS))

    def with_scipy() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        neighbours, starts = scipy_balls(points, points[some], args.radius)
        return z[some] - np.minimum.reduceat(z[neighbours], starts), neighbours, starts

    (expected, neighbours, starts), theirs = timed(with_scipy)
    # With many random channels nearly every neighbour holds some maximum, so one too many or too few would show.
    noise = torch.rand(CHECKED_CHANNELS, len(z))
    pooled = onepass.ball_pool(cloud, cloud[:, some], noise.T[None].to(device), args.radius)[0].T.cpu().numpy()
    differ = np.zeros(len(expected), bool)
    for got, channel in zip(pooled, noise.numpy(), strict=True):
        differ |= got != np.maximum.reduceat(channel[neighbours], starts)

    print(f"{len(z):,} points, {len(neighbours) / len(starts):.1f} to a ball; the picture is {args.out}")
    print(f"onepass on {device}: {ours:.2f} ms; cKDTree and NumPy, for {len(expected):,} of them: {theirs:.0f} ms")
    print(f"largest error in height: {np.abs(height[some] - expected).max():g}; balls that differ: {differ.sum()}")

    k = min(NEAREST, len(z) - 1)
    (squares, _), ours = timed(lambda: onepass.knn(cloud, None, k))
    (nearest, _), theirs = timed(lambda: cKDTree(points).query(points[some], k + 1, workers=torch.get_num_threads()))
    error = np.abs(squares[0, some].sqrt().cpu().numpy() - nearest.reshape(len(nearest), -1)[:, 1:]).max(initial=0)
    print(f"the {k} nearest: onepass {ours:.2f} ms, cKDTree {theirs:.0f} ms; largest error in distance: {error:g}")
    if differ.any() or error > 1e-9:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
