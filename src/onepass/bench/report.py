"""Showing and saving results."""

import itertools
import json
import platform
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
from rich import box
from rich.table import Table

import onepass
from onepass.bench.run import Result


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@cache
def versions() -> dict[str, str]:
    found = {package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()}
    wanted = "torch", "triton", "numba", "liger-kernel", "comfy-kitchen"
    return {"onepass": onepass.__version__} | {name: found[name] for name in wanted if name in found}


def machine(device: torch.device) -> dict[str, str]:
    return {"device": device_name(device)} | versions()


def _start(result: Result) -> list[str]:
    time = f"{result.microseconds['onepass']:.1f}" if result.right else "[red]WRONG[/]"
    return [result.shape, f"{result.error:.1e}", time]


def _table(title: str, *columns: str) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in ("shape", "error", "µs", *columns):
        table.add_column(column, justify="left" if column == "shape" else "right", no_wrap=column == "shape")
    return table


def tables(results: list[Result]) -> Iterator[Table]:
    """One for each kind of work. A peer's column is its time over ours, so above 1 onepass is faster."""
    for work in dict.fromkeys(result.work for result in results):
        rows = [result for result in results if result.work == work]
        peers = [
            name for name in dict.fromkeys(itertools.chain(*(row.microseconds for row in rows))) if name != "onepass"
        ]
        table = _table(work, *peers)
        for row in rows:
            times = row.microseconds
            table.add_row(
                *_start(row), *(f"{times[name] / times['onepass']:.2f}x" if name in times else "" for name in peers)
            )
        peaks = [f"{name} {size / 1e6:.0f}" for row in rows[:1] for name, size in row.peak_bytes.items()]
        table.caption = f"Peak memory in the first row, MB: {', '.join(peaks)}" if peaks else None
        yield table


def demo_table(results: list[Result]) -> Table:
    table = Table("Kernel", "Shape", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.caption, table.caption_justify = "Errors are relative, against float64. Times are in µs.", "left"
    for column in "Error", "PyTorch", "onepass", "Gain":
        table.add_column(column, justify="right")
    for result in results:
        shape, error, ours = _start(result)
        theirs = result.microseconds.get("PyTorch")
        gain = "" if theirs is None else f"{theirs / result.microseconds['onepass']:.1f}x"
        table.add_row(result.work, shape, error, "" if theirs is None else f"{theirs:.1f}", ours, gain)
    return table


def sweep_table(results: list[Result]) -> Table:
    table = _table("The planner's choice, and every candidate, fastest first", "over the best", "candidates, µs")
    for result in results:
        times = sorted((time, name) for name, time in result.microseconds.items() if name != "onepass")
        ratio = f"{result.microseconds['onepass'] / times[0][0]:.2f}x" if times else ""
        table.add_row(*_start(result), ratio, "\n".join(f"{name}: {time:.1f}" for time, name in times))
    return table


def save(path: Path, device: torch.device, results: list[Result]) -> None:
    # A NaN error becomes null, as JSON has no NaN.
    rows = [{**asdict(row), "error": row.error if row.error < float("inf") else None} for row in results]
    path.write_text(json.dumps({"machine": machine(device), "results": rows}, indent=1) + "\n", encoding="utf-8")
