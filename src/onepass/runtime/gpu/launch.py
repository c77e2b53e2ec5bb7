"""Launching Triton kernels with as little host time as Triton allows."""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from onepass.runtime import compat, control, device
from onepass.runtime.compat import pytorch
from onepass.runtime.compat import triton as private
from onepass.runtime.gpu.arguments import Descriptor, Extent, Signature
from onepass.runtime.gpu.direct import DirectLaunch, bind_context

# Wraps a function from sizes to Launch objects, so that planning is paid for once for each shape.
prepared = lru_cache(maxsize=1024)

Like = Tensor | torch.dtype | None  # a tensor, or the dtype of one that does not exist yet
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)


def _kind(scalar: Any, specialized: bool = True) -> Any:
    """Scalars of one kind share a compiled kernel."""
    if type(scalar) is int:
        return private.integer_kind(scalar, specialized)
    return tuple(map(_kind, scalar)) if isinstance(scalar, tuple) else type(scalar)


def _operand(tensor: Tensor | None) -> Tensor | None:
    """Kernels see FP8 tensors as uint8, because Triton refuses the FP8 types on chips that lack them."""
    return tensor.detach().view(torch.uint8) if tensor is not None and tensor.dtype in _FP8 else tensor


def _described(descriptor: Descriptor, tensor: Tensor, extent: Extent) -> Any:
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    block = list(descriptor.block)
    layout = gl.NVMMASharedLayout.get_default_for(block, getattr(gl, f"int{8 * tensor.itemsize}"))
    return TensorDescriptor(tensor, [extent.rows, extent.cols], [extent.stride, 1], block, layout)


class Kernel:
    """A Triton function with its compile-time constants, on one device. It serves launches of every size.

    With no `signature`, a launch's tensors are the function's first arguments, in order. Every kernel must call
    `math.begin()` before it touches memory.
    """

    def __init__(self, function: Any, index: int, signature: Signature | None = None, **constants: Any) -> None:
        gpu = device.facts(index)
        self.function, self.index, self.signature, self.constants = function, index, signature, constants
        self.amd = gpu.amd
        # No contraction: an FMA is where a kernel writes one, so all variants of a kernel round alike.
        self.options: dict[str, Any] = {"enable_fp_fusion": False}
        if gpu.sm >= 90:
            self.options["launch_pdl"] = True
        self.interpreted = gpu.arch == "interpreter"
        for name, value in constants.items():
            if name != "maxnreg" or gpu.sm:  # only NVIDIA's compiler takes a limit on registers
                self.options[name] = private.Constant(value) if is_dataclass(value) and not self.interpreted else value
        self.parameters = None if self.interpreted or pytorch.FAST is None else private.parameters(function)
        names = self.parameters.names if self.parameters else ()
        self.trailing = tuple(constants[name] for name in names if name in constants)
        # Of the arguments that are not constants, from the last one back, which is how scalars line up with them.
        unspecialized = self.parameters.unspecialized if self.parameters else ()
        self.specialized = [name not in unspecialized for name in reversed(names) if name not in constants]
        self.direct: dict[tuple[Any, ...], DirectLaunch | None] = {}  # by all that Triton specialises on


@lru_cache(maxsize=4096, typed=True)
def _kernel(function: Any, index: int, **constants: Any) -> Kernel:
    return Kernel(function, index, **constants)


