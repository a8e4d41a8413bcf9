"""Kernels for the CPU: vectorised, threaded C++."""

from collections.abc import Sequence

from ....meta import Dims, TensorMeta
from ...reduction import Reduction
from ...scalar import Function
from ..fused_reduction import FusedReduction
from .backend import CppBackend
from .reduce import source_of_pipeline
from .scan import source_of_scan

__all__ = ["BACKEND", "source_of_map", "source_of_pipeline", "source_of_reduce", "source_of_scan"]

BACKEND = CppBackend()


def source_of_map(
    function: Function, operands: Sequence[TensorMeta], results: Sequence[TensorMeta]
) -> str:
    return source_of_pipeline(FusedReduction.from_map(function), operands, (), results)


def source_of_reduce(
    reduction: Reduction, operands: Sequence[TensorMeta], dims: Dims, results: Sequence[TensorMeta]
) -> str:
    return source_of_pipeline(FusedReduction.from_reduction(reduction), operands, dims, results)
