"""Launching a compiled kernel through Triton's C function, with bare addresses."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from onepass.runtime import generated
from onepass.runtime.compat.pytorch import FastPath
from onepass.runtime.compat.triton import Encoder, Launcher
from onepass.runtime.gpu.arguments import Descriptor, Extent, Signature


class _Thread(threading.local):
    def __init__(self) -> None:
        self.devices: set[int] = set()


_thread = _Thread()


def bind_context(index: int) -> None:
    """The driver encodes descriptors only with a current context, which a thread gets from its first kernel."""
    if index not in _thread.devices:
        torch.zeros(1, dtype=torch.int32, device=index if index >= 0 else "cpu")
        _thread.devices.add(index)


@lru_cache(maxsize=16384)
def _tensor_map(encode: Encoder, index: int, address: int, extent: Extent) -> Sequence[Any]:
    """Encoding takes nearly as long as a launch, and depends on nothing of a tensor but its address."""
    bind_context(index)
    return encode(address, *extent)


@cache
def _source(signature: Signature, present: tuple[str, ...], nested: bool, check: bool) -> generated.Factory:
    """`signature` has no numbers but `...`, which stands for the constants number_0, number_1 and so on."""
    numbers: list[str] = []
    described: list[str] = []

    def written(argument: Any) -> str:
        if isinstance(argument, Descriptor):
            described.append(name := f"map_{len(described)}")
            return f"*tensor_map(encode_{name}, index, {argument.name}_at, extent_{name})"
        if isinstance(argument, tuple):
            return f"({generated.listed(map(written, argument))})"
        if argument is ...:
            numbers.append(name := f"number_{len(numbers)}")
            return name
        return f"{argument}_at" if argument in present else "None"

    arguments = f"{generated.listed(map(written, signature.arguments))} *trailing"
    misaligned = f"({' | '.join(f'{name}_at' for name in present)}) & 15"
    body = [
        *(f"{name}_at = {name}.data_ptr()" for name in present),
        *[f"if {misaligned}: return otherwise({generated.listed(signature.tensors)})"] * check,
        f"function(*grid, stream(index), *after, {f'({arguments})' if nested else arguments})",
    ]
    constants = ["function", "after", "stream", "index", "tensor_map", *numbers]
    constants += [*(f"encode_{name}" for name in described), "grid", "trailing", "otherwise"]
    return generated.factory("launch", signature.tensors, body, constants + [f"extent_{name}" for name in described])


class DirectLaunch:
    """One compiled kernel. `present` names the tensors that it was compiled to take."""

    def __init__(
        self, launcher: Launcher, signature: Signature, present: tuple[str, ...], index: int, fast: FastPath
    ) -> None:
        numbers: list[object] = []

        def without_numbers(argument: Any) -> Any:
            if isinstance(argument, tuple) and not isinstance(argument, Descriptor):
                return tuple(map(without_numbers, argument))
            if isinstance(argument, (int, float)):
                numbers.append(argument)
                return ...
            return argument

        self._form = Signature(signature.tensors, without_numbers(signature.arguments)), present, launcher.nested
        self._before = launcher.before
        self._constants = (launcher.function, launcher.after, fast.current_stream, index, _tensor_map, *numbers)
        self._constants += tuple(launcher.encoders)

    def bind(
        self,
        grid: tuple[int, ...],
        trailing: tuple[Any, ...],
        extents: Sequence[Extent],
        otherwise: Callable[..., object] | None,
    ) -> Callable[..., None]:
        """A function of the tensors. Unless `otherwise` is None, that gets the calls with a misaligned tensor."""
        plain = tuple([tuple(each) if isinstance(each, tuple) else each for each in trailing])  # C reads records slowly
        source = _source(*self._form, otherwise is not None)
        return source(*self._constants, self._before + grid, plain, otherwise, *extents)
