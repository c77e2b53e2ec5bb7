"""Which backend a device gets, and why."""

import importlib
import warnings
from functools import cache

import torch

from onepass.runtime import control
from onepass.runtime.compat import FallbackWarning
from onepass.runtime.cpu import startup
from onepass.runtime.device import facts

MODULES = {"triton": "gpu", "numba": "cpu", "reference": "reference"}  # where each family keeps a backend's code
_NATURAL = {"cuda": "triton", "cpu": "numba"}


@cache
def warn_once(message: str, category: type[Warning] = FallbackWarning) -> None:
    warnings.warn(message, category, stacklevel=2)


def _triton_obstacle(device: torch.device) -> str | None:
    triton = importlib.import_module("triton")
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"Triton {triton.__version__} is older than 3.6"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return "it needs GPU tensors, or CPU tensors and TRITON_INTERPRET=1"
    gpu = facts(device.index)
    return f"it needs sm_80 or later, and this GPU is {gpu.arch}" if 0 < gpu.sm < 80 else None


@cache
def obstacle(name: str, device: torch.device) -> str | None:
    """Why backend `name` cannot run on `device`, or None if it can."""
    if name == "numba":
        return startup.obstacle() if device.type == "cpu" else "it needs CPU tensors"
    try:
        return _triton_obstacle(device) if name == "triton" else None
    except ImportError as error:
        return f"importing it failed: {error}"


def with_kernels(device: torch.device) -> str | None:
    """The backend whose kernels a call on `device` would run now, if any. Unlike `choose`, it never warns."""
    controlled = control.current.get()
    name = (controlled and controlled.forced) or _NATURAL.get(device.type, "reference")
    return name if name != "reference" and obstacle(name, device) is None else None


def choose(device: torch.device, forced: str | None = None) -> tuple[str, str]:
    """The backend for tensors on `device`, and the reason."""
    name = forced or _NATURAL.get(device.type)
    if name is None:
        return "reference", f"there are no kernels for {device.type} devices"
    why_not = obstacle(name, device)
    if why_not is None:
        return name, "forced by onepass.backend" if forced else f"the tensors are on {device}"
    reason = f"{name} cannot run on {device}: {why_not}"
    if forced:
        raise RuntimeError(f"the forced backend {reason}")
    warn_once(f"onepass is using its slow reference implementation, because {reason}")
    return "reference", reason
