"""Dispatches a `KernelSpec` to the C++ generator for its kind."""

from ...portable import Run
from ...scalar import Function
from ..interface import FusedReductionSpec, KernelSpec, ScanSpec, SelectSpec
from . import build, memory, strength
from .reduce import plan_pipeline
from .scan import plan_scan
from .select import plan_kth


class CppBackend:
    def get_unavailable_reason(self) -> str | None:
        return build.missing()

    def is_vectorized(self, function: Function) -> bool:
        return strength.is_vectorised(function)

    def compile_kernel(self, spec: KernelSpec) -> Run | None:
        operands, results = spec.operands, spec.results
        match spec:
            case FusedReductionSpec() if spec.fused.columns:
                return None
            case FusedReductionSpec():
                with memory.reusing(spec.reuse_memory):
                    return plan_pipeline(spec.fused, operands, spec.dims, results)
            case ScanSpec():
                axis = spec.dim, spec.reverse, spec.exclusive
                return plan_scan(spec.reduction, operands, results, *axis)
            case SelectSpec():
                return plan_kth(operands, results, spec.dim, spec.descending, spec.rank_bound)
