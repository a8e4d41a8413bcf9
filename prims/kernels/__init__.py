"""Generated kernels. `compile_kernel` turns a `KernelSpec` into a launcher."""

from .backends import compile_kernel
from .interface import FusedReductionSpec, KernelSpec, ScanSpec, SelectSpec

__all__ = ["FusedReductionSpec", "KernelSpec", "ScanSpec", "SelectSpec", "compile_kernel"]
