"""Launch configurations for the activation kernels."""

from onepass.runtime.device import Device
from onepass.runtime.tiling import Tiling, elementwise


def activation(M: int, N: int, itemsize: int, operands: int, gpu: Device) -> Tiling:
    """Each thread has 32 bytes of loads in flight, over all operands."""
    return elementwise(M, N, 32 // operands // itemsize, gpu)
