"""Functions written out for one kind of call.

Between two kernels the interpreter's code and data leave the cache. Packing and picking arguments in general ways then
costs more than a kernel on 64k elements does.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

_compiled = lru_cache(maxsize=1024)(compile)


def names(letter: str, values: Iterable[Any], absent: str | None = None) -> list[str]:
    """A name for each value by its position, or `absent` for None."""
    return [absent if value is None and absent else f"{letter}{i}" for i, value in enumerate(values)]


def listed(*parts: Iterable[str]) -> str:
    return "".join(f"{name}, " for part in parts for name in part)


def function(parameters: str, *lines: str, **visible: Any) -> Callable[..., Any]:
    """Values reach the body through `visible`, never as text."""
    exec(_compiled("\n ".join([f"def unrolled({parameters}):", *lines]), "<onepass>", "exec"), visible)
    return visible.pop("unrolled")