class Launch:
    """A kernel bound to its grid and to every argument but the tensors. Call it with those.

    `kernel` is a Triton function, which goes with `constants`, or a `Kernel`. `extents` are those of its descriptors.
    """

    def __init__(
        self,
        kernel: Any,
        index: int,
        grid: tuple[int, ...],
        reason: str,
        *scalars: Any,
        extents: Sequence[Extent] = (),
        **constants: Any,
    ) -> None:
        self.kernel = kernel if type(kernel) is Kernel else _kernel(kernel, index, **constants)
        self.grid, self.reason, self.scalars, self.extents = (*grid, 1, 1)[:3], reason, scalars, extents
        self._scalar_kinds = tuple(map(_kind, reversed(scalars), self.kernel.specialized))
        self._bound: dict[tuple[Any, ...], Callable[..., None] | None] = {}

    def __call__(self, *tensors: Tensor | None) -> None:
        kernel = self.kernel
        if control.current.get() is not None:
            control.note_kernel(kernel.function.__name__, self.reason, {"grid": self.grid, **kernel.constants})
        kinds: list[Any] = []
        for tensor in tensors:
            if tensor is None:
                kinds.append(None)
            elif kernel.amd:  # whose buffer instructions reach 2 GiB
                kinds.append((tensor.dtype, not tensor.data_ptr() & 15, tensor.untyped_storage().nbytes() < 2**31))
            else:
                kinds.append((tensor.dtype,) if tensor.data_ptr() & 15 else tensor.dtype)
        with device.on_device(kernel.index):
            if (key := tuple(kinds)) not in self._bound:
                direct = self._direct(key, tensors)
                self._bound[key] = direct and direct.bind(self.grid, self.scalars + kernel.trailing, self.extents, None)
            (self._bound[key] or self._dispatch)(*tensors)

    def bind(self, *like: Like, misaligned: Callable[..., object] | None = None) -> Callable[..., object]:
        """A quicker way to launch on tensors of these dtypes, for which the device must be current. Compiles now.

        Calls with a tensor that is not on a 16-byte boundary go to `misaligned`, if the kernel cannot take them.
        """
        kernel, controlled = self.kernel, control.current.get()
        dtypes = tuple([each.dtype if isinstance(each, Tensor) else each for each in like])
        if not (kernel.amd or (controlled and controlled.explanation)) and (direct := self._direct(dtypes, like)):
            return direct.bind(self.grid, self.scalars + kernel.trailing, self.extents, misaligned or self)
        if misaligned is None:
            return self

        def checked(*tensors: Tensor | None) -> None:
            aligned = not any(tensor is not None and tensor.data_ptr() & 15 for tensor in tensors)
            (self if aligned else misaligned)(*tensors)

        return checked

    def load(self, *like: Like) -> None:
        """Compile the kernel for these tensors, or for aligned ones of these dtypes, and load it onto the device."""
        private.load(self._compile(self._arguments([_stand_in(each) for each in like])))

    def _compile(self, arguments: list[Any]) -> Any:
        return self.kernel.function.warmup(*arguments, *self.scalars, grid=self.grid, **self.kernel.options)

    def _direct(self, kinds: tuple[Any, ...], like: Sequence[Like]) -> DirectLaunch | None:
        """None on the plain path. `kinds` has a bare dtype for an aligned tensor."""
        kernel, key, fast = self.kernel, (kinds, self._scalar_kinds), pytorch.FAST
        if key in kernel.direct or kernel.parameters is None or fast is None:
            return kernel.direct.get(key)
        tensors = [
            _stand_in(kind if type(kind) is torch.dtype else each) for kind, each in zip(kinds, like, strict=True)
        ]
        signature = kernel.signature or Signature(names := tuple(kernel.parameters.names[: len(like)]), names)
        arguments, used = self._arguments(tensors), signature.used()
        descriptors = [a for a, b in zip(arguments, signature.arguments, strict=True) if isinstance(b, Descriptor)]
        launcher = private.launcher(self._compile(arguments), descriptors)
        present = tuple(name for name, kind in zip(signature.tensors, kinds, strict=True) if kind and name in used)
        kernel.direct[key] = launcher and DirectLaunch(launcher, signature, present, kernel.index, fast)
        return kernel.direct[key]

    def _arguments(self, tensors: Sequence[Tensor | None]) -> list[Any]:
        """The tensors as Triton's dispatch takes them."""
        signature = self.kernel.signature
        if signature is None:
            return [_operand(tensor) for tensor in tensors]
        named: dict[str, Any] = dict(zip(signature.tensors, tensors, strict=True))
        pairs = list(zip(signature.descriptors, self.extents, strict=True))
        if pairs:
            bind_context(self.kernel.index)
        descriptors = [_described(each, named[each.name], extent) for each, extent in pairs]
        return signature.filled(lambda name: _operand(named[name]), descriptors)

    def _dispatch(self, *tensors: Tensor | None) -> None:
        compat.report_failures()
        self.kernel.function[self.grid](*self._arguments(tensors), *self.scalars, **self.kernel.options)


def _stand_in(like: Like) -> Tensor | None:
    return torch.empty(0, dtype=like, device="cpu") if isinstance(like, torch.dtype) else like
