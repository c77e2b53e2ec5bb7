"""Functions whose source is generated for one set of present arguments.

A loop over arguments, with its tests for None, costs more host time than a small kernel takes. `docs/architecture.md`
has the measurement for each function that is made this way.
"""

import itertools
import linecache
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

Factory = Callable[..., Callable[..., Any]]
_numbers = itertools.count(1)


def listed(names: Iterable[str]) -> str:
    """With a comma after each, so that one name in brackets is a tuple too."""
    return " ".join(f"{name}," for name in names)


def factory(title: str, parameters: Iterable[str], body: Iterable[str], constants: Iterable[str]) -> Factory:
    """Compile a function, and return what takes its `constants` by keyword and gives the function with them bound.

    Values reach the body only as constants, never as text. Compiling is slow and binding is quick, so keep the factory.
    Tracebacks and debuggers show the source.
    """
    source = (
        f"def bind({', '.join(constants)}):\n"
        f"    def {title}({', '.join(parameters)}):\n"
        + "".join(textwrap.indent(line, " " * 8) + "\n" for line in body)
        + f"    return {title}\n"
    )
    filename = f"<onepass generated {next(_numbers)}: {title}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return scope["bind"]
