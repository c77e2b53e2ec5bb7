"""A short bfloat16 training run, with each step's gradient error against float64 for three ways of writing the model.

python examples/gradient_error.py --out gradient_error.png
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import onepass

WIDTH, BLOCKS, ROWS = 128, 4, 1024
Ops = tuple[Callable[..., Tensor], Callable[[Tensor], Tensor]]  # a LayerNorm and a GELU


def composed_norm(x: Tensor, shape: tuple[int], weight: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5) * weight + bias


def composed_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


WAYS: dict[str, Ops] = {
    "composed ops": (composed_norm, composed_gelu),
    "PyTorch": (F.layer_norm, lambda x: F.gelu(x, approximate="tanh")),
    "onepass": (onepass.layer_norm, onepass.gelu_tanh),
}


def initial_parameters(device: str) -> list[Tensor]:
    """For each block: the norm's weight and bias, and two matrices."""
    parameters = []
    for _ in range(BLOCKS):
        up, down = torch.randn(2 * WIDTH, WIDTH) / WIDTH**0.5, torch.randn(WIDTH, 2 * WIDTH) / (2 * WIDTH) ** 0.5
        parameters += [torch.ones(WIDTH), torch.zeros(WIDTH), up, down]
    return [parameter.to(device) for parameter in parameters]


def model(ops: Ops, parameters: list[Tensor], x: Tensor) -> Tensor:
    norm, gelu = ops
    for i in range(0, len(parameters), 4):
        weight, bias, up, down = parameters[i : i + 4]
        x = x + F.linear(gelu(F.linear(norm(x, (WIDTH,), weight, bias), up)), down)
    return x


def gradients(ops: Ops, parameters: list[Tensor], x: Tensor, target: Tensor, dtype: torch.dtype) -> list[Tensor]:
    leaves = [parameter.detach().to(dtype).requires_grad_() for parameter in parameters]
    loss = F.mse_loss(model(ops, leaves, x.to(dtype)).double(), target.double())
    return [gradient.double() for gradient in torch.autograd.grad(loss, leaves)]


def relative_error(got: list[Tensor], true: list[Tensor]) -> float:
    """The mean over the parameters."""
    return sum(((a - b).norm() / b.norm()).item() for a, b in zip(got, true, strict=True)) / len(true)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60, help="default: 60")
    parser.add_argument("--out", type=Path, default=Path("gradient_error.png"), help="default: gradient_error.png")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    if not args.out.parent.is_dir() or args.out.suffix.lower() not in (".png", ".jpg", ".pdf", ".svg"):
        parser.error(f"--out must be a .png, .jpg, .pdf or .svg file in an existing folder, got {args.out}")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    teacher, student = initial_parameters(device), initial_parameters(device)
    optimiser, errors = torch.optim.Adam(student, 2e-3), {name: [] for name in WAYS}
    for _ in range(args.steps):
        x = torch.randn(ROWS, WIDTH).to(device, torch.bfloat16)
        target = model(WAYS["PyTorch"], teacher, x.float())
        rounded = [parameter.bfloat16() for parameter in student]  # every way sees the same weights and batch
        true = gradients(WAYS["PyTorch"], rounded, x, target, torch.float64)
        found = {name: gradients(ops, rounded, x, target, torch.bfloat16) for name, ops in WAYS.items()}
        for name, got in found.items():
            errors[name].append(relative_error(got, true))
        for parameter, gradient in zip(student, found["onepass"], strict=True):
            parameter.grad = gradient.float()
        optimiser.step()

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for name, values in errors.items():
        axes.plot(values, label=name)
        print(f"{name}: mean relative error {sum(values) / len(values):.4f}")
    axes.set(xlabel="step", ylabel="relative error of the gradients", yscale="log", title=f"bfloat16 on {device}")
    axes.legend()
    figure.savefig(args.out, dpi=150)


if __name__ == "__main__":
    main()
