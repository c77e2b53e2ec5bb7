"""Compile the kernels that ordinary calls would launch, for a GPU that is not there.

Triton cannot both interpret and compile, so this runs in a process of its own.
"""

import functools
import gc
import re
import subprocess
import tempfile
from dataclasses import dataclass

import quicker
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITCallable

from onepass.runtime import backends, device
from onepass.runtime.compat import triton as private
from onepass.runtime.gpu import launch

DEVICES = {
    gpu.arch: gpu
    for gpu in [
        device.Device("sm_80", 108), device.Device("sm_86", 82), device.Device("sm_89", 128),
        device.Device("sm_90", 132), device.Device("sm_100", 148), device.Device("sm_120", 170),
        device.Device("sm_121", 48), device.Device("gfx1030", 40),
        device.Device("gfx1100", 48), device.Device("gfx1151", 20), device.Device("gfx1201", 32),
        device.Device("gfx942", 304, warp=64),
    ]
}  # fmt: skip
# Every AMD chip here has 64.
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "sm_121": 99}


@dataclass
class Built:
    name: str
    constants: dict
    kernel: object

    @property
    def assembly(self):
        return self.kernel.asm["amdgcn" if "amdgcn" in self.kernel.asm else "ptx"]

    def cuobjdump(self, flag):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            tool = triton.knobs.nvidia.cuobjdump.path
            return subprocess.run([tool, flag, file.name], capture_output=True, text=True, check=True).stdout

    def usage(self):
        """Registers for each thread, and bytes of stack, which is where spills go."""
        if "amdgcn" in self.kernel.asm:
            text, fields = self.assembly, (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
        else:
            text, fields = self.cuobjdump("-res-usage"), (r"REG:(\d+)", r"STACK:(\d+)")
        return tuple(int(re.search(field, text)[1]) for field in fields)


class _Driver:
    def __init__(self, gpu):
        self.target = GPUTarget("hip", gpu.arch, gpu.warp) if gpu.amd else GPUTarget("cuda", gpu.sm, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, index):
        return 0


def pretend(arch):
    """From here on, Triton calls on CPU tensors compile for `arch` and run nothing. Returns the list they add to."""
    built = []

    def compile_only(self, *tensors):
        built.append(
            Built(self.kernel.function.__name__, self.kernel.constants, self._compile(self._arguments(tensors)))
        )

    gc.disable()
    quicker.front_end()
    triton.knobs.compilation.disable_line_info = True
    triton.knobs.runtime.jit_post_compile_hook = lambda **facts: None  # as a profiler sets one
    JITCallable.parse = functools.cache(JITCallable.parse)  # Triton parses a helper again for each kernel
    triton.runtime.driver.set_active(_Driver(DEVICES[arch]))
    device.facts = lambda index: DEVICES[arch]
    backends.obstacle = lambda name, where: None
    launch.Launch._dispatch = compile_only
    private.load = lambda compiled: None
    private.launcher = lambda compiled, descriptors: None
    return built
