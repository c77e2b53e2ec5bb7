"""Launch configurations for the activation kernels."""

from onepass.runtime.device import Device
from onepass.runtime.tiling import Tiling, elementwise


def activation(M: int, N: int, itemsize: int, gpu: Device) -> Tiling:
    """32 bytes of each operand for each thread. With 16, an H100 cannot start programs fast enough."""
    return elementwise(M, N, 32 // itemsize, gpu)
