"""Regular expressions that come from files, matched within limits on time and memory.

`re` cannot be stopped. `regex` can be while it matches, but it reads some patterns differently, and it writes repeats
out as it compiles: `(a{1000}){1000}` takes 270 MB, and each nested `+` doubles. So patterns are checked as text first.
"""

import re
import time
from collections.abc import Iterable
from typing import Any

MAX_SIZE = 100_000  # characters in all of a field's patterns, with repeats written out; each takes some 500 bytes
SECONDS = 2.0  # of this thread's processor time, so that a busy machine refuses no sound file
SECONDS_PER_NAME = 1e-3  # given back for each name, as a mixture of experts has tens of thousands

_COUNTS = r"\{(?=,?[0-9])([0-9]{0,9}),?([0-9]{0,9})\}"
# What the two libraries read alike. `regex` takes other braces for fuzzy matching, and `[:` for a POSIX class.
_SHARED = re.compile(
    rf"(?:[^\\({{\[]|\\[^a-zA-Z0-9]|\\[AZbBdDsSwW]|\[(?!:)|{_COUNTS}|\((?![?*])|\(\?(?:[:=!]|<[=!]|P<|[is]+[:)]))*"
)
_REPEAT = re.compile(rf"\\.|(\)?)(\+|{_COUNTS})", re.DOTALL)
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
# A layer's name, of which a file may list a thousand. It cannot backtrack, and `re` is several times faster.
_PLAIN = re.compile(r"\^?(?:[\w.-]|\\[.-])*\$?")


def _size(pattern: str) -> int:
    """A bound on what it costs, in characters. Every repeated group is taken to be the whole pattern."""
    length = len(pattern) + pattern.count("(") ** 2  # compiling is quadratic in the groups
    copies = 1 + len(_LOOKAROUND.findall(pattern))  # each of which saves the state of all groups and repeats
    for group, repeat, least, most in _REPEAT.findall(pattern):
        count = 1 if repeat == "+" else max(int(least or 0), int(most or 0))
        if group:
            copies = min(copies * (count + 1), MAX_SIZE)
        else:
            length += count
    return length * copies


class Patterns:
    """Those of the field at `where`. Each takes the place of `{}` in `template`, and is matched from a name's start."""

    def __init__(self, where: str, patterns: Iterable[str], template: str = "{}") -> None:
        self._where, self._room, self._deadline = where, MAX_SIZE, time.thread_time() + SECONDS
        self._compiled = {pattern: self._compile(pattern, template) for pattern in patterns}
        self._seconds = self._deadline - time.thread_time()

    def _error(self, wanted: str, pattern: str, detail: str = "") -> ValueError:
        return ValueError(f"{self._where} must be regular expressions{wanted}, got {pattern!r:.200}{detail}")

    def _too_slow(self, pattern: str) -> ValueError:
        return self._error(f" that together take at most {SECONDS:g} seconds", pattern, " as the time ran out")

    def _compile(self, pattern: str, template: str) -> Any:
        self._room -= len(pattern) if len(pattern) > self._room else _size(pattern)
        if self._room < 0:
            raise self._error(f" of at most {MAX_SIZE} characters in all, with groups and repeats counted", pattern)
        if time.thread_time() > self._deadline:
            raise self._too_slow(pattern)
        if _PLAIN.fullmatch(pattern):
            return re.compile(template.format(pattern))
        if rest := _SHARED.sub("", pattern, count=1):
            raise self._error(" in the basic syntax", pattern, f": {rest[:12]!r} cannot be read")
        import regex

        try:
            return regex.compile(template.format(pattern), regex.VERSION0, cache_pattern=False)
        except (regex.error, RecursionError) as error:
            raise self._error("", pattern, f": {getattr(error, 'msg', 'it is nested too deeply')}") from None

    def first(self, name: str) -> str | None:
        """The first pattern that matches `name`."""
        found = pattern = None
        deadline = time.thread_time() + min(self._seconds + SECONDS_PER_NAME, SECONDS)
        for pattern, compiled in self._compiled.items():
            if compiled.match(name) if isinstance(compiled, re.Pattern) else self._timed(pattern, name, deadline):
                found = pattern
                break
        self._seconds = deadline - time.thread_time()
        if pattern is not None and self._seconds < 0:
            raise self._too_slow(pattern)
        return found

    def _timed(self, pattern: str, name: str, deadline: float) -> Any:
        # A negative timeout would be none. Letting go of the GIL would mean waiting for it after every match.
        seconds = max(deadline - time.thread_time(), 0)
        try:
            return self._compiled[pattern].match(name, timeout=seconds, concurrent=False)
        except TimeoutError:
            raise self._too_slow(pattern) from None
