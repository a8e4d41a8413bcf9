"""Bit-sliced radix selection: the `@triton.jit` helpers of the `kth` kernels.

A thread transposes 32 elements into one word per key bit, a bit plane. One `popc` then counts 32
elements, so a rank costs a few instructions per element, whatever the values are.

The last dim of every tensor is the thread, which is also Triton's default layout, so only the
reductions move data between threads. A row is spread over LANES threads that are LANE_STEP apart;
the threads between them have adjacent rows. A word's elements are vectors of VECTOR elements,
LANES vectors apart, so that loads coalesce. A position is an index within the program's tile.
"""

# Triton reads annotations as kernel types, and evaluates the bodies by its own rules.
# ruff: noqa: ANN001, ANN201
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
# pyright: reportGeneralTypeIssues=false, reportAssignmentType=false

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def get_lane_and_row(THREADS: tl.constexpr, LANES: tl.constexpr, LANE_STEP: tl.constexpr):
    """Return each thread's lane within its row, and its row within the tile."""
    thread = tl.arange(0, THREADS)
    row = thread // (LANES * LANE_STEP) * LANE_STEP + thread % LANE_STEP
    return thread // LANE_STEP % LANES, row


@triton.jit
def get_row_offset(row, sizes, strides, AXES: tl.constexpr):
    """`sizes` and `strides` describe the batch axes, innermost first."""
    offset = 0
    for axis in tl.static_range(AXES - 1):
        offset += (row % sizes[axis]).to(tl.int64) * strides[axis]
        row //= sizes[axis]
    return offset + row.to(tl.int64) * strides[AXES - 1]


