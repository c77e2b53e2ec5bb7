"""Numba's private interfaces.

Without them, kernels count references to arrays, are compiled again in every process, convert float16 by integer
arithmetic, and are called through Numba's dispatcher.
"""

import hashlib
import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple, Protocol, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core.errors import NumbaError

from onepass.runtime.compat import INTERFACE_ERRORS, expect, tested

_Interface = TypeVar("_Interface")


class Kernel(Protocol):
    """What `numba.njit` returns."""

    __name__: str

    def __call__(self, *args: Any) -> Any: ...

    def __hash__(self) -> int: ...


@contextmanager
def compile_errors_as_runtime_errors() -> Iterator[None]:
    """Numba's errors derive from none of the classes that `tested` catches."""
    try:
        yield
    except NumbaError as error:
        raise RuntimeError(str(error)) from error


def tested_numba(load: Callable[[], _Interface], plain: _Interface) -> _Interface:
    """`tested`, for a `load` that may compile."""
    return tested("Numba", compile_errors_as_runtime_errors()(load), plain)


@contextmanager
def _ignoring_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not the system's: a signal handler's TimeoutError is an OSError too
            raise


# What unpickling damaged bytes can raise.
_DAMAGE = (EOFError, pickle.UnpicklingError, MemoryError, OverflowError, *INTERFACE_ERRORS)


def _disk_cache_class() -> type:
    from numba.core.caching import FunctionCache
    from numba.core.serialize import dumps

    for method in "load_overload", "save_overload":
        expect(hasattr(FunctionCache, method), f"FunctionCache has {method}")

    class DiskCache(FunctionCache):
        """Numba's disk cache, except that a damaged file is a miss, and that a failed write is skipped.

        An entry has a checksum of its key and its code. That also catches two processes that saved at once, and paired
        one's index with the other's code. Loading does not first import all of Numba's compiler, and SciPy.
        """

        def __init__(self, function: Callable[..., None], version: Callable[[], str]) -> None:
            super().__init__(function)
            self._version = version

        def load_overload(self, signature: Any, context: Any) -> Any:
            return tested_numba(lambda: self._load(signature, context), None)

        def save_overload(self, signature: Any, result: Any) -> None:
            tested_numba(lambda: self._save(signature, result), None)

        def _key(self, signature: Any, codegen: Any) -> bytes:
            return repr((self._index_key(signature, codegen), self._version())).encode()

        def _load(self, signature: Any, context: Any) -> Any:
            key, load, flush = self._key(signature, context.codegen()), self._cache_file.load, self.flush
            with _ignoring_disk_errors():
                try:
                    checksum, code = load(key) or (None, b"")
                    intact = checksum == hashlib.sha256(key + code).digest()
                except _DAMAGE:
                    flush()  # or saving would trip over a damaged index
                    return None
                return self._impl.rebuild(context, pickle.loads(code)) if intact else None
            return None

        def _save(self, signature: Any, result: Any) -> None:
            if self._impl.check_cachable(result):
                key, code = self._key(signature, result.codegen), dumps(self._impl.reduce(result))
                save = self._cache_file.save
                with _ignoring_disk_errors(), suppress(*_DAMAGE):  # an index that could not be replaced
                    self._impl.locator.ensure_cache_path()
                    save(key, (hashlib.sha256(key + code).digest(), code))

    return DiskCache


class Compiler(NamedTuple):
    """How kernels are compiled and kept. These stand or fall together, because cached code depends on the others."""

    kernel_options: dict[str, bool]  # for `numba.njit`
    helper_options: dict[str, bool]  # the same, for a function that only kernels call
    cpu_features: str  # that Numba compiles for, as in "+avx2,+f16c,-avx512f"
    disk_cache: type | None


def _compiler() -> Compiler:
    from numba.core.registry import cpu_target

    # With no runtime, arrays count no references, which threads would fight over.
    kernel_options = {"_nrt": False, "no_cfunc_wrapper": True}
    helper_options = {**kernel_options, "no_cpython_wrapper": True}
    for option in helper_options:
        expect(hasattr(cpu_target.options, option), f"njit has the option {option}")
    _triple, _name, features = cpu_target.target_context.codegen().magic_tuple()
    return Compiler(kernel_options, helper_options, features, _disk_cache_class())


COMPILER = tested_numba(_compiler, Compiler({}, {}, "", None))


def cache_on_disk(kernel: Kernel, function: Callable[..., None], version: Callable[[], str]) -> None:
    """Keep what `kernel` compiles from `function` for as long as `version()` is the same, if a folder is writable.

    `cache=True` is no substitute: it watches only the kernel's own file, and would run old helpers after an upgrade.
    """

    def attach(disk_cache: type) -> None:
        dispatcher: Any = kernel
        expect(hasattr(dispatcher, "_cache"), "a dispatcher has _cache")
        with suppress(RuntimeError):  # there is no such folder
            dispatcher._cache = disk_cache(function, version)

    if (disk_cache := COMPILER.disk_cache) is not None:
        tested_numba(lambda: attach(disk_cache), None)


def _fingerprint() -> Callable[[tuple[Any, ...]], Hashable]:
    from numba._dispatcher import compute_fingerprint

    one, same, other = (compute_fingerprint(args) for args in [(1, (2.0,)), (3, (4.0,)), (1, (2,))])
    expect(one == same != other, "a fingerprint depends on types alone")
    return compute_fingerprint


# A key for the types of a tuple of arguments. Numba's own types are slow to find and to hash.
fingerprint = tested_numba(_fingerprint, numba.typeof)


def entry_point(kernel: Kernel, argument_types: tuple[types.Type, ...]) -> Callable[..., None]:
    """`kernel`, compiled for these types, less the dispatcher's test of each call's. Call this under `tested_numba`."""
    dispatcher: Any = kernel
    compiled = dispatcher.compile(argument_types)
    expect(callable(compiled), "compile returns the compiled function")
    return compiled


def machine_address(kernel: Kernel, argument_types: tuple[types.Type, ...]) -> int:
    """Where the code of a compiled kernel lies, for `emit_call`. Call this under `tested_numba`."""
    dispatcher: Any = kernel
    result = dispatcher.overloads[argument_types]
    address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
    expect(address != 0, "a compiled function has an address")
    return address


def emit_call(
    context: Any, builder: ir.IRBuilder, address: ir.Value, argument_types: Sequence[types.Type], args: list[ir.Value]
) -> ir.Value:
    """In an intrinsic, call the kernel at `address`, and return whether it raised. Compile it under `tested_numba`."""
    pointer = builder.inttoptr(address, context.call_conv.get_function_type(types.none, argument_types).as_pointer())
    status, _ = context.call_conv.call_function(builder, pointer, types.none, argument_types, args)
    return status.is_error


def _locks() -> list[AbstractContextManager[Any]]:
    from llvmlite.binding import ffi
    from numba.core.compiler_lock import global_compiler_lock

    locks = [global_compiler_lock, ffi.lib._lock]
    expect(all(isinstance(lock, AbstractContextManager) for lock in locks), "the compiler's locks are context managers")
    return locks


# What any compilation in this process holds, outermost first: the user's own too.
COMPILER_LOCKS: list[AbstractContextManager[Any]] = tested_numba(_locks, [])
