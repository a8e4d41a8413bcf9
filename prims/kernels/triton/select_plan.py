"""Chooses the algorithm and the tiles for `kth` on a GPU."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ....meta import TensorMeta, other_dims
from ..interface import SelectSpec
from ..layout import Axis, ceil_div, round_up_to_power_of_2
from .config import VECTOR_BYTES, WARP_SIZE, TritonConfig

WORD_BITS = 32  # the elements of one word of a bit plane
SECTOR_BYTES = 32  # the least that a load transfers
MAX_BATCH_AXES = 3  # for which the kernels have parameters
MAX_THREADS = 256  # each can then have 255 registers


@dataclass(frozen=True)
class Rows:
    """The memory layout of the rows to select from. Batch axes are innermost first."""

    length: int
    stride: int
    batch_sizes: tuple[int, ...]
    batch_strides: tuple[int, ...]
    itemsize: int
    is_aligned: bool

    @property
    def count(self) -> int:
        return math.prod(self.batch_sizes)

    @property
    def byte_count(self) -> int:
        return self.count * self.length * self.itemsize

    @property
    def is_outer(self) -> bool:
        """Whether adjacent rows are closer in memory than adjacent elements of a row."""
        return 0 < self.batch_strides[0] < self.stride

    @property
    def vector_size(self) -> int:
        size = VECTOR_BYTES // self.itemsize
        is_divisible = all(x % size == 0 for x in (self.length, *self.batch_strides))
        return size if self.stride == 1 and self.is_aligned and is_divisible else 1

    def count_adjacent(self, byte_count: int) -> int:
        """Return how many rows a tile needs for contiguous accesses of `byte_count` bytes."""
        if not self.is_outer:
            return 1
        row_count = max(byte_count // (self.batch_strides[0] * self.itemsize), 1)
        return round_up_to_power_of_2(min(row_count, self.batch_sizes[0], WARP_SIZE))

    def reduce_groups(self, group_size: int) -> "Rows":
        """Return the layout of a temporary with one element for each group."""
        length = ceil_div(self.length, group_size)
        stride, row_stride = (self.count, 1) if self.is_outer else (1, length)
        return Rows(length, stride, (self.count,), (row_stride,), self.itemsize, True)


class Tile(NamedTuple):
    """A program has `rows` rows, each on `lanes` threads with `words` words of every plane."""

    rows: int
    lanes: int
    words: int

    @property
    def length(self) -> int:
        return self.lanes * self.words * WORD_BITS

    @property
    def threads(self) -> int:
        return self.rows * self.lanes


class GroupTile(NamedTuple):
    """A program reduces `groups` groups of each of `rows` rows, each group on `lanes` threads."""

    rows: int
    groups: int
    lanes: int
    threads: int
    vector_size: int


class RegisterPlan(NamedTuple):
    """One launch that keeps each row in registers."""

    tile: Tile


class PlanesPlan(NamedTuple):
    """Store the bit planes, then search them. A row longer than `search_tile` is split."""

    store_tile: Tile
    search_tile: Tile


class TopPlan(NamedTuple):
    """Reduce by each of `group_sizes` in turn, then select back down through the levels."""

    group_sizes: tuple[int, ...]


type SelectPlan = RegisterPlan | PlanesPlan | TopPlan


def get_batch_axes(spec: SelectSpec) -> list[Axis]:
    """Return the merged batch axes, innermost first, with strides of input, ranks and results."""
    tensors: list[TensorMeta] = [*spec.operands, spec.results[0]]
    x, axes = tensors[0], list[Axis]()
    dims = [dim for dim in other_dims((spec.dim,), x.ndim) if x.shape[dim] > 1]
    for dim in sorted(reversed(dims), key=lambda dim: x.strides[dim] or math.inf):
        axis = Axis(x.shape[dim], tuple(tensor.strides[dim] for tensor in tensors))
        if axes and axis.strides == tuple(stride * axes[-1].size for stride in axes[-1].strides):
            inner = axes.pop()
            axis = Axis(axis.size * inner.size, inner.strides)
        axes.append(axis)
    return axes or [Axis(1, (0, 0, 0))]


def get_rows(spec: SelectSpec) -> Rows:
    x, axes = spec.operands[0], get_batch_axes(spec)
    return Rows(
        x.shape[spec.dim],
        x.strides[spec.dim],
        tuple(axis.size for axis in axes),
        tuple(axis.strides[0] for axis in axes),
        x.dtype.itemsize,
        spec.get_misalignment(0) == 0,
    )


def get_rank_bound(spec: SelectSpec) -> int:
    length = spec.operands[0].shape[spec.dim]
    return length if spec.rank_bound is None else min(spec.rank_bound, length)


def _get_max_words(rows: Rows, config: TritonConfig) -> int:
    """A narrow element has a register of its own until it is packed."""
    return max(config.select_plane_registers // (8 * max(rows.itemsize, 4)), 1)


def get_max_resident_length(rows: Rows, config: TritonConfig) -> int:
    """Return the length of the longest rows with this layout that stay in registers."""
    lanes = config.select_resident_threads // rows.count_adjacent(config.select_segment_bytes)
    return max(lanes, 1) * _get_max_words(rows, config) * WORD_BITS


def choose_resident_tile(rows: Rows, config: TritonConfig, slot_count: int = 1) -> Tile:
    """Return the tile for rows in registers, of which `slot_count` elements are then sorted."""
    word_count = round_up_to_power_of_2(ceil_div(rows.length, WORD_BITS))
    lanes = ceil_div(word_count, _get_max_words(rows, config))
    if not rows.is_outer:
        sector_lanes = SECTOR_BYTES // (rows.vector_size * rows.itemsize)
        # A sum over a full warp is one instruction.
        lanes = max(lanes, WARP_SIZE if word_count >= WARP_SIZE else min(sector_lanes, word_count))
    lanes = max(lanes, slot_count // config.select_sort_slots)
    words = ceil_div(word_count, lanes)
    min_threads = max(config.select_min_tile_elements // (words * WORD_BITS), WARP_SIZE)
    row_count = min(rows.count_adjacent(config.select_segment_bytes), MAX_THREADS // lanes)
    return Tile(max(row_count, min_threads // lanes, 1), lanes, words)


def get_candidates(rows: Rows, k: int, group_size: int) -> Rows:
    """Return the layout for which to tile the `k` selected groups. They differ between rows."""
    length = k * group_size
    is_aligned = rows.vector_size > 1 and group_size % rows.vector_size == 0
    batch_strides = (0,) * len(rows.batch_sizes)
    return replace(rows, length=length, batch_strides=batch_strides, is_aligned=is_aligned)


def choose_group_tile(rows: Rows, group_size: int, config: TritonConfig) -> GroupTile:
    threads, elements = config.select_group_threads, config.select_group_elements
    vector_size = get_candidates(rows, 1, group_size).vector_size
    row_count = rows.count_adjacent(config.select_group_segment_bytes)
    min_lanes = 1 if rows.is_outer else min(group_size // vector_size, config.select_group_lanes)
    lanes = min(max(group_size // elements, min_lanes), threads // row_count)
    group_count = max(threads * elements // group_size, threads // lanes) // row_count
    return GroupTile(row_count, group_count, lanes, threads, vector_size)


def _choose_top_plan(rows: Rows, k: int, config: TritonConfig) -> TopPlan | None:
    group_sizes: list[int] = []
    slot_count = round_up_to_power_of_2(k)
    max_candidates = get_max_resident_length(get_candidates(rows, k, 1), config)
    max_group_size = min(max_candidates // slot_count, config.select_max_group_size)
    max_length = max(config.select_ungrouped_length, 2 * k)
    while rows.length > min(get_max_resident_length(rows, config), max_length):
        # Balance the number of groups with the cost of loading `k` of them again.
        element_cost = min(max(rows.stride, 1), config.select_strided_cost)
        balanced_size = round_up_to_power_of_2(math.isqrt(rows.length // (k * element_cost)))
        group_size = min(max(balanced_size, 2), max_group_size)
        if group_size < 2 or rows.length < k * group_size:
            return None
        group_sizes.append(group_size)
        rows = rows.reduce_groups(group_size)
    return TopPlan(tuple(group_sizes))


def _choose_planes_plan(rows: Rows, config: TritonConfig) -> PlanesPlan:
    row_count = rows.count_adjacent(config.select_plane_segment_bytes)
    store_tile = Tile(row_count, config.select_store_threads // row_count, 1)
    word_count = round_up_to_power_of_2(ceil_div(rows.length, WORD_BITS))
    words = config.select_search_words
    lanes = max(word_count // words, store_tile.lanes)
    if lanes * row_count <= config.select_search_threads:
        return PlanesPlan(store_tile, Tile(row_count, lanes, ceil_div(word_count, lanes)))
    return PlanesPlan(store_tile, store_tile._replace(words=config.select_split_words))


def choose_plan(spec: SelectSpec, config: TritonConfig) -> SelectPlan | None:
    """Return the plan for `spec`, or None if a full sort is about as fast."""
    rows, k = get_rows(spec), get_rank_bound(spec)
    rank_count = spec.results[0].shape[spec.dim]
    if not rank_count or k < 1 or len(rows.batch_sizes) > MAX_BATCH_AXES:
        return None
    is_resident = rows.length <= get_max_resident_length(rows, config)
    is_small = k <= min(config.select_max_k, max(config.select_max_sorted_length, rows.length // 4))
    # Sorting `k` elements costs less than a search for each of several ranks.
    is_dense = rank_count > max(config.select_max_searches, k // 4)
    prefers_top = is_dense or not is_resident or rank_count > config.select_max_ranks
    if is_small and prefers_top and (plan := _choose_top_plan(rows, k, config)):
        return plan
    if rank_count > config.select_max_ranks:
        return None
    if is_resident:
        return RegisterPlan(choose_resident_tile(rows, config))
    return _choose_planes_plan(rows, config)
