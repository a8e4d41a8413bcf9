"""Picks the loop nest for a layout, by a count of the vector instructions that each would take."""

from collections.abc import Sequence
from typing import NamedTuple

from ....meta import TensorMeta
from ..layout import Axis, Layout, ceil_div
from . import band, build, turning
from .access import KNOWN_STEPS, Array
from .nest import SHORT_LEAF_VECTORS, Nest

_INNER_LEAF_VECTORS = 128
_MOST_SLOTS = 64
_TILE_ROWS = 4096
_TILE_STATE_PARTS = 5 * 2048  # so that the states of a tile fit the cache, and the stack
_TURN_COST = 4
_FAR_TURN_COST = 16  # rows longer than a span are so many streams, which memory serves slowly
_FEW_ROWS = 64
_NARROW, _NARROW_LEAF = 512, 32  # few rows side by side leave room in L1 for longer leaves


class Needs(NamedTuple):
    """What a kernel's arithmetic asks of each nest. Costs are in instructions."""

    inner_cost: int  # for each vector of elements
    outer_cost: int
    row_cost: int  # for each row in the inner nest, which must reduce across lanes
    outer_registers: int  # of one value in a slot, to hide latency
    outer_leaf: int
    state_parts: int
    band_cost: int | None = None  # for each row in the banded nest, if it can use that


def _lanes(size: int, widest: int) -> int:
    return min(widest, 1 << size.bit_length() - 1)


def _arrays(layout: Layout, tensors: Sequence[TensorMeta], is_inner: bool) -> tuple[Array, ...]:
    across, along = layout.kept[-1], layout.reduced[-1]
    has_squares = min(across.size, along.size) >= turning.SHORTEST_SIDE
    arrays = []
    for index, x in enumerate(tensors):
        is_per_row = not any(axis.strides[index] for axis in layout.reduced)
        repeats = [axis.size > 1 and not axis.strides[index] for axis in layout.kept]
        step = (along if is_inner and not is_per_row else across).strides[index]
        is_virtual = x.device.type == "meta"
        is_known = abs(step) <= 1 if is_virtual else step in KNOWN_STEPS
        turns = step == along.size > 1 if is_known else has_squares
        turn = along.strides[index]
        turn *= turns and abs(turn) == 1 and not (is_inner or is_virtual)
        step = step if is_known else None
        sharing = is_per_row, any(repeats), repeats[-1]
        arrays.append(Array(index, x.dtype, step, is_virtual, *sharing, turn))
    return tuple(arrays)


def _access_cost(array: Array, axis: Axis, lanes: int, length: int) -> float:
    if array.turn and length > turning.LONGEST_SPAN and not array.is_shared:
        return _FAR_TURN_COST
    if array.turn:
        return min(array.step or _TURN_COST, _TURN_COST)
    if array.step is not None:
        return max(1, array.step)
    return lanes * (1 + min(abs(axis.strides[array.index]), 64) / 32)  # far strides miss the cache


def _is_banded(layout: Layout, needs: Needs) -> bool:
    """Whether the inner nest would take these rows in bands."""
    across, along = layout.kept[-1].size, layout.reduced[-1].size
    lanes = build.toolchain().vector_bytes // 4
    is_short = lanes <= along <= band.LONGEST_ROW_VECTORS * lanes and len(layout.reduced) == 1
    return needs.band_cost is not None and is_short and across >= lanes


def _cost(layout: Layout, tensors: Sequence[TensorMeta], needs: Needs, is_inner: bool) -> float:
    """Instructions for each element."""
    along = layout.reduced[-1]
    axis = along if is_inner else layout.kept[-1]
    lanes = _lanes(axis.size, build.toolchain().vector_bytes // 4)
    arrays = _arrays(layout, tensors, is_inner)
    moved = [x for x in arrays if along.strides[x.index] and not x.is_virtual]
    vector = needs.inner_cost if is_inner else needs.outer_cost
    vector += sum(_access_cost(array, axis, lanes, along.size) for array in moved)
    is_banded = is_inner and _is_banded(layout, needs)
    row = needs.band_cost if needs.band_cost and is_banded else needs.row_cost
    cost = (vector * ceil_div(axis.size, lanes) + row * is_inner) / axis.size
    if is_banded:
        across = layout.kept[-1].size
        cost *= ceil_div(across, lanes) * lanes / across
    return cost


def arranged(layout: Layout, tensors: Sequence[TensorMeta], needs: Needs) -> Layout:
    """`layout`, with its last two kept axes swapped if bands fit the other one better."""
    if len(layout.kept) < 2 or layout.kept[-1].size > _FEW_ROWS:
        return layout
    *others, many, few = layout.kept
    swapped = Layout((*others, few, many), layout.reduced, few.size)
    now = min(_cost(layout, tensors, needs, is_inner) for is_inner in (True, False))
    is_better = _is_banded(swapped, needs) and _cost(swapped, tensors, needs, True) < now
    return swapped if is_better else layout


def choose_nest(layout: Layout, tensors: Sequence[TensorMeta], needs: Needs) -> Nest:
    is_inner = _cost(layout, tensors, needs, True) <= _cost(layout, tensors, needs, False)
    is_banded = is_inner and _is_banded(layout, needs)
    arrays = _arrays(layout, tensors, is_inner)
    across, along = layout.kept[-1].size, layout.reduced[-1].size
    register_bytes = build.toolchain().vector_bytes
    native = widest = register_bytes // 4
    if is_inner:
        lanes = _lanes(along, native)
        is_short = along <= SHORT_LEAF_VECTORS * lanes
        longest = band.LONGEST_ROW_VECTORS if is_banded else _INNER_LEAF_VECTORS
        leaf = lanes * (SHORT_LEAF_VECTORS if is_short and not is_banded else longest)
    elif any(array.turn for array in arrays):
        side = min(across, along) if along >= turning.SHORTEST_SIDE else across
        lanes, leaf = _lanes(side, native), turning.LONGEST_SPAN
    else:
        if all(array.step in (0, 1) for array in arrays if not array.is_virtual):
            widest *= needs.outer_registers
        # The last slot overlaps the one before, which wastes up to a slot.
        narrowest = register_bytes // max(4, arrays[0].dtype.itemsize)
        while widest > narrowest and across < 4 * widest and 0 < across % widest <= widest // 2:
            widest //= 2
        lanes = _lanes(across, widest)
        leaf = _NARROW_LEAF if across <= _NARROW else needs.outer_leaf
    ranks = len(layout.kept), len(layout.reduced)
    rows = min(_TILE_ROWS, _TILE_STATE_PARTS // needs.state_parts)
    slots = max(1, min(_MOST_SLOTS, rows // lanes))
    return Nest(is_inner, is_banded, lanes, leaf, slots, register_bytes, *ranks, arrays)
