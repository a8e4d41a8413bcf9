"""Cuts a nest's work into tasks, and calls the built kernel."""

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....meta import TensorMeta
from ...portable import Run
from ..layout import Layout, ceil_div, real_views
from . import build, memory
from .nest import Nest

_ELEMENTS_PER_THREAD = 2**14
_TASKS_PER_THREAD = 4


class Schedule(NamedTuple):
    """How work is cut into tasks: tiles of at most `slots`, each in `parts` along its rows."""

    slots: int
    parts: int


def slot_counts(nest: Nest, layout: Layout) -> tuple[int, int]:
    """The slots along the innermost kept axis, and how many times the other kept axes repeat it."""
    across = ceil_div(layout.kept[-1].size, nest.slot_rows)
    return across, math.prod(axis.size for axis in layout.kept[:-1])


def wanted_tasks(threads: int) -> int:
    return 1 if threads == 1 else threads * _TASKS_PER_THREAD


def launcher(
    source: str,
    nest: Nest,
    layout: Layout,
    schedule: Callable[[int], Schedule],
    results: Sequence[TensorMeta],
    origin: Sequence[int] | None = None,
) -> Run:
    """Build `source`. Its arrays are the operands, then `results`, then any virtual one."""
    kernel = build.load(source).kernel
    axes = layout.kept + layout.reduced
    most_threads = max(1, math.prod(axis.size for axis in axes) // _ELEMENTS_PER_THREAD)
    real_count = sum(not array.is_virtual for array in nest.arrays)  # two for a complex tensor
    packed = struct.Struct(f"{real_count}P").pack
    allocators = list(map(memory.allocator, results))

    @functools.cache
    def geometry(threads: int) -> bytes:
        threads = min(threads, most_threads)
        (across, repeats), (slots, parts) = slot_counts(nest, layout), schedule(threads)
        tiles_across = ceil_div(across, slots)
        slots = ceil_div(across, tiles_across)  # tiles of even size
        tiles_across = ceil_div(across, slots)
        fields = [threads, repeats * tiles_across, slots, tiles_across, layout.revisits, parts]
        fields += origin or [0] * len(nest.arrays)
        fields += [number for axis in axes for number in (axis.size, *axis.strides)]
        return struct.pack(f"{len(fields)}q", *fields)

    # A large call has just swept this code out of the cache, so each step here counts.
    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        outputs = [*map(operator.call, allocators)]
        views = [*operands, *outputs]
        if len(views) < real_count:
            views = real_views(views)
        if kernel(geometry(torch.get_num_threads()), packed(*map(Tensor.data_ptr, views))):
            raise MemoryError("no memory for the partial results of a reduction")
        return outputs

    return run
