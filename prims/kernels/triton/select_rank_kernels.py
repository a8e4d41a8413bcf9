"""Triton kernels that select a few arbitrary ranks of each row.

Rows past the last are clamped to it, so their threads store the same results again.

A row that exceeds the registers is first stored as bit planes, laid out as
[row tile, plane, word, row of the tile]. Later kernels load only the words that still have ties.
A query is one rank of one row tile.
"""

# Triton reads annotations as kernel types, and evaluates the bodies by its own rules.
# ruff: noqa: ANN001, ANN201
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
# pyright: reportGeneralTypeIssues=false

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .select_planes import (
    check_rank,
    get_lane_and_row,
    get_row_offset,
    get_word_starts,
    load_flat,
    load_row_planes,
    mask_valid_bits,
    narrow_by_plane,
    narrow_by_position,
    select_in_planes,
    store_flat,
    store_selected,
    sum_lanes,
)


@triton.jit
def select_ranks_in_registers(
    x_ptr, row_count, length, size0, size1, x_stride, x_stride0, x_stride1, x_stride2,
    ranks_ptr, rank_count, rank_bound, rank_stride, rank_stride0, rank_stride1, rank_stride2,
    values_ptr, indices_ptr, result_stride, result_stride0, result_stride1, result_stride2,
    AXES: tl.constexpr, IS_CONTIGUOUS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
    LANE_STEP: tl.constexpr, WORDS: tl.constexpr, VECTOR: tl.constexpr, DESCENDING: tl.constexpr,
):  # fmt: skip
    lane, row = get_lane_and_row(ROWS * LANES, LANES, LANE_STEP)
    row = tl.minimum(tl.program_id(0).to(row_count.dtype) * ROWS + row, row_count - 1)
    sizes, stride = (size0, size1), 1 if IS_CONTIGUOUS else x_stride
    x_ptr += get_row_offset(row, sizes, (x_stride0, x_stride1, x_stride2), AXES)
    ranks_ptr += get_row_offset(row, sizes, (rank_stride0, rank_stride1, rank_stride2), AXES)
    result = get_row_offset(row, sizes, (result_stride0, result_stride1, result_stride2), AXES)
    word_starts = get_word_starts(lane, WORDS, LANES, LANES, VECTOR)
    next_rank = tl.load(ranks_ptr)
    planes = load_row_planes(x_ptr, stride, word_starts, length, LANES, VECTOR, DESCENDING)
    for next_index in range(1, rank_count + 1):
        rank = check_rank(next_rank, rank_bound).to(tl.int32)
        ranks_ptr += tl.where(next_index < rank_count, rank_stride, 0)
        next_rank = tl.load(ranks_ptr)
        index = select_in_planes(planes, word_starts, length, rank, LANES, LANE_STEP, VECTOR)[0]
        store_selected(x_ptr, stride, index, values_ptr, indices_ptr, result, lane == 0)
        result += result_stride


