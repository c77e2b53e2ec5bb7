"""Facts about a GPU, as plain values that planners can read and tests can make up."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache

import torch

from onepass.runtime.compat import pytorch

FORKS: list[None] = []  # not empty in a process that was forked after `import onepass`
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: FORKS.append(None))


@dataclass(frozen=True)
class Device:
    """`arch` is "sm_90", "gfx1201" and so on, or "interpreter" for Triton's interpreter."""

    arch: str
    units: int  # multi_processor_count; on RDNA that is work-group processors, half the compute units
    warp: int = 32

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability, as in 90; 0 for any other device."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def amd(self) -> bool:
        return self.arch.startswith("gfx")


@cache
def facts(index: int) -> Device:
    """The device of a tensor whose `get_device()` is `index`. Triton runs CPU tensors (-1) in its interpreter."""
    if index < 0:
        return Device("interpreter", units=2)
    found = torch.cuda.get_device_properties(index)
    arch = found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    return Device(arch, found.multi_processor_count, found.warp_size)


_UNCHANGED = nullcontext()


def on_device(index: int) -> AbstractContextManager[object]:
    """Make the device of a tensor whose `get_device()` is `index` current, quickly if it already is."""
    if index < 0 or (pytorch.FAST is not None and pytorch.FAST.current_gpu() == index):
        return _UNCHANGED
    return torch.cuda.device(index)
