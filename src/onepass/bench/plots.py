"""Plots of results: a line for each op, and on it a dot for each shape."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from onepass.bench.case import YARDSTICKS
from onepass.bench.run import Result

_TITLES = {"gemm": "scaled_linear", "host": "host time of small calls"}
Dots = list[tuple[str, float]]


def rivals(result: Result) -> dict[str, float]:
    return {name: time for name, time in result.microseconds.items() if name not in {"onepass", *YARDSTICKS}}


def _dots(results: list[Result], other: Callable[[Result], float | None]) -> Dots:
    return [
        (_TITLES.get(row.op, row.op), time / row.microseconds["onepass"]) for row in results if (time := other(row))
    ]


def _drawn(series: dict[str, Dots], label: str, means: bool = True) -> Figure:
    ops = list(dict.fromkeys(op for dots in series.values() for op, _ in dots))
    figure = Figure((9, 1.2 + 0.19 * len(ops)), layout="constrained")
    axes: Any = figure.subplots()
    for i, (name, dots) in enumerate(series.items()):
        places = [ratio for _, ratio in dots], [ops.index(op) for op, _ in dots]
        axes.scatter(*places, 16, marker="os^"[i // 10 % 3], alpha=0.6, linewidths=0, label=name)
    if means:
        each = [geometric_mean(ratio for dots in series.values() for of, ratio in dots if of == op) for op in ops]
        axes.scatter(each, range(len(ops)), 90, "black", marker="|", label="geometric mean")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel=label, yticks=range(len(ops)), yticklabels=ops, ylim=(len(ops), -1))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}x", minor_formatter=NullFormatter())
    axes.grid(alpha=0.25)
    if series:
        figure.legend(loc="outside right upper")
    return figure


def figures(results: list[Result]) -> dict[str, Figure]:
    """By the name of their file."""
    names = dict.fromkeys(name for row in results for name in rivals(row))
    each = {name: _dots(results, lambda row, name=name: rivals(row).get(name)) for name in names}  # type: ignore[misc]
    fastest = _dots(results, lambda row: min(rivals(row).values(), default=None))
    floor = _dots(results, lambda row: row.microseconds.get("floor"))
    return {
        "fastest.png": _drawn({"one shape": fastest}, "onepass's speed over that of the fastest peer on each shape"),
        "peers.png": _drawn(each, "onepass's speed over each peer's", means=False),
        "floor.png": _drawn({"one shape": floor}, "share of the hardware's limit: the floor's time over onepass's"),
    }
