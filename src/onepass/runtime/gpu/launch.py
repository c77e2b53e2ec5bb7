"""Launching Triton kernels with as little host time as Triton allows."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any

import torch
import triton
from torch import Tensor

from onepass.runtime import control, device
from onepass.runtime.unrolled import function, listed, names

# Wraps a function from sizes to Launch objects, so that planning is paid for once for each shape.
prepared = lru_cache(maxsize=1024)

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class _Fields(str):
    """A dataclass as a compile-time constant. Triton wants fields wrapped, and builds names and keys from the repr.

    It is a string because Triton writes constants as JSON for any compilation hook that a profiler has set.
    """

    _value: Any

    def __new__(cls, value: Any) -> "_Fields":
        made = super().__new__(cls, "_".join(str(getattr(field, "name", field)) for field in vars(value).values()))
        made._value = value
        return made

    def __getattr__(self, name: str) -> Any:
        field = getattr(object.__getattribute__(self, "_value"), name)
        if field is None or type(field) is bool:
            return field
        return triton.language.constexpr(_Fields(field) if is_dataclass(field) else field)

    def __repr__(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fields) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)


def _bare_launcher(compiled: Any) -> Callable[..., None] | None:
    """The C function beneath NVIDIA's launcher in Triton 3.6, which takes each descriptor as its parts."""
    launcher = compiled.run
    if not triton.__version__.startswith("3.6.") or launcher.global_scratch_size or launcher.profile_scratch_size:
        return None
    wrapped = inspect.isfunction(launcher.launch)
    return inspect.getclosurevars(launcher.launch).nonlocals["launcher"] if wrapped else launcher.launch


class Launch:
    """A kernel bound to its device, its grid and every argument but the tensors, which its signature lists first.

    The first call for each set of dtypes and alignments goes through Triton's own dispatch. Later ones hand bare
    addresses to the compiled kernel's launcher. Kernels see FP8 tensors as uint8, because Triton refuses the FP8 types
    on chips that lack them. Every kernel must call `gpu_math.begin()` before it touches memory.
    """

    def __init__(
        self, kernel: Any, index: int, grid: tuple[int, ...], reason: str, *scalars: Any, **constants: Any
    ) -> None:  # fmt: skip
        gpu = device.facts(index)
        self.kernel, self.index, self.reason, self.scalars, self.constants = kernel, index, reason, scalars, constants
        self.grid = (*grid, 1, 1)[:3]
        # No contraction: an FMA is where a kernel writes one, so all variants of a kernel round alike.
        self.options: dict[str, Any] = {"enable_fp_fusion": False}
        if gpu.sm >= 90:
            self.options["launch_pdl"] = True
        for name, value in constants.items():
            if name != "maxnreg" or gpu.sm:  # only NVIDIA's compiler takes a limit on registers
                self.options[name] = _Fields(value) if is_dataclass(value) and gpu.arch != "interpreter" else value
        self._trailing = (*scalars, *(constants[name] for name in kernel.arg_names if name in constants))
        self._amd = gpu.amd
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *tensors: Tensor | None) -> Any:
        """Returns the compiled kernel, if there is one."""
        if control.current.get() is not None:
            control.note_kernel(self.kernel.__name__, self.reason, {"grid": self.grid, **self.constants})
        addresses: list[Any] = []
        key: list[Any] = []  # all that Triton specialises on, and the constructor has not fixed
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                key.append(None)
            else:
                address = tensor.data_ptr()
                addresses.append(address)
                key += tensor.dtype, not address & 15
                if self._amd:
                    key.append(tensor.untyped_storage().nbytes() < 2**31)
        return self._start(tuple(key), addresses, tensors)

    def for_one_signature(self) -> Callable[..., None]:
        """A quicker way to make calls that all have the same dtypes. After the first, the device must be current."""
        compiled: Any = None
        quick: Callable[..., bool] | None = None

        def start(*tensors: Tensor | None) -> None:
            nonlocal compiled, quick
            if quick is None and compiled is not None:  # not sooner: most callers of a traced operator come once
                quick = self._written_out(compiled, tensors)
            if quick is None or not quick(*tensors):
                found = self(*tensors)
                if not (self._amd or any(tensor is not None and tensor.data_ptr() & 15 for tensor in tensors)):
                    compiled = found

        return start

    def _written_out(self, compiled: Any, tensors: tuple[Tensor | None, ...]) -> Callable[..., bool]:
        """Launches `compiled` on tensors like these, unless one is misaligned."""
        present = [i for i, tensor in enumerate(tensors) if tensor is not None]
        bare = _bare_launcher(compiled)
        spelt, visible = self.spelt(tensors, compiled, bare is not None)
        options = (compiled.run.launch_cooperative_grid, compiled.run.launch_pdl, None, None) if bare else ()
        return function(
            listed(names("t", tensors)), *(f"a{i} = t{i}.data_ptr()" for i in present),
            f"if ({' | '.join(f'a{i}' for i in present)}) & 15: return False",
            f"run(x, y, z, stream(index), *leading, {listed(spelt)} *trailing); return True",
            **dict(zip("xyz", self.grid, strict=True)), run=bare or compiled.run, index=self.index,
            leading=(compiled.function, *options, compiled.packed_metadata, None, None, None), trailing=self._trailing,
            stream=torch._C._cuda_getCurrentRawStream, **visible,
        )  # fmt: skip

    def _start(self, key: tuple[Any, ...], addresses: list[Any], tensors: tuple[Tensor | None, ...]) -> Any:
        compiled = self._compiled.get(key)
        if compiled is not None and torch._C._cuda_getDevice() == self.index:
            stream = torch._C._cuda_getCurrentRawStream(self.index)
            compiled.run(
                *self.grid, stream, compiled.function, compiled.packed_metadata, None, None, None,
                *self.arguments(addresses, tensors), *self._trailing,
            )  # fmt: skip
            return compiled
        with torch.cuda.device(self.index):  # does nothing for -1
            compiled = self.kernel[self.grid](*self.operands(tensors), *self.scalars, **self.options)
        if not triton.knobs.runtime.interpret:
            self._compiled[key] = compiled
        return self._compiled.get(key)

    def arguments(self, addresses: list[Any], tensors: tuple[Tensor | None, ...]) -> list[Any]:
        """The tensors as the compiled kernel's launcher should see them."""
        return addresses

    def spelt(self, tensors: tuple[Tensor | None, ...], compiled: Any, bare: bool) -> tuple[list[str], dict[str, Any]]:
        """`arguments` as expressions in the tensors t0, t1... and their addresses a0, a1..., and what else they use.

        `bare` says that they are for the `_bare_launcher` of `compiled`.
        """
        return names("a", tensors, "0"), {}

    def operands(self, tensors: tuple[Tensor | None, ...]) -> list[Any]:
        """The tensors as Triton's dispatch should see them."""
        return [t.detach().view(torch.uint8) if t is not None and t.dtype in _FP8 else t for t in tensors]
