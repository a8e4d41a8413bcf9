"""Triton kernels, generated from a `KernelSpec`. Generating needs neither Triton nor a GPU.

Each `source_of_*` returns the source of the kernels that a call launches, in launch order.
"""

from collections.abc import Sequence

from ....meta import Dims, TensorMeta
from ...reduction import Reduction
from ...scalar import Function
from ..interface import FusedReductionSpec, ScanSpec
from .backend import TritonBackend
from .config import TritonConfig

__all__ = [
    "BACKEND",
    "TritonBackend",
    "TritonConfig",
    "source_of_map",
    "source_of_reduce",
    "source_of_scan",
]

BACKEND = TritonBackend()


def _generate_source(spec: FusedReductionSpec | ScanSpec) -> str:
    program = BACKEND.generate_program(spec)
    assert program is not None
    return program.source


def source_of_map(
    function: Function, operands: Sequence[TensorMeta], results: Sequence[TensorMeta]
) -> str:
    return _generate_source(FusedReductionSpec.from_map(function, operands, results))


def source_of_reduce(
    reduction: Reduction, operands: Sequence[TensorMeta], dims: Dims, results: Sequence[TensorMeta]
) -> str:
    return _generate_source(FusedReductionSpec.from_reduction(reduction, operands, dims, results))


def source_of_scan(
    reduction: Reduction,
    operands: Sequence[TensorMeta],
    results: Sequence[TensorMeta],
    dim: int,
    reverse: bool,
    exclusive: bool,
) -> str:
    spec = ScanSpec(tuple(operands), tuple(results), reduction, dim, reverse, exclusive)
    return _generate_source(spec)
