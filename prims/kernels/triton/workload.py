"""Workload: what the choice of a `Tiling` needs to know about a kernel."""

import enum
from dataclasses import dataclass

from ..layout import ceil_div
from .space import Array, IterationSpace

_REGISTER_BYTES = 4


class Kind(enum.Enum):
    MAP = enum.auto()
    ONE_PASS = enum.auto()  # a reduction with no element outputs
    MULTI_PASS = enum.auto()
    COLUMNS = enum.auto()  # a MULTI_PASS that also reduces across rows
    SCAN = enum.auto()


@dataclass(frozen=True)
class Workload:
    kind: Kind
    space: IterationSpace
    loaded: tuple[Array, ...]  # the inputs that are read and vary along a row
    state_words: int = 0  # registers for the largest state; for COLUMNS, for that of a column
    combine_ops: int = 0  # of a scan

    @property
    def accessed(self) -> list[Array]:
        """The arrays that vary along a row, largest first."""
        arrays = [*self.loaded, *(x for x in self.space.outputs if not x.is_per_row)]
        return sorted(arrays, key=lambda x: -self.space.count_bytes(x) // x.dtype.itemsize)

    @property
    def main_array(self) -> Array:
        return (self.accessed or self.space.outputs)[0]

    @property
    def streamed(self) -> list[Array]:
        """The loaded arrays that are not broadcast across rows, or else the largest array."""
        count = self.space.row_count * self.space.length
        streamed = [x for x in self.loaded if self.space.count_bytes(x) >= count]
        return streamed or self.accessed[:1]

    @property
    def element_bytes(self) -> int:
        return sum(array.dtype.itemsize for array in self.streamed) or _REGISTER_BYTES

    @property
    def element_words(self) -> int:
        """The registers that hold one element of every streamed array."""
        words = sum(ceil_div(array.dtype.itemsize, _REGISTER_BYTES) for array in self.streamed)
        return max(words, 1) + self.state_words * (self.kind is Kind.COLUMNS)

    @property
    def is_inner(self) -> bool:
        """Whether the largest array is more contiguous along its rows than across them."""
        if self.space.row_count == 1 or not self.accessed:
            return self.space.length > 1
        along, across = self.main_array.reduced_strides[-1], self.main_array.batch_strides[-1]
        return not across or along <= across
