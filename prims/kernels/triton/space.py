"""IterationSpace: the rows that one launch visits, and the arrays that it reads and writes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from ....meta import Dims, TensorMeta
from ..layout import layout_of, position_array, real_arrays
from .config import VECTOR_BYTES
from .program import Buffer


@dataclass(frozen=True)
class Array:
    """A real view of `buffer`. Strides and offsets are in elements."""

    buffer: Buffer
    dtype: torch.dtype
    batch_strides: tuple[int, ...]
    reduced_strides: tuple[int, ...]
    offset: int = 0  # from the buffer's pointer: 1 for an imaginary part
    misalignment: int = 0  # of the buffer's pointer
    split_stride: int = 0  # between the partial results of consecutive splits

    @property
    def is_per_row(self) -> bool:
        return not any(self.reduced_strides)

    @property
    def max_width(self) -> int:
        """The number of elements in the widest access."""
        return VECTOR_BYTES // self.dtype.itemsize

    def get_access_width(self, max_width: int, along_row: bool, peeled: Self | None = None) -> int:
        """Return how many elements, up to `max_width`, one aligned access can cover.

        Accesses run along a row or across rows. They start at multiples of `max_width`, counted
        from the first element or, with `peeled`, from an aligned element of that array's row.
        """
        inner, outer = self.reduced_strides, self.batch_strides
        if not along_row:
            inner, outer = outer, inner
        if inner[-1] != 1:
            return 1
        offsets = [self.misalignment, *outer]
        if peeled:
            origins = peeled.misalignment, *peeled.batch_strides
            offsets = [offset - origin for offset, origin in zip(offsets, origins, strict=True)]
        return math.gcd(max_width, self.max_width, self.split_stride, *offsets, *inner[:-1])


@dataclass(frozen=True)
class IterationSpace:
    """Axes are listed from outermost to innermost. Each list has at least one."""

    batch_sizes: tuple[int, ...]
    reduced_sizes: tuple[int, ...]
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    position_strides: tuple[int, ...]  # of the reduced axes, in the index that `position` returns

    @classmethod
    def from_tensors(
        cls,
        tensors: Sequence[TensorMeta],
        input_count: int,
        misalignments: Sequence[int],
        dims: Dims,
        reads_position: bool,
    ) -> Self:
        """Merge the dims of `tensors`, which have one shape and are the program's first buffers."""
        metas = real_arrays(tensors)
        positions = [position_array(tensors[0].shape, dims)] * reads_position
        batch, reduced, _ = layout_of([*metas, *positions], dims)
        arrays: list[Array] = []
        for index, tensor in enumerate(tensors):
            dtype = tensor.dtype.to_real()
            misalignment = misalignments[index] if index < len(misalignments) else 0
            for offset in range(1 + tensor.dtype.is_complex):
                strides = (tuple(x.strides[len(arrays)] for x in axes) for axes in (batch, reduced))
                array = Array(Buffer(index), dtype, next(strides), next(strides), offset)
                arrays.append(replace(array, misalignment=misalignment // dtype.itemsize))
        real_input_count = len(real_arrays(tensors[:input_count]))
        return cls(
            tuple(axis.size for axis in batch),
            tuple(axis.size for axis in reduced),
            tuple(arrays[:real_input_count]),
            tuple(arrays[real_input_count:]),
            tuple(axis.strides[-1] * reads_position for axis in reduced),
        )

    @property
    def row_count(self) -> int:
        return math.prod(self.batch_sizes)

    @property
    def length(self) -> int:
        return math.prod(self.reduced_sizes)

    def count_bytes(self, array: Array) -> int:
        """Return the size of the distinct elements of `array`."""
        sizes = (*self.batch_sizes, *self.reduced_sizes)
        strides = (*array.batch_strides, *array.reduced_strides)
        varying = (size for size, stride in zip(sizes, strides, strict=True) if stride)
        return math.prod(varying) * array.dtype.itemsize

    def regroup_axes(self, reduced_axes: Sequence[int]) -> Self:
        """For a map: return the space whose rows run along the batch axes `reduced_axes`."""
        batch_axes = [axis for axis in range(len(self.batch_sizes)) if axis not in reduced_axes]

        def split_values(values: Sequence[int], default: int) -> list[tuple[int, ...]]:
            groups = batch_axes, reduced_axes
            return [tuple(values[axis] for axis in axes) or (default,) for axes in groups]

        def regroup_array(array: Array) -> Array:
            batch_strides, reduced_strides = split_values(array.batch_strides, 0)
            return replace(array, batch_strides=batch_strides, reduced_strides=reduced_strides)

        batch_sizes, reduced_sizes = split_values(self.batch_sizes, 1)
        inputs, outputs = (tuple(map(regroup_array, x)) for x in (self.inputs, self.outputs))
        return type(self)(batch_sizes, reduced_sizes, inputs, outputs, (0,) * len(reduced_sizes))
