"""Launch configurations for the activation kernels."""

from onepass.runtime.device import Device
from onepass.runtime.gpu.tiling import Tiling, elementwise


def activation(M: int, N: int, itemsize: int, inputs: int, gpu: Device) -> Tiling:
    """Each thread loads at least 32 bytes in all. With 16, an H100 cannot start programs fast enough."""
    return elementwise(M, N, (32 if inputs == 1 else 16) // itemsize, gpu)
