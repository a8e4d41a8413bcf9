"""KernelProgram: the launches that compute one `KernelSpec`, and the buffers that they use."""

import importlib.util
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from ....meta import TensorMeta


class GeneratedKernel(NamedTuple):
    """The `@triton.jit` function `name` of the module that `source` defines."""

    name: str
    source: str


class LibraryKernel(NamedTuple):
    """The `@triton.jit` function `name` of `module`, which is imported on first use."""

    name: str
    module: str

    @property
    def source(self) -> str:
        """The module's text, with each sibling module in place of the import from it."""
        module_spec = importlib.util.find_spec(self.module)
        assert module_spec and module_spec.origin
        return re.sub(
            r"^from (\.\w+) import (\([^)]*\)|.*)",
            lambda match: self._replace(module=f"{module_spec.parent}{match[1]}").source,
            Path(module_spec.origin).read_text(encoding="utf-8"),
            flags=re.MULTILINE,
        )


type Kernel = GeneratedKernel | LibraryKernel


class Buffer(NamedTuple):
    """A pointer argument. `index` counts the operands, then the results, then the temporaries.

    The pointer has the tensor's dtype, or for a complex tensor the dtype of its real part.
    """

    index: int  # pyright: ignore[reportIncompatibleMethodOverride]


class Temporary(NamedTuple):
    element_count: int
    dtype: torch.dtype
    is_zeroed: bool = False  # costs a launch


@dataclass(frozen=True)
class Launch:
    """One launch on a 1-D grid.

    Triton specializes on no argument: a kernel states its own alignment with `tl.multiple_of`.
    An int argument is an int32 if it fits, and otherwise an int64.
    """

    kernel: Kernel
    program_count: int
    num_warps: int
    arguments: Mapping[str, Buffer | int]  # in the order of the kernel's parameters
    constants: Mapping[str, int | bool] = field(default_factory=dict)  # its last, constexpr ones
    loaded_bytes: int = 0  # an estimate of the traffic to global memory
    stored_bytes: int = 0


@dataclass(frozen=True)
class KernelProgram:
    operands: tuple[TensorMeta, ...]
    results: tuple[TensorMeta, ...]
    temporaries: tuple[Temporary, ...]
    launches: tuple[Launch, ...]  # in order

    @property
    def source(self) -> str:
        return "\n\n".join(dict.fromkeys(launch.kernel.source for launch in self.launches))

    def get_pointer_dtype(self, buffer: Buffer) -> torch.dtype:
        return (*self.operands, *self.results, *self.temporaries)[buffer.index].dtype.to_real()


class ProgramBuilder:
    """Collects the temporaries and the launches of a `KernelProgram`."""

    def __init__(self, operands: Sequence[TensorMeta], results: Sequence[TensorMeta]) -> None:
        self._operands, self._results = tuple(operands), tuple(results)
        self._temporaries: list[Temporary] = []
        self.launches: list[Launch] = []
        self.operand_buffers = [Buffer(index) for index in range(len(operands))]
        self.result_buffers = [Buffer(len(operands) + index) for index in range(len(results))]

    def allocate(self, element_count: int, dtype: torch.dtype, is_zeroed: bool = False) -> Buffer:
        """Return a new temporary, which is aligned for vector access."""
        self._temporaries.append(Temporary(element_count, dtype, is_zeroed))
        return Buffer(len(self._operands) + len(self._results) + len(self._temporaries) - 1)

    def build(self) -> KernelProgram:
        return KernelProgram(
            self._operands, self._results, tuple(self._temporaries), tuple(self.launches)
        )
