"""Results as a folder to keep or share: a page of tables, its plots, and the times themselves."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from onepass.bench import plots, report
from onepass.bench.run import SECTIONS, Result


def _ratios(result: Result) -> dict[str, str]:
    times = result.microseconds
    ratios = {name: time / times["onepass"] for name, time in times.items() if name != "onepass"}
    return {name: f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}" for name, ratio in ratios.items()}


def _rows(results: list[Result]) -> Iterator[list[str]]:
    """A peer gets a column if a third of the rows have it. The others share the last, with any peaks of memory."""
    counts = Counter(name for result in results for name in _ratios(result))
    columns = [name for name, count in counts.items() if 3 * count >= len(results)]
    columns.sort(key=lambda name: name != "floor")
    shared = len(columns) < len(counts) or any(result.peak_bytes for result in results)
    header = ["Work", "Shape", "µs", *columns] + ["Others"] * shared
    yield from (header, ["---"] * len(header))
    for result in results:
        ratios, time = _ratios(result), f"{result.microseconds['onepass']:.1f}" if result.right else "WRONG"
        others = [f"{name} {ratio}" for name, ratio in ratios.items() if name not in columns]
        others += [f"{name} peaks at {size / 1e6:.0f} MB" for name, size in result.peak_bytes.items()]
        yield [result.work, result.shape, time, *(ratios.get(name, "") for name in columns)] + [
            "; ".join(others)
        ] * shared


def write(folder: Path, device: torch.device, results: list[Result]) -> None:
    folder.mkdir(exist_ok=True)
    report.save(folder / "results.json", device, results)
    about = ", ".join(f"{name} {value}" for name, value in report.machine(device).items())
    lines = ["# onepass benchmarks", "", f"{about}.", "", "Each ratio is the other's time over onepass's.", ""]
    for name, figure in plots.figures(results).items():
        figure.savefig(folder / name, dpi=100)
        lines += [f"![{figure.axes[0].get_xlabel()}]({name})", ""]
    for title, ops in SECTIONS.items():
        if mine := [result for result in results if result.op in ops]:
            lines += [f"## {title}", "", *(f"| {' | '.join(row)} |" for row in _rows(mine)), ""]
    (folder / "report.md").write_text("\n".join(lines), encoding="utf-8")
