"""LayerNorm on flat float32 buffers that the caller owns, given as tensors or as raw addresses."""

import ctypes
from types import SimpleNamespace

import torch
from torch import Tensor

from onepass.norm.constants import MAX_WIDTH
from onepass.runtime import checks
from onepass.runtime.operator import Operator

Buffer = Tensor | int | ctypes.c_void_p

_layer_norm_into = Operator(
    "layer_norm_into(Tensor input, Tensor weight, Tensor bias, float eps, Tensor(a!) output) -> ()",
    "onepass.norm",
    lambda *args: None,
)


def _at_address(name: str, address: int, count: int, device: torch.device) -> Tensor:
    if address <= 0 or address % 4:
        raise ValueError(f"{name} must be the address of float32 values, a positive multiple of 4, got {address}")
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_float * count).from_address(address), dtype=torch.float32)
    if device.type != "cuda":
        raise ValueError(f"{name} must be a tensor on {device}: raw addresses work on the CPU and on GPUs")
    interface = {"shape": (count,), "typestr": "<f4", "data": (address, False), "version": 2}
    try:
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{name} must be an address in GPU memory, got {address:#x}") from error


def _flat(name: str, buffer: Buffer, count: int, device: torch.device) -> Tensor:
    if isinstance(buffer, Tensor):
        checks.tensor(name, buffer, (torch.float32,))
        if buffer.numel() != count or not buffer.is_contiguous():
            raise checks.ShapeError(
                f"{name} must be contiguous and hold {count} values,"
                f" got shape {tuple(buffer.shape)} with strides {buffer.stride()}"
            )
        return buffer.detach().view(-1)
    address = (buffer.value or 0) if isinstance(buffer, ctypes.c_void_p) else buffer
    if type(address) is not int:
        raise TypeError(f"{name} must be a float32 tensor or an address, got {type(buffer).__name__}")
    return _at_address(name, address, count, device) if count else torch.empty(0, dtype=torch.float32, device=device)


def _overlap(a: Tensor, b: Tensor) -> bool:
    return not a.is_meta and a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes


def solve(input: Buffer, gamma: Buffer, beta: Buffer, output: Buffer, M: int, N: int, eps: float) -> None:
    """Normalise M rows of N float32 values from `input` into `output`, which may be `input` itself.

    Addresses are taken to be on the device of any tensor among the arguments; with no tensor, on a GPU if there is
    one, and otherwise in host memory. Autograd does not follow this call.
    """
    M, N, eps = checks.count("M", M), checks.count("N", N, MAX_WIDTH), checks.non_negative("eps", eps)
    given = {"input": (input, M * N), "gamma": (gamma, N), "beta": (beta, N), "output": (output, M * N)}
    devices = [buffer.device for buffer, _ in given.values() if isinstance(buffer, Tensor)]
    device = next(iter(devices), None) or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    flat = {name: _flat(name, buffer, count, device) for name, (buffer, count) in given.items()}
    x, weight, bias, y = flat.values()
    for name, tensor in flat.items():
        checks.same_device(name, tensor, "input", x)
    if not torch.compiler.is_compiling():
        if _overlap(y, weight) or _overlap(y, bias) or (_overlap(y, x) and y.data_ptr() != x.data_ptr()):
            raise ValueError("output must be input itself or separate memory, but it overlaps input, gamma or beta")
    _layer_norm_into(x.view(M, N), weight, bias, eps, y.view(M, N))
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(y)
