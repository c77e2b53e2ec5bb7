"""Results as a folder to keep or share: a page of tables, and two plots."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

from onepass.bench import report
from onepass.bench.run import Result


def _markdown(results: list[Result]) -> list[str]:
    lines = []
    for table in report.tables(results):
        rows = [
            [column.header for column in table.columns],
            *zip(*(column.cells for column in table.columns), strict=True),
        ]
        rows.insert(1, ["---"] * len(table.columns))
        lines += [f"## {table.title}", "", *(f"| {' | '.join(map(str, row))} |" for row in rows), ""]
        lines += [f"{table.caption}.", ""] if table.caption else []
    return lines


def _plot(path: Path, results: list[Result], peers: list[str], label: str) -> None:
    """A line for each kind of work, and on it a dot for each shape and peer."""
    works = list(dict.fromkeys(row.work for row in results if row.microseconds.keys() & peers))
    figure = Figure((10, 1.5 + 0.25 * len(works)), layout="constrained")
    axes = figure.subplots()
    for i, peer in enumerate(peers):
        rows = [row for row in results if peer in row.microseconds]
        ratios = [row.microseconds[peer] / row.microseconds["onepass"] for row in rows]
        axes.scatter(ratios, [works.index(row.work) for row in rows], 16, marker="os^"[i // 10 % 3], label=peer)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel=label, yticks=range(len(works)), yticklabels=works, ylim=(len(works), -1))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="y", alpha=0.3)
    if peers[1:]:
        figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=120)


def write(folder: Path, device: torch.device, results: list[Result]) -> None:
    folder.mkdir(exist_ok=True)
    names = dict.fromkeys(name for row in results for name in row.microseconds)
    _plot(
        folder / "peers.png",
        results,
        [name for name in names if name not in ("onepass", "floor")],
        "the peer's time over onepass's",
    )
    _plot(folder / "floor.png", results, ["floor"], "share of the memory's speed: a plain copy's time over onepass's")
    about = ", ".join(f"{name} {value}" for name, value in report.machine(device).items())
    head = ["# onepass benchmarks", "", f"{about}.", "", "Each ratio is the other's time over onepass's.", ""]
    plots = ["![Against each peer](peers.png)", "", "![Against the floor](floor.png)", ""]
    (folder / "report.md").write_text("\n".join([*head, *plots, *_markdown(results)]), encoding="utf-8")
    report.save(folder / "results.json", device, results)
