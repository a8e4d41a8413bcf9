"""Indexer: emits the rows, the vectors and the loops that a `Tiling` assigns to a thread."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ....scalar import Expr
from ...layout import ceil_div
from ..space import Array, IterationSpace
from ..tiling import Tiling
from .builder import KernelBuilder

_INT32_LIMIT = 2**31 - 2**24  # leaves room for the masked end of a split


class Vector(NamedTuple):
    """The `length` elements of a row from the index `base + offset`."""

    base: str
    offset: int
    length: int
    is_valid: Expr | None  # None if it always is


class Element(NamedTuple):
    row: int  # among the rows of the thread
    vector: Vector | None = None  # None for a value of the whole row
    offset: int = 0  # within the vector


def _compute_span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def has_int32_positions(space: IterationSpace) -> bool:
    return space.length < _INT32_LIMIT


class Indexer:
    """Its methods emit into the current scope. With `reverse`, rows are visited from the end."""

    def __init__(self, space: IterationSpace, tiling: Tiling, reverse: bool = False) -> None:
        self.space, self.tiling, self.reverse = space, tiling, reverse
        self.builder = builder = KernelBuilder(tiling.thread_count)
        self.split_count = tiling.count_splits(space)
        arrays = (*space.inputs, *space.outputs)
        row_spans = (_compute_span(space.batch_sizes, x.batch_strides) for x in arrays)
        index_spans = (_compute_span(space.reduced_sizes, x.reduced_strides) for x in arrays)
        self._has_wide_rows = max(space.row_count, *row_spans) >= _INT32_LIMIT
        self._has_wide_indices = max(space.length, *index_spans) >= _INT32_LIMIT
        thread = builder.name_value(f"tl.arange(0, {tiling.thread_count})", "thread")
        minor_count = tiling.lane_count if tiling.is_inner else tiling.row_threads
        major, minor = f"{thread} // {minor_count}", f"{thread} % {minor_count}"
        row_thread, lane = (major, minor) if tiling.is_inner else (minor, major)
        self.row_thread, self.lane = (
            builder.name_value(row_thread, "row_thread"),
            builder.name_value(lane, "lane"),
        )
        self.split = "0"
        self.row_block = self._row = self.is_row_valid = ""

    def select_program(self, program: str) -> None:
        """Take the rows and the split of the program with the scalar index `program`."""
        if self.split_count > 1:
            builder, count = self.builder, self.tiling.count_row_blocks(self.space)
            if self.tiling.is_inner:  # consecutive programs visit consecutive memory
                program, self.split = self._divide_index(
                    program, "split_count", self.split_count, False
                )
            else:
                self.split, program = self._divide_index(program, "row_block_count", count, False)
            self.split = builder.name_value(self.split, "split")
        self.select_rows(program)

    def select_rows(self, row_block: str) -> None:
        """Take the rows of `row_block`. Threads past the last row repeat it, and store nothing."""
        builder, tiling, self.row_block = self.builder, self.tiling, row_block
        row_count = builder.get_scalar("row_count", self.space.row_count, self._has_wide_rows)
        row_block = f"tl.cast({row_block}, tl.int64)" if self._has_wide_rows else row_block
        per_thread = tiling.rows_per_thread
        row = builder.name_value(
            f"({row_block} * {tiling.row_threads} + {self.row_thread}) * {per_thread}"
        )
        self.is_row_valid = builder.name_value(f"{row} < {row_count}", "is_row_valid")
        self._row = builder.name_value(f"tl.minimum({row}, {row_count} - {per_thread})", "row")

    def _divide_index(
        self, dividend: str, name: str, divisor: int, is_wide: bool
    ) -> tuple[str, str]:
        """Return the quotient and the remainder. In 32 bits, multiply by a reciprocal."""
        builder = self.builder
        size = builder.get_scalar(name, divisor, is_wide)
        if is_wide:
            quotient = builder.name_value(f"{dividend} // {size}")
        else:
            shift = 31 + (divisor - 1).bit_length()
            multiplier = builder.get_scalar(f"{name}_multiplier", ceil_div(1 << shift, divisor))
            factors = (f"tl.cast({x}, tl.uint32).to(tl.uint64)" for x in (dividend, multiplier))
            shift_count = f"tl.cast({builder.get_scalar(f'{name}_shift', shift)}, tl.uint64)"
            quotient = builder.name_value(f"({' * '.join(factors)} >> {shift_count}).to(tl.int32)")
        return quotient, builder.name_value(f"{dividend} - {quotient} * {size}")

    def _scale_index(self, index: str, name: str, stride: int, is_wide: bool) -> str:
        if stride == 1:
            return index
        return self.builder.name_value(
            f"{index} * {self.builder.get_scalar(name, stride, is_wide)}"
        )

    def _compute_offset(
        self, index: str, name: str, strides: Sequence[int], is_reduced: bool
    ) -> str:
        """Return the offset, at `strides`, of a flat `index` over the batch or the reduced axes."""
        kind, sizes, is_wide = "batch", self.space.batch_sizes, self._has_wide_rows
        if is_reduced:
            kind, sizes, is_wide = "reduced", self.space.reduced_sizes, self._has_wide_indices
        terms = []
        for axis in reversed(range(len(sizes))):
            coordinate = index
            if axis and any(strides):
                index, coordinate = self._divide_index(
                    index, f"{kind}_size{axis}", sizes[axis], is_wide
                )
            if stride := strides[axis]:
                terms.append(
                    self._scale_index(coordinate, f"{name}_{kind}_stride{axis}", stride, is_wide)
                )
        return self.builder.name_value(" + ".join(terms) or f"{index} * 0")

    def _split_reduced_offset(
        self, name: str, strides: Sequence[int], vector: Vector, offset: int
    ) -> tuple[str, int]:
        """Return an element's offset as a variable, and a constant count of innermost strides."""
        base = vector.base
        if len(strides) > 1:
            base = self.builder.name_value(f"{base} + {vector.offset}")
        else:
            offset += vector.offset
        return self._compute_offset(base, name, strides, True), offset

    def _get_row_offset(self, array: Array) -> str:
        name = self.builder.get_pointer(array.buffer)
        return self._compute_offset(self._row, name, array.batch_strides, False)

    def _get_row_address(self, array: Array, row: int) -> str:
        name = self.builder.get_pointer(array.buffer)
        terms = [name, *[str(array.offset)] * array.offset]
        if array.split_stride:
            terms.append(
                self._scale_index(self.split, f"{name}_split_stride", array.split_stride, True)
            )
        terms.append(self._get_row_offset(array))
        if row:
            stride_name = f"{name}_batch_stride{len(array.batch_strides) - 1}"
            terms.append(self._scale_index(str(row), stride_name, array.batch_strides[-1], True))
        return self.builder.name_value(" + ".join(terms))

    def get_addresses(self, array: Array, elements: Sequence[Element]) -> list[str]:
        """At a stride of 1, the constant part of an offset becomes an instruction's immediate.

        At other strides each address is a step from the last, which keeps one step in registers.
        """
        builder, strides = self.builder, array.reduced_strides
        name, addresses = builder.get_pointer(array.buffer), []
        latest: dict[str, tuple[str, int]] = {}
        for row, vector, offset in elements:
            address = self._get_row_address(array, row)
            if vector:
                variable, offset = self._split_reduced_offset(name, strides, vector, offset)
                origin = builder.name_value(f"{address} + {variable}")
                address, last_offset = latest.get(origin, (origin, 0))
                if strides[-1] and offset != last_offset:
                    stride_name = f"{name}_reduced_stride{len(strides) - 1}"
                    step = self._scale_index(
                        str(offset - last_offset), stride_name, strides[-1], True
                    )
                    address = builder.name_value(f"{address} + {step}")
                if strides[-1] > 1:
                    latest[origin] = address, offset
            addresses.append(address)
        return addresses

    def get_position(self, element: Element) -> Expr:
        """Return the row-major index of `element` among the reduced dims, in the index dtype."""
        strides, is_wide = self.space.position_strides, self._has_wide_indices
        assert element.vector
        start, offset = self._split_reduced_offset(
            "position", strides, element.vector, element.offset
        )
        stride_name = f"position_reduced_stride{len(strides) - 1}"
        step = self._scale_index(str(offset), stride_name, strides[-1], is_wide)
        return self.builder.bind_leaf(f"{start} + {step}", torch.int64 if is_wide else torch.int32)

    def get_length(self) -> str:
        return self.builder.get_scalar("length", self.space.length, self._has_wide_indices)

    def _get_body(self) -> tuple[str, str]:
        """Return the first index and the length of the part of a row that whole vectors cover."""
        builder, tiling, length = self.builder, self.tiling, self.get_length()
        if not (array := tiling.peeled_array):
            return "0", length
        misalignment = builder.get_scalar("misalignment", array.misalignment)
        distance = f"-({self._get_row_offset(array)} + {misalignment})"
        head = builder.name_value(
            f"({distance} & {tiling.peel_alignment - 1}).to(tl.int32)", "head"
        )
        return head, builder.name_value(
            f"({length} - {head}) & {-tiling.vector_length}", "body_length"
        )

    def get_edges(self) -> list[Vector]:
        """Return the vectors of one element that precede and follow the tiles of a peeled row."""
        if not self.tiling.peeled_array:
            return []
        builder, length = self.builder, self.get_length()
        head, body_length = self._get_body()
        lane = f"{self.lane}.to(tl.int64)" if self._has_wide_indices else self.lane
        tail = builder.name_value(f"{length} - {head} - {body_length}", "tail")
        edges = [(head, lane), (tail, f"{head} + {body_length} + {lane}")]
        if self.reverse:
            edges = [(tail, f"{length} - 1 - {lane}"), (head, f"{head} - 1 - {lane}")]
        vectors = []
        for (count, index), is_last in zip(edges, (False, True), strict=True):
            if self.split_count > 1:
                last_split = builder.get_scalar("last_split", self.split_count - 1)
                count = f"tl.where({self.split} == {last_split if is_last else 0}, {count}, 0)"
            is_valid = builder.bind_leaf(f"{lane} < {count}", torch.bool)
            vectors.append(Vector(builder.name_value(index), 0, 1, is_valid))
        return vectors

    def _make_tile(self, start: str, vector_count: int, valid_length: float) -> list[Vector]:
        """Return the vectors of the tile at `start`, whose first `valid_length` elements exist."""
        builder, tiling = self.builder, self.tiling
        width, stripe_lanes = tiling.vector_length, tiling.stripe_lanes
        vectors_per_run = tiling.get_run_size(vector_count)
        run_length, stripe_length = vectors_per_run * width, stripe_lanes * vector_count * width
        lane_start = f"{self.lane} % {stripe_lanes} * {run_length}"
        if stripe_lanes < tiling.lane_count:
            lane_start += f" + {self.lane} // {stripe_lanes} * {stripe_length}"
        last_lane_start = (tiling.lane_count // stripe_lanes - 1) * stripe_length
        last_lane_start += (stripe_lanes - 1) * run_length
        if self._has_wide_indices:
            start = f"tl.cast({start}, tl.int64)"
        visited = builder.name_value(f"{start} + {builder.name_value(lane_start)}")
        head, body_length = self._get_body()
        remaining = builder.name_value(f"{body_length} - {visited}")
        base = builder.name_value(f"{head} + {remaining if self.reverse else visited}", "index")
        vectors = []
        for index in range(vector_count):
            run, within_run = divmod(index, vectors_per_run)
            offset = run * stripe_lanes * run_length + within_run * width
            is_valid = None
            if last_lane_start + offset + width > valid_length:
                is_valid = builder.bind_leaf(f"{remaining} > {offset}", torch.bool)
            vectors.append(
                Vector(base, -offset - width if self.reverse else offset, width, is_valid)
            )
        return vectors

    def _get_split_range(self) -> tuple[str, str]:
        builder, tiling, length = self.builder, self.tiling, self.get_length()
        if self.split_count == 1:
            return "0", length
        split_length = tiling.tiles_per_split * tiling.tile_length
        size = builder.get_scalar("split_length", split_length, self._has_wide_indices)
        begin = builder.name_value(f"{self.split} * {size}", "begin")
        return begin, builder.name_value(f"tl.minimum({begin} + {size}, {length})", "end")

    def _emit_loop(
        self, begin: str, end: str, vector_count: int, is_masked: bool, stages: int = 1
    ) -> Iterator[list[Vector]]:
        step = self.tiling.lane_count * vector_count * self.tiling.vector_length
        start = self.builder.make_name("start")
        options = f", num_stages={stages}" * (stages > 1)
        with self.builder.open_block(f"for {start} in tl.range({begin}, {end}, {step}{options}):"):
            yield self._make_tile(start, vector_count, 0 if is_masked else math.inf)

    def emit_tiles(self) -> Iterator[list[Vector]]:
        """Emit the visit of the split, and yield the tile once for each loop body."""
        tiling, (begin, end) = self.tiling, self._get_split_range()
        count, stages = tiling.vectors_per_tile, tiling.pipeline_stages
        is_ragged = bool(tiling.peeled_array or self.space.length % tiling.tile_length)
        if not tiling.has_loop:
            edge_length = bool(tiling.peeled_array) * (tiling.peel_alignment - 1)
            valid_length = self.space.length - edge_length if self.split_count == 1 else 0
            yield self._make_tile(begin, count, valid_length if is_ragged else math.inf)
        elif not is_ragged or tiling.vector_length > 1:
            yield from self._emit_loop(begin, end, count, is_ragged, stages)
        else:  # a mask for each element would cost as much as the reduction
            ragged_start = self.builder.name_value(
                f"{end} - ({end} - {begin}) % {tiling.tile_length}"
            )
            yield from self._emit_loop(begin, ragged_start, count, False, stages)
            yield from self._emit_loop(ragged_start, end, ceil_div(count, 2), True)

    def emit_small_tiles(self) -> Iterator[list[Vector]]:
        """As `emit_tiles`, in a loop with little code and few registers."""
        count = math.gcd(self.tiling.vectors_per_tile, 4 if self.tiling.vector_length == 1 else 1)
        count = max(count // self.tiling.rows_per_thread, 1)
        yield from self._emit_loop(*self._get_split_range(), count, True)

    def list_elements(self, row: int, vector: Vector) -> list[Element]:
        """Return the elements of `vector` in the order in which they are visited."""
        elements = [Element(row, vector, offset) for offset in range(vector.length)]
        return elements[::-1] if self.reverse else elements