@triton.jit
def sum_lanes(x, LANES: tl.constexpr, LANE_STEP: tl.constexpr):
    """Give each thread the sum of `x` over the lanes of its row."""
    if LANES > 1:
        lanes = x.reshape(x.numel // (LANES * LANE_STEP), LANES, LANE_STEP)
        x = tl.broadcast_to(tl.sum(lanes, 1, keep_dims=True), lanes.shape).reshape(x.shape)
    return x


@triton.jit
def sum_earlier_lanes(x, LANES: tl.constexpr, LANE_STEP: tl.constexpr):
    lanes = x.reshape(x.numel // (LANES * LANE_STEP), LANES, LANE_STEP)
    return tl.cumsum(lanes, 1).reshape(x.shape) - x


@triton.jit
def load_flat(pointers, mask):
    """A 1-D access keeps the thread dim on every version of Triton; an N-D access may not."""
    mask = (mask & tl.full(pointers.shape, 1, tl.int1)).reshape(pointers.numel)
    return tl.load(pointers.reshape(pointers.numel), mask).reshape(pointers.shape)


@triton.jit
def store_flat(pointers, values, mask):
    count: tl.constexpr = pointers.numel
    mask = (mask & tl.full(pointers.shape, 1, tl.int1)).reshape(count)
    tl.store(pointers.reshape(count), values.reshape(count), mask)


@triton.jit
def load_vectors(pointers, mask, VECTOR: tl.constexpr):
    """Load VECTOR elements at each of [count, words, threads] pointers, along the first dim."""
    if VECTOR == 1:
        elements = load_flat(pointers, mask)
    else:
        count: tl.constexpr = pointers.shape[0]
        words: tl.constexpr = pointers.shape[1]
        threads: tl.constexpr = pointers.shape[2]
        itemsize: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth // 8
        vectors = pointers.reshape(pointers.numel)[:, None] + tl.arange(0, VECTOR)[None, :]
        vectors = tl.multiple_of(vectors, [itemsize, itemsize * VECTOR])
        elements = tl.load(vectors, mask.reshape(mask.numel)[:, None])
        elements = elements.reshape(count, words * threads, VECTOR).permute(0, 2, 1)
        elements = elements.reshape(count * VECTOR, words, threads)
    return elements


@triton.jit
def cast_to_bits(pointer):
    """Return `pointer` as a pointer to unsigned integers of the same size."""
    width: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth
    if width == 64:
        bits = pointer.to(tl.pointer_type(tl.uint64))
    elif width == 32:
        bits = pointer.to(tl.pointer_type(tl.uint32))
    elif width == 16:
        bits = pointer.to(tl.pointer_type(tl.uint16))
    else:
        bits = pointer.to(tl.pointer_type(tl.uint8))
    return bits


@triton.jit
def get_word_starts(
    lane, WORDS: tl.constexpr, LANES: tl.constexpr, INTERLEAVE: tl.constexpr, VECTOR: tl.constexpr
):
    """Return the first position of each word, where INTERLEAVE lanes loaded the elements."""
    word = tl.arange(0, WORDS)[:, None] * LANES + lane[None, :]
    return word // INTERLEAVE * (32 * INTERLEAVE) + word % INTERLEAVE * VECTOR


@triton.jit
def get_bit_offset(bit, INTERLEAVE: tl.constexpr, VECTOR: tl.constexpr):
    """Return the position of a word's `bit`, relative to the word's start."""
    return bit // VECTOR * (INTERLEAVE * VECTOR) + bit % VECTOR


@triton.jit
def get_vector_offsets(LANES: tl.constexpr, VECTOR: tl.constexpr):
    return tl.arange(0, 32 // VECTOR)[:, None, None] * (LANES * VECTOR)


@triton.jit
def mask_valid_bits(word_starts, length, INTERLEAVE: tl.constexpr, VECTOR: tl.constexpr):
    """Return the bits whose position is under `length`, which is a multiple of VECTOR."""
    count = tl.cdiv(tl.maximum(length - word_starts, 0), INTERLEAVE * VECTOR) * VECTOR
    return tl.where(count >= 32, -1, ~(-1 << (count & 31)))


@triton.jit
def split_halves(x):
    halves = x.reshape(2, x.numel // 2).permute(1, 0)
    first, second = tl.split(halves)
    return first, second


@triton.jit
def merge_bits(a, b, mask):
    """Return `a & mask | b & ~mask` in one instruction that LLVM cannot rewrite.

    The SLP vectorizer of Triton 3.6 miscompiles the transposition in plain operators. In a search,
    LLVM would keep each plane's complement in a second register.
    """
    asm: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xE4;"
    return tl.inline_asm_elementwise(asm, "=r,r,r,r", [a, b, mask], tl.int32, True, 1)


@triton.jit
def transpose_bits(words, COUNT: tl.constexpr):
    """Transpose COUNT x COUNT bit blocks of COUNT stacked tensors. Return the top plane first."""
    if COUNT == 1:
        planes = (words,)
    else:
        shift: tl.constexpr = COUNT // 2
        first, second = split_halves(words)
        if shift >= 8:
            low = libdevice.byte_perm(first, second, 0x5410 if shift == 16 else 0x6240)
            high = libdevice.byte_perm(first, second, 0x7632 if shift == 16 else 0x7351)
        else:
            mask = tl.full(first.shape, 0xFFFFFFFF // ((1 << shift) + 1), tl.int32)
            low = merge_bits(first, second << shift, mask)
            high = merge_bits(first >> shift, second, mask)
        planes = transpose_bits(high, shift) + transpose_bits(low, shift)
    return planes


@triton.jit
def slice_bits(elements):
    """Return the bit planes of 32 stacked tensors of unsigned integers, as flat tensors."""
    width: tl.constexpr = elements.dtype.primitive_bitwidth
    elements = elements.reshape(elements.numel)
    words = elements.to(tl.int32)
    if width == 64:
        planes = transpose_bits((elements >> 32).to(tl.int32), 32) + transpose_bits(words, 32)
    else:
        for stage in tl.static_range(2):
            if width <= 16 >> stage:
                first, second = split_halves(words)
                words = libdevice.byte_perm(first, second, 0x6240 if stage else 0x5410)
        planes = transpose_bits(words, width)
    return planes


@triton.jit
def load_key_planes(pointers, mask, VECTOR: tl.constexpr, DESCENDING: tl.constexpr):
    """Return the [words, threads] bit planes of unsigned keys that ascend in sorted order.

    Both zeros have one key, and so have all NaNs.
    """
    dtype: tl.constexpr = pointers.dtype.element_ty
    planes = slice_bits(load_vectors(cast_to_bits(pointers), mask, VECTOR))
    width: tl.constexpr = len(planes)
    top, negative, nan = planes[0], 0, 0
    if dtype.is_floating():
        exponent_end: tl.constexpr = width - dtype.fp_mantissa_width
        nonzero, nan = 0, -1
        for bit in tl.static_range(exponent_end, width):
            nonzero |= planes[bit]
        nan = nonzero
        for bit in tl.static_range(1, exponent_end):
            nonzero |= planes[bit]
            nan &= planes[bit]
        negative = top & nonzero & ~nan
        top = ~negative
    elif dtype.is_int_signed():
        top = ~top
    keys = ()
    for bit in tl.static_range(width):
        key = top if bit == 0 else (planes[bit] ^ negative) | nan
        keys += ((~key if DESCENDING else key).reshape(pointers.shape[1], pointers.shape[2]),)
    return keys


@triton.jit
def load_row_planes(
    row_ptr, stride, word_starts, length, LANES: tl.constexpr, VECTOR: tl.constexpr,
    DESCENDING: tl.constexpr,
):  # fmt: skip
    offsets = get_vector_offsets(LANES, VECTOR)
    word_pointers = row_ptr[None, :] + word_starts.to(tl.int64) * stride
    pointers = word_pointers[None, :, :] + offsets.to(tl.int64) * stride
    mask = offsets < (length - word_starts)[None, :, :]
    return load_key_planes(pointers, mask, VECTOR, DESCENDING)


@triton.jit
def narrow_by_plane(search, plane, LANES: tl.constexpr, LANE_STEP: tl.constexpr):
    """One step of radix selection. Return the new `search`, and the selected element's bit.

    `search` has the elements that tie with the selected one so far, those that precede it, and its
    rank among the ties.
    """
    ties, preceding, rank = search
    empty = tl.zeros_like(ties)
    zeros = merge_bits(empty, ties, empty + plane)
    zero_count = sum_lanes(tl.sum(libdevice.popc(zeros), 0), LANES, LANE_STEP)
    is_set = rank >= zero_count
    set_mask = tl.broadcast_to(-is_set.to(tl.int32)[None, :], ties.shape)
    ties = zeros ^ merge_bits(ties, empty, set_mask)
    preceding = merge_bits(set_mask, preceding, zeros)
    return (ties, preceding, tl.where(is_set, rank - zero_count, rank)), is_set


@triton.jit
def narrow_by_position(
    search, word_starts, LANES: tl.constexpr, LANE_STEP: tl.constexpr, INTERLEAVE: tl.constexpr,
    VECTOR: tl.constexpr,
):  # fmt: skip
    """Break ties by position. Return the selected position, and the elements up to that one."""
    position = tl.zeros_like(search[2])
    for bit in tl.static_range(30, -1, -1):
        if 1 << bit < 32 * LANES * word_starts.shape[0]:
            # Within a word, a position bit is either constant or alternates in runs.
            if 1 << bit < VECTOR:
                plane = -1 ^ (0xFFFFFFFF // ((1 << (1 << bit)) + 1))
            elif (1 << bit >= INTERLEAVE * VECTOR) and (1 << bit < INTERLEAVE * 32):
                plane = -1 ^ (0xFFFFFFFF // ((1 << ((1 << bit) // INTERLEAVE)) + 1))
            else:
                plane = -((word_starts >> bit) & 1)
            search, is_set = narrow_by_plane(search, plane, LANES, LANE_STEP)
            position += tl.where(is_set, 1 << bit, 0)
    return position, search[0] | search[1]


@triton.jit
def select_in_planes(
    planes, word_starts, length, rank, LANES: tl.constexpr, LANE_STEP: tl.constexpr,
    VECTOR: tl.constexpr,
):  # fmt: skip
    """Return the position at `rank`, and the mask of the elements of rank `rank` or less."""
    valid = mask_valid_bits(word_starts, length, LANES, VECTOR)
    search = (valid, tl.zeros_like(valid), rank)
    for bit in tl.static_range(len(planes)):
        search, _ = narrow_by_plane(search, planes[bit], LANES, LANE_STEP)
    return narrow_by_position(search, word_starts, LANES, LANE_STEP, LANES, VECTOR)


@triton.jit
def check_rank(rank, rank_bound):
    """Return `rank` if it is valid. The trap serves where Inductor compiles assertions out."""
    is_valid = (rank >= 0) & (rank < rank_bound)
    tl.device_assert(is_valid, "kth: expected 0 <= rank < min(row length, rank_bound)")
    asm: tl.constexpr = "{ .reg .pred p; setp.lt.s64 p, $1, 0; @p trap; max.s64 $0, $1, 0; }"
    return tl.inline_asm_elementwise(
        asm, "=l,l", [tl.where(is_valid, rank, -1)], tl.int64, False, 1
    )


@triton.jit
def store_selected(row_pointers, stride, index, values_ptr, indices_ptr, result_offsets, mask):
    index = index.to(tl.int64)
    bits = tl.load(cast_to_bits(row_pointers) + index * stride, mask)
    tl.store(cast_to_bits(values_ptr) + result_offsets, bits, mask)
    tl.store(indices_ptr + result_offsets, index, mask)
