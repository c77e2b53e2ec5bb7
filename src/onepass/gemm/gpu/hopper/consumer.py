"""What a consumer warpgroup works with."""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from onepass.gemm.gpu.epilogue import Epilogue
from onepass.gemm.gpu.hopper.pipeline import Pipeline
from onepass.gemm.gpu.scheduler import Schedule
from onepass.quant.packed.gpu_math import Groups


class Outputs(NamedTuple):
    """Each is None where the tile has no use for it."""

    descriptor: gl.tensor  # of the result, for TMA
    staging: gl.shared_memory_descriptor  # a subtile for each consumer, on its way there
    partials: gl.tensor
    terms: gl.shared_memory_descriptor  # each consumer's scales and biases, for an overlapped epilogue


class Consumer(NamedTuple):
    """Only pass it on: Triton would turn the constants of a record that is assigned or returned into tensors."""

    pipeline: Pipeline
    schedule: Schedule
    outputs: Outputs
    args: Epilogue
    groups: Groups  # of packed weights
    INDEX: gl.constexpr
    PROBLEM: gl.constexpr
    TILE: gl.constexpr
    ALIGN: gl.constexpr
