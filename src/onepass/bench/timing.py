"""Timing candidates in turns, so that clock drift hits all alike."""

import statistics
import time
from collections.abc import Mapping

import torch

from onepass.bench.case import Timed

_CALLS = 20  # in one CUDA graph, or in one turn on a CPU
_SPINNING_SECONDS = 0.05
_GRAPH_MICROSECONDS = 4000  # fewer calls if that many would take longer than this


def _on_gpu(run: Timed, calls: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(100_000)  # keeps the GPU busy while the host queues the rest
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / calls


def gpu_microseconds(candidates: Mapping[str, Timed], rounds: int) -> dict[str, float]:
    """Median GPU time of a call, replayed from CUDA graphs. The current stream must not be the default one."""
    graphs = {}
    for name, run in candidates.items():
        run()
        calls = max(1, min(_CALLS, int(_GRAPH_MICROSECONDS / _on_gpu(run, 1))))
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for _ in range(calls):
                run()
        finally:
            graph.capture_end()
        graphs[name] = graph, calls
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for turn in range(rounds + 1):
        for name in _in_turn(list(graphs), turn):
            times[name].append(_on_gpu(graphs[name][0].replay, graphs[name][1]))
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def host_microseconds(candidates: Mapping[str, Timed], rounds: int, calls: int = 1) -> dict[str, float]:
    """Median wall-clock time of a call. For GPU work, that is the time taken to queue it."""
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for turn in range(rounds + 1):
        for name in _in_turn(list(candidates), turn):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                candidates[name]()
            times[name].append((time.perf_counter() - start) * 1e6 / calls)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def _in_short_turns(candidates: Mapping[str, Timed], rounds: int, calls: int, microseconds: int) -> dict[str, float]:
    quickest = min(host_microseconds(candidates, 1).values())
    return host_microseconds(candidates, rounds, max(1, min(calls, int(microseconds / quickest))))


def cpu_microseconds(candidates: Mapping[str, Timed], rounds: int) -> dict[str, float]:
    """Short calls are repeated within a turn, as they are on a GPU."""
    return _in_short_turns(candidates, rounds, _CALLS, _GRAPH_MICROSECONDS)


def settled_microseconds(candidates: Mapping[str, Timed], rounds: int) -> dict[str, float]:
    """For candidates with thread pools of their own: each turn waits for the last one's threads to stop spinning."""
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for turn in range(rounds):
        for name in _in_turn(list(candidates), turn):
            time.sleep(_SPINNING_SECONDS)
            times[name] += host_microseconds({name: candidates[name]}, 5).values()
    return {name: statistics.median(taken) for name, taken in times.items()}


def queueing_microseconds(candidates: Mapping[str, Timed], rounds: int) -> dict[str, float]:
    """Turns are longer, as the first calls after a wait for the device are slow."""
    return _in_short_turns(candidates, rounds, 10 * _CALLS, 10 * _GRAPH_MICROSECONDS)


def _in_turn(names: list[str], turn: int) -> list[str]:
    """Rotate and reverse the order, so that nobody always follows the candidate that heats the chip most."""
    first = turn // 2 % len(names)
    return (names[first:] + names[:first])[:: -1 if turn % 2 else 1]
