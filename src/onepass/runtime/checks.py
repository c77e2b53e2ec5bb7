"""Argument checks. Each message names the argument, what came and what would do."""

import numbers
from typing import Any, Protocol

import torch

from onepass.runtime.compat.pytorch import is_plain

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ANY = 2**62
# FSDP and offloaders free a storage with `resize_(0)`. The address of a tensor in it is then only its offset, and so is
# below this, where few real ones are. Reading an address takes a fraction of the time of asking for the storage.
LOW_ADDRESS = 2**40


class ShapeError(ValueError, RuntimeError):
    """A wrong shape, device or choice. PyTorch raises RuntimeError for these, and handlers may expect that."""


class DtypeError(TypeError, NotImplementedError):
    """A wrong dtype. PyTorch raises NotImplementedError for these, or its base, RuntimeError."""


class _OnDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


def alike(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """The float types that compute as `dtype` does."""
    return (dtype,) if dtype == torch.float64 else (torch.float32, torch.bfloat16, torch.float16)


def shown(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)


def _listed(dtypes: tuple[torch.dtype, ...]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def dtype(name: str, value: Any, allowed: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, torch.dtype) or value not in allowed:
        raise DtypeError(f"{name} must be {_listed(allowed)}, got {shown(value)}")


def tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise DtypeError(f"{name} must have dtype {_listed(dtypes)}, got {value.dtype}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")
    if not torch.compiler.is_compiling() and is_plain(value):
        storage(name, value)


def storage(name: str, value: torch.Tensor) -> None:
    if value.data_ptr() < LOW_ADDRESS and is_freed(value):
        raise ShapeError(f"{name} must have a storage of {value.nbytes} bytes, got an empty one: it was freed")


def is_freed(value: torch.Tensor) -> bool:
    return value.untyped_storage().nbytes() == 0 < value.numel()


def same_device(name: str, value: _OnDevice, other_name: str, other: _OnDevice) -> None:
    if value.device != other.device:
        raise ShapeError(f"{name} must be on the device of {other_name}, {other.device}, got {value.device}")


def companion(
    name: str, value: Any, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], main_name: str, main: torch.Tensor
) -> None:
    """A tensor of a known shape, on the device of the call's main tensor."""
    tensor(name, value, dtypes)
    if value.shape != shape:
        raise ShapeError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")
    same_device(name, value, main_name, main)


def count(name: str, value: Any, most: int = _ANY, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not least <= int(value) <= most:
        wanted = f"at least {least}" if most == _ANY and int(value) < least else f"from {least} to {most}"
        raise ValueError(f"{name} must be {wanted}, got {value}")
    return int(value)


def number(name: str, value: Any) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymFloat, torch.SymInt)):
            raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
        value = float(value)
    return value


def not_nan(name: str, value: Any) -> float:
    value = number(name, value)
    if value != value:
        raise ValueError(f"{name} must be a number, got nan")
    return value


def non_negative(name: str, value: Any) -> float:
    value = number(name, value)
    if not value >= 0:
        raise ValueError(f"{name} must be zero or positive, got {value}")
    return value
