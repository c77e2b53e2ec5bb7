"""How the tensors of a launch become a kernel's first arguments."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class Descriptor(NamedTuple):
    """A TMA descriptor of the tensor `name`, for copies of `block`."""

    name: str
    block: tuple[int, int]


class Extent(NamedTuple):
    """The matrix that a descriptor describes. Its rows are dense."""

    rows: int
    cols: int
    stride: int


class Signature(NamedTuple):
    """A launch is called with `tensors`, and its kernel takes `arguments` before the launch's scalars.

    An argument is a tensor's name, a `Descriptor`, None, a number, or a tuple of names and numbers.
    """

    tensors: tuple[str, ...]
    arguments: tuple[Any, ...]

    @property
    def descriptors(self) -> list[Descriptor]:
        return [argument for argument in self.arguments if isinstance(argument, Descriptor)]

    def used(self) -> set[str]:
        """The tensors that reach the kernel."""
        return {leaf for leaf in _leaves(self.arguments) if isinstance(leaf, str)}

    def filled(self, tensor: Callable[[str], Any], descriptors: Sequence[Any]) -> list[Any]:
        """The arguments, with `tensor(name)` for each name and the next of `descriptors` for each `Descriptor`."""
        remaining = iter(descriptors)

        def fill(argument: Any) -> Any:
            if isinstance(argument, Descriptor):
                return next(remaining)
            if isinstance(argument, tuple):
                return tuple(map(fill, argument))
            return tensor(argument) if isinstance(argument, str) else argument

        return [fill(argument) for argument in self.arguments]


def _leaves(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        yield from _leaves(argument) if isinstance(argument, tuple) else (argument,)
