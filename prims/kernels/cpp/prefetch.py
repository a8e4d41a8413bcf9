"""Asks for the data after a leaf, in memory order, with each pass over the leaf taking its share.

The hardware would leave memory idle during later passes, and follows the outer nest's rows poorly.
"""

from .access import Array
from .nest import Nest

_LINE_BYTES = 64
_AHEAD, _WRITE_AHEAD = 4096, 1024  # elements


def statements(nest: Nest, array: Array, lanes: int, number: int, passes: int) -> list[str]:
    """For one trip, of `lanes` lanes, of the loop of pass `number`."""
    i, step, lanes = array.index, array.step or 0, lanes // nest.group_rows
    if array.turn:  # a later slot, as if its rows were adjacent
        if number < passes - 1:
            return []
        first, count = f"p{i} + SLOT_ROWS * (lane_stride{i} + i - lo) + lo + 1024", lanes
    elif array.is_virtual or array.is_shared or step <= 0:
        return []
    elif nest.is_inner:
        share = f"u64({number} * (hi - lo) + i - lo) / {passes}"
        ahead = f"SLOT_ROWS * slot_stride{i} + 1024" if nest.is_banded else _AHEAD * step
        first, count = f"p{i} + {ahead} + (lo + {share}) * {step}", lanes * step // passes
    else:
        share = f"u64(({passes} * slot + {number}) * LEAF + i - lo) * {lanes} / {passes}"
        first = f"base{i} + next_leaf(tile, hi, {share}, row_stride{i}, {step})"
        count = lanes * step // passes
    return _prefetches(nest, array, first, count, writes=False)


def for_writing(nest: Nest, array: Array, lanes: int) -> list[str]:
    """A store that misses the cache holds up those behind it."""
    if array.is_streamed or not (nest.is_inner and array.step == 1):
        return []
    ahead = f"SLOT_ROWS * slot_stride{array.index}" if nest.is_banded else _WRITE_AHEAD
    first = f"p{array.index} + i + {ahead}"
    return _prefetches(nest, array, first, lanes // nest.group_rows, writes=True)


def _prefetches(nest: Nest, array: Array, first: str, count: int, *, writes: bool) -> list[str]:
    return [
        f"__builtin_prefetch({first} + {row} * slot_stride{array.index} + {offset}, {writes:d});"
        for row in range(nest.group_rows)
        for offset in range(0, count, _LINE_BYTES // array.dtype.itemsize)
    ]


HELPERS = """
// The offset of element `index` of the outer nest's tile, counted row by row from row `hi`.
INLINE i64 next_leaf(const Tile& tile, i64 hi, u64 index, i64 row_stride, i64 step) {
  const u64 width = tile.slots * SLOT_ROWS, row = index * ((u64(1) << 32) / width + 1) >> 32;
  return (hi + row) * row_stride + (tile.first_row + index - row * width) * step;
}
"""
