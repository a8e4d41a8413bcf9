"""`kth` on the CPU. One library serves each dtype, at any shape, strides and ranks."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....meta import TensorMeta, dtypes, other_dims, rank_outside
from ...portable import Run
from . import build, select_keys, select_rows
from .memory import allocator

_TILE_BYTES = 256 << 10  # half of a small L2 cache
_LINE_BYTES = 64
_MAX_WIDTH = 128
_SAMPLED_FROM = 512  # the length at which sampling a row starts to pay
_SHARED_FROM = 1 << 16  # and at which sharing one row among threads does
_RANK_OUTSIDE, _NO_MEMORY = 1, 2


class _Axis(NamedTuple):
    size: int
    input: int
    ranks: int
    output: int


@functools.cache
def _kernel(dtype: torch.dtype, key_bytes: int) -> Any:
    header = f"""
#include <cstdint>
#define VECTOR_BYTES {build.toolchain().vector_bytes}
using Raw = {"" if dtype.is_signed else "u"}int{8 * dtype.itemsize}_t;
using Key = int{8 * key_bytes}_t;
constexpr Key INFINITE = {dtypes.infinity_bits(dtype)};
constexpr int MAX_WIDTH = {_MAX_WIDTH}, CACHED_BYTES = {_TILE_BYTES};
"""
    kernel = build.load(header + select_keys.SOURCE + select_rows.SOURCE).kth
    kernel.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int64, ctypes.c_int, ctypes.c_int]
    return kernel


def _batch_axes(a: TensorMeta, ranks: TensorMeta, result: TensorMeta, dim: int) -> list[_Axis]:
    """The other dims in the memory order of `a`, merged where they can be. At least one."""
    dims = [d for d in other_dims((dim,), a.ndim) if a.shape[d] > 1]
    axes: list[_Axis] = []
    for d in sorted(dims, key=lambda d: a.strides[d] or math.inf, reverse=True):
        axis = _Axis(a.shape[d], a.strides[d], ranks.strides[d], result.strides[d])
        if axes and axes[-1][1:] == tuple(stride * axis.size for stride in axis[1:]):
            axis = axis._replace(size=axis.size * axes.pop().size)
        axes.append(axis)
    return axes or [_Axis(1, 0, 0, 0)]


def plan_kth(
    operands: Sequence[TensorMeta],
    results: Sequence[TensorMeta],
    dim: int,
    descending: bool,
    rank_bound: int | None,
) -> Run | None:
    a, ranks = operands
    length, wanted, itemsize = a.shape[dim], ranks.shape[dim], a.dtype.itemsize
    allocators = list(map(allocator, results))
    if not wanted:
        return lambda _: [allocate() for allocate in allocators]
    # An index travels in a lane as wide as its key.
    kernel = _kernel(a.dtype, max(itemsize, 4 if max(length, wanted) < 2**30 else 8))
    along = _Axis(length, a.strides[dim], ranks.strides[dim], results[0].strides[dim])
    batch = _batch_axes(a, ranks, results[0], dim)
    bound = length if rank_bound is None else min(rank_bound, length)
    rows, across = a.numel() // length, batch[-1]
    extent = 1 + sum((size - 1) * stride for size, stride in zip(a.shape, a.strides, strict=True))
    samples = int(length ** (2 / 3) / 2) if length >= _SAMPLED_FROM else 0
    widest = min(_TILE_BYTES // (max(length, wanted) * itemsize), _MAX_WIDTH)
    if across.input < along.input:  # rows share cache lines
        widest = max(widest, _LINE_BYTES // itemsize)

    @functools.cache
    def schedule(threads: int) -> tuple[Any, tuple[int, int, int]]:
        shares_rows = length >= _SHARED_FROM and rows < threads
        workers = 1 if shares_rows else min(threads, rows)
        # As few tiles as give each worker the same number.
        each = math.ceil(rows / (workers * max(widest, 1)))
        width = min(math.ceil(rows / (workers * each)), across.size)
        tiles = rows // across.size * math.ceil(across.size / width)
        fields = [extent, wanted, bound, -descending, width, samples, len(batch)]
        fields += [field for axis in (along, *batch) for field in axis]
        parts = threads if shares_rows else 1
        return (ctypes.c_int64 * len(fields))(*fields), (tiles, min(workers, tiles), parts)

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        layout, work = schedule(torch.get_num_threads())
        picked = [allocate() for allocate in allocators]
        status = kernel(layout, *[x.data_ptr() for x in (*tensors, *picked)], *work)
        if status == _RANK_OUTSIDE:
            raise rank_outside(length, rank_bound)
        if status == _NO_MEMORY:
            raise MemoryError(f"no memory to select from rows of {length} elements")
        return picked

    return run