@triton.jit
def store_planes(
    x_ptr, row_count, length, size0, size1, x_stride, x_stride0, x_stride1, x_stride2,
    planes_ptr, plane_size,
    AXES: tl.constexpr, IS_CONTIGUOUS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, DESCENDING: tl.constexpr,
):  # fmt: skip
    tile_count = tl.cdiv(row_count, ROWS)
    tile, split = tl.program_id(0) % tile_count, (tl.program_id(0) // tile_count).to(tl.int64)
    lane, row = get_lane_and_row(ROWS * LANES, LANES, ROWS)
    row = tl.minimum(tile * ROWS + row, row_count - 1)
    stride, start = 1 if IS_CONTIGUOUS else x_stride, split * (32 * LANES)
    x_ptr += get_row_offset(row, (size0, size1), (x_stride0, x_stride1, x_stride2), AXES)
    length = tl.minimum(length - start, 32 * LANES).to(tl.int32)
    word_starts = get_word_starts(lane, 1, LANES, LANES, VECTOR)
    x_ptr += start * stride
    planes = load_row_planes(x_ptr, stride, word_starts, length, LANES, VECTOR, DESCENDING)
    planes_ptr += tile.to(tl.int64) * len(planes) * plane_size + split * (ROWS * LANES)
    planes_ptr += tl.arange(0, ROWS * LANES)
    for bit in tl.static_range(len(planes)):
        tl.store(planes_ptr, planes[bit].reshape(ROWS * LANES))
        planes_ptr += plane_size


@triton.jit
def get_word_offsets(split, WORDS: tl.constexpr, THREADS: tl.constexpr):
    """Return the offsets within a plane of the words of `split`."""
    words = tl.arange(0, WORDS)[:, None] * THREADS + tl.arange(0, THREADS)[None, :]
    return split.to(tl.int64) * (WORDS * THREADS) + words


@triton.jit
def find_digit(totals_ptr, rank, ROWS: tl.constexpr, DIGIT_BITS: tl.constexpr):
    """Return the digit that has `rank` in a histogram, and the rank among the digit's ties."""
    counts = load_flat(totals_ptr[None, :] + tl.arange(0, 1 << DIGIT_BITS)[:, None] * ROWS, True)
    precedes = tl.cumsum(counts, 0) <= rank[None, :]
    return tl.sum(precedes.to(tl.int32), 0), rank - tl.sum(tl.where(precedes, counts, 0), 0)


@triton.jit
def match_digit(ties, digit, planes_ptr, plane_size, is_loaded, DIGIT_BITS: tl.constexpr):
    """Return the `ties` that have `digit` in the DIGIT_BITS planes from `planes_ptr`."""
    for bit in tl.static_range(DIGIT_BITS):
        plane = load_flat(planes_ptr, is_loaded)
        ties &= plane ^ (((digit >> (DIGIT_BITS - 1 - bit)) & 1) - 1)
        planes_ptr += plane_size
    return ties


@triton.jit
def count_digits(
    ranks_ptr, rank_count, rank_bound, rank_stride, rank_stride0, rank_stride1, rank_stride2,
    row_count, length, size0, size1, planes_ptr, plane_size,
    ties_ptr, totals_ptr, counts_ptr, split_count, digit_index,
    AXES: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, WORDS: tl.constexpr,
    INTERLEAVE: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, DIGIT_BITS: tl.constexpr,
):  # fmt: skip
    """Narrow one split's ties by the previous digit, and count its values of digit `digit_index`.

    `totals` is [query, digit, value, row], and one more value has the rank among the digit's ties.
    `counts` is [query, split, value, row]. The atomics add integers, so their order is irrelevant.
    """
    VALUES: tl.constexpr = 1 << DIGIT_BITS
    rank_index, program = tl.program_id(0) % rank_count, tl.program_id(0) // rank_count
    tile, split = program // split_count, (program % split_count).to(tl.int64)
    query = tile.to(tl.int64) * rank_count + rank_index
    lane, tile_row = get_lane_and_row(ROWS * LANES, LANES, ROWS)
    words = get_word_offsets(split, WORDS, ROWS * LANES)
    planes_ptr += (tile.to(tl.int64) * WIDTH + digit_index * DIGIT_BITS) * plane_size + words
    ties_ptr += query * split_count * (WORDS * ROWS * LANES) + words
    totals_ptr += (query * (WIDTH // DIGIT_BITS) + digit_index) * ((VALUES + 1) * ROWS) + tile_row
    if digit_index == 0:
        row = tl.minimum(tile.to(row_count.dtype) * ROWS + tile_row, row_count - 1)
        strides = (rank_stride0, rank_stride1, rank_stride2)
        offset = get_row_offset(row, (size0, size1), strides, AXES)
        offset += rank_index.to(tl.int64) * rank_stride
        rank = check_rank(tl.load(ranks_ptr + offset), rank_bound)
        word_starts = get_word_starts(lane, WORDS, LANES, INTERLEAVE, VECTOR)
        split_length = tl.minimum(length - split * (32 * WORDS * LANES), 32 * WORDS * LANES)
        ties = mask_valid_bits(word_starts, split_length.to(tl.int32), INTERLEAVE, VECTOR)
    else:
        previous_totals = totals_ptr - (VALUES + 1) * ROWS
        digit, rank = find_digit(previous_totals, tl.load(totals_ptr - ROWS), ROWS, DIGIT_BITS)
        ties = load_flat(ties_ptr, True)
        previous_planes = planes_ptr - DIGIT_BITS * plane_size.to(tl.int64)
        ties = match_digit(ties, digit[None, :], previous_planes, plane_size, ties != 0, DIGIT_BITS)
    store_flat(ties_ptr, ties, True)
    tl.store(totals_ptr + VALUES * ROWS, rank, lane + split == 0)
    values = tl.arange(0, VALUES)[:, None]
    matches = match_digit(ties, values[:, :, None], planes_ptr, plane_size, ties != 0, DIGIT_BITS)
    counts = sum_lanes(tl.sum(libdevice.popc(matches), 1), LANES, ROWS)
    is_first = (lane == 0)[None, :]
    totals_ptr = totals_ptr[None, :] + values * ROWS
    tl.atomic_add(totals_ptr, counts.to(tl.int64), is_first & (counts > 0), "relaxed")
    counts_ptr += (query * split_count + split) * (VALUES * ROWS) + tile_row
    store_flat(counts_ptr[None, :] + values * ROWS, counts, is_first)


@triton.jit
def find_split(
    counts_ptr, rank, lane, split_count, count_stride, LANES: tl.constexpr, ROWS: tl.constexpr
):
    """Return the split that has the tie at `rank`, and the rank among that split's ties."""
    split, earlier, total = tl.zeros_like(lane), tl.zeros_like(rank), tl.zeros_like(rank)
    for start in range(0, split_count, LANES):
        is_valid = start + lane < split_count
        counts = tl.load(counts_ptr + (start + lane).to(tl.int64) * count_stride, is_valid, 0)
        through = tl.cumsum(counts.reshape(LANES, ROWS), 0).reshape(counts.shape)
        precedes = total + through <= rank
        split += precedes.to(tl.int32)
        earlier += tl.where(precedes, counts, 0)
        total += sum_lanes(counts, LANES, ROWS)
    return sum_lanes(split, LANES, ROWS), rank - sum_lanes(earlier, LANES, ROWS)


@triton.jit
def select_rank_from_planes(
    x_ptr, row_count, length, size0, size1, x_stride, x_stride0, x_stride1, x_stride2,
    ranks_ptr, rank_count, rank_bound, rank_stride, rank_stride0, rank_stride1, rank_stride2,
    values_ptr, indices_ptr, result_stride, result_stride0, result_stride1, result_stride2,
    planes_ptr, plane_size, ties_ptr, totals_ptr, counts_ptr, split_count,
    AXES: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, WORDS: tl.constexpr,
    INTERLEAVE: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, DIGIT_BITS: tl.constexpr,
):  # fmt: skip
    """Answer one query. Unless DIGIT_BITS is 0, `count_digits` has already run on every digit."""
    tile, rank_index = tl.program_id(0) // rank_count, (tl.program_id(0) % rank_count).to(tl.int64)
    lane, tile_row = get_lane_and_row(ROWS * LANES, LANES, ROWS)
    row = tl.minimum(tile.to(row_count.dtype) * ROWS + tile_row, row_count - 1)
    sizes = (size0, size1)
    word_starts = get_word_starts(lane, WORDS, LANES, INTERLEAVE, VECTOR)
    planes_ptr += tile.to(tl.int64) * WIDTH * plane_size
    if DIGIT_BITS == 0:
        ranks_ptr += get_row_offset(row, sizes, (rank_stride0, rank_stride1, rank_stride2), AXES)
        rank = check_rank(tl.load(ranks_ptr + rank_index * rank_stride), rank_bound).to(tl.int32)
        split = tl.zeros([], tl.int32)
        words = get_word_offsets(split, WORDS, ROWS * LANES)
        ties = mask_valid_bits(word_starts, length, INTERLEAVE, VECTOR)
        for _ in range(WIDTH):
            plane = load_flat(planes_ptr + words, ties != 0)
            search = narrow_by_plane((ties, ties, rank), plane, LANES, ROWS)[0]
            ties, rank = search[0], search[2]
            planes_ptr += plane_size
    else:
        VALUES: tl.constexpr = 1 << DIGIT_BITS
        query = tl.program_id(0).to(tl.int64)
        totals_ptr += ((query + 1) * (WIDTH // DIGIT_BITS) - 1) * ((VALUES + 1) * ROWS) + tile_row
        digit, rank = find_digit(totals_ptr, tl.load(totals_ptr + VALUES * ROWS), ROWS, DIGIT_BITS)
        counts_ptr += (query * split_count * VALUES + digit) * ROWS + tile_row
        split, rank = find_split(counts_ptr, rank, lane, split_count, VALUES * ROWS, LANES, ROWS)
        words = get_word_offsets(split[None, :], WORDS, ROWS * LANES)
        ties = load_flat(ties_ptr + query * split_count * (WORDS * ROWS * LANES) + words, True)
        planes_ptr += (WIDTH - DIGIT_BITS) * plane_size.to(tl.int64) + words
        ties = match_digit(ties, digit[None, :], planes_ptr, plane_size, ties != 0, DIGIT_BITS)
    search = (ties, ties, rank.to(tl.int32))
    position = narrow_by_position(search, word_starts, LANES, ROWS, INTERLEAVE, VECTOR)[0]
    index = split.to(tl.int64) * (32 * WORDS * LANES) + position
    x_ptr += get_row_offset(row, sizes, (x_stride0, x_stride1, x_stride2), AXES)
    result = get_row_offset(row, sizes, (result_stride0, result_stride1, result_stride2), AXES)
    result += rank_index * result_stride
    store_selected(x_ptr, x_stride, index, values_ptr, indices_ptr, result, lane == 0)
