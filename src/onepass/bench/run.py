"""The table of benchmarks, and running one: check first, then time."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial

import torch
import torch._functorch.config

from onepass.bench import (
    activations,
    attention,
    conversions,
    entry_points,
    experts,
    gemm,
    host,
    layers,
    models,
    neighbors,
    norms,
    packed,
    points,
    timing,
)
from onepass.bench.case import Case, Timed

Cases = Callable[[torch.device, bool], Iterator[Case]]
SECTIONS: dict[str, dict[str, Cases]] = {
    "Norms": {
        name: partial(norms.cases, name)
        for name in ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm", "ada_layer_norm")
    },
    "Activations": {name: partial(activations.cases, name) for name in ("gelu_tanh", "gelu", "geglu", "swiglu")},
    "Conversions": {"quantize": conversions.quantize, "dequantize": conversions.dequantize},
    "GEMM": {"gemm": gemm.cases},
    "Attention": {"attention": attention.cases},
    "8-bit layers": {"QuantLinear": layers.linear, "QuantMLP": layers.mlp},
    "Experts": {"grouped_linear": experts.grouped, "QuantExperts": experts.layers, "MoE": experts.models},
    "4-bit and microscaled weights": {"W4A16": packed.gemms, "INT4": packed.models},
    "Models, as users call them": {"models": entry_points.cases},
    "Whole models": {"quantize_model": models.cases},
    "Ball pooling": {"ball_pool": points.cases},
    "Other point ops": {
        "ball_query": neighbors.ball_query,
        "radius_graph": neighbors.radius_graph,
        "knn": neighbors.knn,
        "chamfer_distance": neighbors.chamfer_distance,
        "farthest_points": neighbors.farthest_points,
        "voxel_downsample": neighbors.voxel_downsample,
        "interpolate": neighbors.interpolate,
        "gather_neighbors": partial(neighbors.indexed, "gather_neighbors"),
        "pool_neighbors": partial(neighbors.indexed, "pool_neighbors"),
        "SetAbstraction": points.set_abstraction,
    },
    "Host time": {"host": host.cases},
}
OPS = {name: cases for section in SECTIONS.values() for name, cases in section.items()}
ALIASES = {"scaled_linear": "gemm"}


@dataclass
class Result:
    work: str
    shape: str
    error: float
    tolerance: float
    microseconds: dict[str, float] = field(default_factory=dict)  # "onepass" and each peer; none for a wrong result
    skipped: dict[str, str] = field(default_factory=dict)  # peers that could not run, and why
    peak_bytes: dict[str, int] = field(default_factory=dict)  # beyond the inputs, where the case asks for it
    op: str = ""  # its name in OPS

    @property
    def right(self) -> bool:
        return self.error <= self.tolerance


def measure(case: Case, device: torch.device, rounds: int) -> Result:
    torch.manual_seed(0)
    torch.compiler.reset()
    # A backward runs on its forward's stream, which a CUDA graph can only capture if it is not the default one.
    stream = torch.cuda.stream(_side_stream()) if device.type == "cuda" else contextlib.nullcontext()
    with stream, torch._functorch.config.patch(donated_buffer=False):  # so that a compiled backward can run again
        race = case.build()
        result = Result(case.work, case.shape, race.error(), race.tolerance)
        if not result.right:
            return result
        candidates: dict[str, Timed] = {"onepass": race.ours}
        for name, build in race.peers.items():
            if case.host and name == "floor":
                continue
            try:
                if (peer := build()) is not None:
                    peer()
                    candidates[name] = peer
            except Exception as failure:  # a peer may need a compiler, or another chip
                result.skipped[name] = f"{type(failure).__name__}: {failure}".splitlines()[0]
        if case.memory and device.type == "cuda":
            result.peak_bytes = {name: _peak_bytes(run) for name, run in candidates.items()}
        if case.host:
            result.microseconds = timing.queueing_microseconds(candidates, rounds)
        elif case.settled:
            result.microseconds = timing.settled_microseconds(candidates, rounds)
        else:
            timer = timing.gpu_microseconds if device.type == "cuda" else timing.cpu_microseconds
            result.microseconds = timer(candidates, rounds)
        if "floor" in candidates:
            result.microseconds["floor"] = max(result.microseconds["floor"], race.least)
    torch.cuda.empty_cache()
    return result


def _peak_bytes(run: Timed) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
