"""Triton kernels for ranks under a small bound `k`, as in a top-k.

Split a row into contiguous groups. The `k` groups whose first element in sorted order comes first
contain the row's first `k` elements. So a long row is reduced to one element per group, `k` of
those are selected, and only their groups are loaded again.
"""

# Triton reads annotations as kernel types, and evaluates the bodies by its own rules.
# ruff: noqa: ANN001, ANN201, SIM108
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
# pyright: reportGeneralTypeIssues=false

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .select_planes import (
    cast_to_bits,
    check_rank,
    get_bit_offset,
    get_lane_and_row,
    get_row_offset,
    get_vector_offsets,
    get_word_starts,
    load_flat,
    load_key_planes,
    load_row_planes,
    load_vectors,
    select_in_planes,
    store_flat,
    store_selected,
    sum_earlier_lanes,
)


@triton.jit
def take_greater(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def take_lesser(a, b):
    return tl.minimum(a, b)  # NaN only if both are


@triton.jit
def reduce_to_first(x, axis: tl.constexpr, DESCENDING: tl.constexpr):
    if DESCENDING:
        first = tl.reduce(x, axis, take_greater)
    else:
        first = tl.reduce(x, axis, take_lesser)
    return first


@triton.jit
def reduce_groups(
    x_ptr, row_count, length, size0, size1, x_stride, x_stride0, x_stride1, x_stride2,
    groups_ptr, group_stride, group_row_stride,
    AXES: tl.constexpr, IS_CONTIGUOUS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
    THREADS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, VECTOR: tl.constexpr,
    DESCENDING: tl.constexpr,
):  # fmt: skip
    """Store the first element in sorted order of each of GROUPS groups of ROWS rows."""
    PARALLEL_GROUPS: tl.constexpr = THREADS // (LANES * ROWS)
    tile_count = tl.cdiv(row_count, ROWS)
    tile, split = tl.program_id(0) % tile_count, (tl.program_id(0) // tile_count).to(tl.int64)
    lane, slot = get_lane_and_row(THREADS, LANES, ROWS)
    row = tl.minimum(tile * ROWS + slot % ROWS, row_count - 1)
    stride, start = 1 if IS_CONTIGUOUS else x_stride, split * (GROUPS * GROUP_SIZE)
    x_ptr += get_row_offset(row, (size0, size1), (x_stride0, x_stride1, x_stride2), AXES)
    length = tl.minimum(length - start, GROUPS * GROUP_SIZE).to(tl.int32)
    group = tl.arange(0, GROUPS // PARALLEL_GROUPS)[:, None] * PARALLEL_GROUPS + slot // ROWS
    offsets = tl.arange(0, GROUP_SIZE // (LANES * VECTOR))[:, None, None] * (LANES * VECTOR)
    # The last vector stands in for those past the end: a duplicate changes no extreme.
    positions = tl.minimum(group * GROUP_SIZE + lane * VECTOR + offsets, length - VECTOR)
    x_ptr += start * stride
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    if dtype == tl.int1:
        x_ptr, groups_ptr = cast_to_bits(x_ptr), cast_to_bits(groups_ptr)
    x = load_vectors(x_ptr + positions.to(tl.int64) * stride, positions >= 0, VECTOR)
    if dtype.is_floating() and dtype.primitive_bitwidth < 32:
        x = x.to(tl.float32)
    first = reduce_to_first(x, 0, DESCENDING).reshape(GROUPS, LANES, ROWS)
    first = reduce_to_first(first, 1, DESCENDING)
    group = tl.arange(0, GROUPS)[:, None]
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    groups_ptr += row * group_row_stride + (split * GROUPS + group) * group_stride
    store_flat(groups_ptr, first, (group * GROUP_SIZE < length) & (row < row_count))


@triton.jit
def load_keys(pointers, mask, DESCENDING: tl.constexpr):
    """Return signed integers that ascend in sorted order. Where `mask` is false, the greatest."""
    dtype: tl.constexpr = pointers.dtype.element_ty
    bits = tl.load(cast_to_bits(pointers), mask)
    width: tl.constexpr = bits.dtype.primitive_bitwidth
    if width == 64:
        keys = bits.to(tl.int64)
    else:
        keys = bits.to(tl.int32) << (32 - width)
    key_width: tl.constexpr = keys.dtype.primitive_bitwidth
    greatest: tl.constexpr = (1 << (key_width - 1)) - 1
    if dtype.is_floating():
        infinity: tl.constexpr = greatest + 1 - (1 << (dtype.fp_mantissa_width + key_width - width))
        magnitude = keys & greatest
        keys = tl.where(magnitude > infinity, greatest, tl.where(keys < 0, -magnitude, magnitude))
    elif not dtype.is_int_signed():
        keys ^= -greatest - 1
    return tl.where(mask, ~keys if DESCENDING else keys, greatest)


@triton.jit
def exchange_slots(x, DISTANCE: tl.constexpr):
    """Return `x[:, slot ^ DISTANCE]`. `tl.gather` is quadratic in the slots of a thread."""
    pairs = x.reshape(x.numel // (2 * DISTANCE), 2, DISTANCE)
    return (pairs ^ tl.xor_sum(pairs, 1, keep_dims=True)).reshape(x.shape)


@triton.jit
def sort_positions(keys, positions):
    """Return `positions` ordered by (key, position) along dim 1, by a bitonic network."""
    slot, run_length = tl.arange(0, keys.shape[1])[None, :], 2
    while run_length <= keys.shape[1]:
        is_ascending = (slot & run_length) == 0
        for bit in tl.static_range(15, -1, -1):
            if 1 << bit < keys.shape[1]:  # noqa: SIM102 - only this condition is constant
                if run_length > 1 << bit:
                    other_keys = exchange_slots(keys, 1 << bit)
                    other_positions = exchange_slots(positions, 1 << bit)
                    is_tie = other_keys == keys
                    precedes = tl.where(is_tie, other_positions < positions, other_keys < keys)
                    is_swapped = precedes == (is_ascending == ((slot & (1 << bit)) == 0))
                    keys = tl.where(is_swapped, other_keys, keys)
                    positions = tl.where(is_swapped, other_positions, positions)
        run_length *= 2
    return positions


@triton.jit
def store_positions(
    positions_ptr, selected, word_starts, LANES: tl.constexpr, LANE_STEP: tl.constexpr,
    VECTOR: tl.constexpr,
):  # fmt: skip
    """Store the positions of each row's `selected` bits consecutively, in an unspecified order."""
    counts = libdevice.popc(selected)
    slot = sum_earlier_lanes(tl.sum(counts, 0), LANES, LANE_STEP) + tl.cumsum(counts, 0) - counts
    for step in range(tl.max(tl.max(counts, 0), 0)):
        lowest_bit = libdevice.popc(~selected & (selected - 1))
        positions = word_starts + get_bit_offset(lowest_bit, LANES, VECTOR)
        store_flat(positions_ptr + (slot + step), positions, selected != 0)
        selected &= selected - 1


@triton.jit
def get_indices(positions, parents_ptr, mask, GROUP_SIZE: tl.constexpr):
    """Map positions in the concatenation of a row's selected groups to indices in the row."""
    if GROUP_SIZE == 1:
        indices = positions
    else:
        parents = load_flat(parents_ptr + positions // GROUP_SIZE, mask)
        indices = parents * GROUP_SIZE + positions % GROUP_SIZE
    return indices.to(tl.int64)


@triton.jit
def select_top(
    x_ptr, row_count, length, size0, size1, x_stride, x_stride0, x_stride1, x_stride2,
    ranks_ptr, rank_count, rank_bound, rank_stride, rank_stride0, rank_stride1, rank_stride2,
    values_ptr, indices_ptr, result_stride, result_stride0, result_stride1, result_stride2,
    parents_ptr, positions_ptr,
    AXES: tl.constexpr, IS_CONTIGUOUS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
    LANE_STEP: tl.constexpr, WORDS: tl.constexpr, VECTOR: tl.constexpr, DESCENDING: tl.constexpr,
    SLOTS: tl.constexpr, GROUP_SIZE: tl.constexpr, IS_FINAL: tl.constexpr,
):  # fmt: skip
    """Select the first `rank_bound` elements of each row, or of its groups that `parents` lists.

    If IS_FINAL, store the results at `ranks`. Otherwise store the ascending indices as
    [row, rank_bound], which are the `parents` of the next launch.
    """
    first_row = tl.program_id(0).to(row_count.dtype) * ROWS
    lane, tile_row = get_lane_and_row(ROWS * LANES, LANES, LANE_STEP)
    row = tl.minimum(first_row + tile_row, row_count - 1)
    sizes, stride = (size0, size1), 1 if IS_CONTIGUOUS else x_stride
    x_strides = (x_stride0, x_stride1, x_stride2)
    row_ptr = x_ptr + get_row_offset(row, sizes, x_strides, AXES)
    word_starts = get_word_starts(lane, WORDS, LANES, LANES, VECTOR)
    if GROUP_SIZE == 1:
        planes = load_row_planes(row_ptr, stride, word_starts, length, LANES, VECTOR, DESCENDING)
    else:
        row_parents = parents_ptr + row.to(tl.int64) * rank_bound
        last_size = length - tl.load(row_parents + (rank_bound - 1)) * GROUP_SIZE
        length = (rank_bound - 1) * GROUP_SIZE + tl.minimum(last_size, GROUP_SIZE).to(tl.int32)
        positions = word_starts + get_vector_offsets(LANES, VECTOR)
        pointers = (
            row_ptr + get_indices(positions, row_parents, positions < length, GROUP_SIZE) * stride
        )
        planes = load_key_planes(pointers, positions < length, VECTOR, DESCENDING)
    last_rank = tl.zeros_like(lane) + (rank_bound - 1)
    selected = select_in_planes(planes, word_starts, length, last_rank, LANES, LANE_STEP, VECTOR)[1]
    positions_ptr += first_row.to(tl.int64) * SLOTS
    store_positions(
        positions_ptr + tile_row * SLOTS, selected, word_starts, LANES, LANE_STEP, VECTOR
    )
    tl.debug_barrier()

    # From here on, tensors are [row, slot].
    tile_row, slot = tl.arange(0, ROWS)[:, None], tl.arange(0, SLOTS)[None, :]
    row, is_used = tl.minimum(first_row + tile_row, row_count - 1), slot < rank_bound
    positions = tl.load(positions_ptr + tile_row * SLOTS + slot, is_used, 2**31 - 1)
    row_parents = parents_ptr + row.to(tl.int64) * rank_bound
    if IS_FINAL:
        row_ptr = x_ptr + get_row_offset(row, sizes, x_strides, AXES)
        indices = get_indices(positions, row_parents, is_used, GROUP_SIZE)
        positions = sort_positions(
            load_keys(row_ptr + indices * stride, is_used, DESCENDING), positions
        )
        ranks_ptr += get_row_offset(row, sizes, (rank_stride0, rank_stride1, rank_stride2), AXES)
        result = get_row_offset(row, sizes, (result_stride0, result_stride1, result_stride2), AXES)
        for start in range(0, rank_count, SLOTS):
            rank_index = tl.minimum(start + slot, rank_count - 1).to(tl.int64)
            ranks = check_rank(tl.load(ranks_ptr + rank_index * rank_stride), rank_bound).to(
                tl.int32
            )
            is_stored = start + slot < rank_count
            indices = get_indices(
                tl.gather(positions, ranks, 1), row_parents, is_stored, GROUP_SIZE
            )
            offsets = result + rank_index * result_stride
            store_selected(row_ptr, stride, indices, values_ptr, indices_ptr, offsets, is_stored)
    else:
        positions = sort_positions(tl.zeros_like(positions), positions)
        indices = get_indices(positions, row_parents, is_used, GROUP_SIZE)
        tl.store(indices_ptr + row.to(tl.int64) * rank_bound + slot, indices, is_used)
