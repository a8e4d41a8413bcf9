"""What a kernel computes (`KernelSpec`), and the interface of the backends that generate it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Protocol, Self

from torch import Tensor

from ...meta import Dims, TensorMeta
from ..portable import Run
from ..reduction import Reduction
from ..scalar import Function
from .fused_reduction import FusedReduction


@dataclass(frozen=True)
class _Spec:
    operands: tuple[TensorMeta, ...]
    results: tuple[TensorMeta, ...]
    _: KW_ONLY
    # Each operand's address modulo the vector width, in bytes. Empty if all are aligned.
    misalignments: tuple[int, ...] = ()

    def get_misalignment(self, operand_index: int) -> int:
        return self.misalignments[operand_index] if self.misalignments else 0


@dataclass(frozen=True)
class FusedReductionSpec(_Spec):
    """`fused` over the `dims` of operands that have one shape. A map has no stages and no dims."""

    fused: FusedReduction
    dims: Dims
    reuse_memory: bool = True  # whether results may come from the CPU's buffer pool

    @classmethod
    def from_map(
        cls, function: Function, operands: Sequence[TensorMeta], results: Sequence[TensorMeta]
    ) -> Self:
        return cls(tuple(operands), tuple(results), FusedReduction.from_map(function), ())

    @classmethod
    def from_reduction(
        cls,
        reduction: Reduction,
        operands: Sequence[TensorMeta],
        dims: Dims,
        results: Sequence[TensorMeta],
    ) -> Self:
        fused = FusedReduction.from_reduction(reduction)
        return cls(tuple(operands), tuple(results), fused, tuple(dims))


@dataclass(frozen=True)
class ScanSpec(_Spec):
    reduction: Reduction
    dim: int
    reverse: bool
    exclusive: bool


@dataclass(frozen=True)
class SelectSpec(_Spec):
    """`kth`. The operands are the rows and the ranks; the results are values and indices."""

    dim: int
    descending: bool
    rank_bound: int | None = None  # every rank is less than this


type KernelSpec = FusedReductionSpec | ScanSpec | SelectSpec


class ToolchainError(OSError):
    """A backend could not build or load a kernel, so calls use the prims' eager rules."""


class KernelCompiler(Protocol):
    """The part of a backend that the prims and the compiler call."""

    def get_unavailable_reason(self) -> str | None:
        """Return why this machine cannot run the backend's kernels, or None if it can."""
        ...

    def is_vectorized(self, function: Function) -> bool:
        """Return whether every op of `function` runs at full vector width."""
        ...

    def compile_kernel(self, spec: KernelSpec) -> Run | None:
        """Return a launcher for operands like those of `spec`, or None to use the eager rule."""
        ...


class KernelBackend[KernelConfig, Program, Binary](KernelCompiler, Protocol):
    """A code generator for one type of device. Only `compile` and `launch` need the device."""

    def choose_config(self, spec: KernelSpec) -> KernelConfig | None:
        """Return the loop structure for `spec`, or None if the backend has no kernel for it."""
        ...

    def generate(self, spec: KernelSpec, config: KernelConfig) -> Program:
        """Return the sources, the launch order and the temporary buffers."""
        ...

    def compile(self, program: Program) -> Binary:
        """Build `program`. The result is cached by source."""
        ...

    def launch(self, binary: Binary, operands: Sequence[Tensor]) -> list[Tensor]:
        """Allocate the results, run `binary` on `operands`, and return the results."""
        ...
