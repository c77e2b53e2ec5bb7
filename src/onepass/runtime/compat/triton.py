"""Triton's private interfaces: the C function beneath a compiled kernel, its TMA descriptors, and Gluon's renames.

Triton's own dispatch, which is the plain path, takes several times as long as the launch that it makes.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton

from onepass.runtime.compat import expect, tested


class Constant(str):
    """A dataclass as a compile-time constant. Triton wants fields wrapped, and builds names and keys from the repr.

    It is a string because Triton writes constants as JSON for any compilation hook that a profiler has set.
    """

    _value: Any

    def __new__(cls, value: Any) -> "Constant":
        made = super().__new__(cls, "_".join(str(getattr(field, "name", field)) for field in vars(value).values()))
        made._value = value
        return made

    def __getattr__(self, name: str) -> Any:
        field = getattr(object.__getattribute__(self, "_value"), name)
        if field is None or type(field) is bool:
            return field
        return triton.language.constexpr(Constant(field) if is_dataclass(field) else field)

    def __repr__(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)


class Parameters(NamedTuple):
    names: Sequence[str]
    unspecialized: frozenset[str]  # integers whose value is not compiled in, nor whether it is a multiple of 16


def parameters(kernel: Any) -> Parameters | None:
    def read() -> Parameters:
        return Parameters(list(kernel.arg_names), frozenset(p.name for p in kernel.params if p.do_not_specialize))

    return tested("Triton", read, None)


def integer_kind(value: int, specialized: bool) -> int:
    """Two integers of one kind share a compiled kernel. Triton picks a width, and compiles in 1 and multiples of 16."""
    width = 0 if -(2**31) <= value < 2**31 else 4 if value < 2**63 else 8
    return width + (1 if value == 1 else 0 if value & 15 else 2) if specialized else width


# Gives what a launch takes for a matrix at an address, with these rows, columns and row stride.
Encoder = Callable[[int, int, int, int], Sequence[Any]]


class Launcher(NamedTuple):
    """Call `function(*before, x, y, z, stream, *after, *arguments)`, or with `arguments` as one tuple if `nested`.

    A tensor is given as its address, and a TMA descriptor as the items from its encoder.
    """

    function: Callable[..., None]
    before: tuple[Any, ...]
    after: tuple[Any, ...]
    nested: bool
    encoders: Sequence[Encoder]


def load(compiled: Any) -> None:
    """Onto the current device. What this raises, such as a want of shared memory, is no fault of an interface."""
    compiled[1, 1, 1]


def launcher(compiled: Any, descriptors: Sequence[Any]) -> Launcher | None:
    """For a kernel that was compiled with these descriptors. The device must be current."""
    load(compiled)
    return tested("Triton", lambda: _launcher(compiled, descriptors), None)


def _launcher(compiled: Any, descriptors: Sequence[Any]) -> Launcher | None:
    """The order of the C function's arguments differs by release and vendor, so watch a launch that goes nowhere."""
    if getattr(compiled.metadata, "global_scratch_size", 0) or compiled.metadata.profile_scratch_size:
        return None  # a profiler has instrumented the kernel, and Triton must allocate for each launch
    x, y, z, stream, argument = marks = [object() for _ in range(5)]
    seen: list[tuple[Any, ...]] = []
    twin = copy.copy(compiled.run)
    function, twin.launch = twin.launch, lambda *args: seen.append(args)
    twin(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, argument)
    ((*fixed, last),) = seen
    at = fixed.index(x)
    expect([*fixed[at : at + 4], last] in (marks, [x, y, z, stream, (argument,)]), "a launch passes its arguments on")
    if descriptors:  # Triton's wrapper would encode them for every launch
        function = inspect.getclosurevars(function).nonlocals["launcher"]
    expect(inspect.isbuiltin(function) or not descriptors, "there is one wrapper around the C function")
    encoders = [
        _encoder(*pair)
        for pair in zip(descriptors, getattr(compiled.metadata, "tensordesc_meta", None) or (), strict=True)
    ]
    return Launcher(function, tuple(fixed[:at]), tuple(fixed[at + 4 :]), last is not argument, encoders)


def _encoder(descriptor: Any, metadata: Any) -> Encoder:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = (None,) * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)
    fields = {**vars(descriptor), "base": None}

    def encode(address: int, rows: int, cols: int, stride: int) -> Sequence[Any]:
        described = SimpleNamespace(**fields)  # the constructor's checks cost more than a launch
        described.base, described.shape = SimpleNamespace(data_ptr=address.__index__), (rows, cols)
        described.strides = stride, 1
        return make_tensordesc_arg(described, metadata, *unused)

    _, *sizes = encode(1 << 20, 512, 256, 1024)  # no memory is read
    expect(sizes == [512, 256, 1024, 1], "a descriptor is passed as a tensor map, its shape and its strides")
    return encode


class Gluon(NamedTuple):
    """What Gluon renamed after Triton 3.6. Kernels cannot read a record, so their modules copy these out."""

    tma_load: Any
    tma_store: Any
    public_reinterpret: bool


def gluon_names() -> Gluon:
    from triton.experimental.gluon import language
    from triton.experimental.gluon.language.nvidia.hopper import tma

    return Gluon(
        getattr(tma, "async_load", None) or tma.async_copy_global_to_shared,
        getattr(tma, "async_store", None) or tma.async_copy_shared_to_global,
        hasattr(language.shared_memory_descriptor, "reinterpret"),
    )
