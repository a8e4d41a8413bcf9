"""Tiling: which elements of an `IterationSpace` each thread of each program visits."""

import math
from dataclasses import dataclass

from ..layout import ceil_div
from .config import WARP_SIZE
from .space import Array, IterationSpace


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A program takes one split of a block of rows, and visits it one tile at a time.

    The threads that share a row are its lanes. From each tile a lane takes `vectors_per_tile`
    vectors of `vector_length` consecutive elements, in each of its `rows_per_thread` rows.
    """

    is_inner: bool  # consecutive threads are lanes of one row; otherwise they take consecutive rows
    thread_count: int
    lane_count: int
    rows_per_thread: int = 1
    vector_length: int = 1
    vectors_per_tile: int
    # A run is a lane's consecutive vectors. The lanes of a stripe take runs in turn, and each
    # stripe covers a contiguous part of the tile.
    vectors_per_run: int = 1
    stripe_lanes: int
    tiles_per_split: int
    # If set, tiles start at the first element of this array's row that is aligned to
    # `peel_alignment` elements. The elements before and after the whole vectors are the edges.
    peeled_array: Array | None = None
    peel_alignment: int = 1
    row_blocks_per_program: int = 1  # above 1 only for a reduction of columns
    pipeline_stages: int = 1  # of the main loop

    @property
    def num_warps(self) -> int:
        return self.thread_count // WARP_SIZE

    @property
    def row_threads(self) -> int:
        return self.thread_count // self.lane_count

    @property
    def rows_per_block(self) -> int:
        return self.row_threads * self.rows_per_thread

    @property
    def tile_length(self) -> int:
        return self.lane_count * self.vectors_per_tile * self.vector_length

    @property
    def has_loop(self) -> bool:
        return self.tiles_per_split > 1

    def get_run_size(self, vector_count: int) -> int:
        """Return the vectors in each run of a tile that has `vector_count` in a lane."""
        return math.gcd(self.vectors_per_run, vector_count)

    def count_row_blocks(self, space: IterationSpace) -> int:
        return ceil_div(space.row_count, self.rows_per_block)

    def count_splits(self, space: IterationSpace) -> int:
        return ceil_div(space.length, self.tile_length * self.tiles_per_split)

    def count_programs(self, space: IterationSpace) -> int:
        row_programs = ceil_div(self.count_row_blocks(space), self.row_blocks_per_program)
        return row_programs * self.count_splits(space)
