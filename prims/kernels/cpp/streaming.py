"""Large outputs go to memory past the cache, which saves reading each line before it is written.

Such stores must fill whole lines. So the loops write a leaf to a stage on the stack, through the
array's own pointer names, and the stage is then copied out.
"""

from collections.abc import Collection, Sequence

from ....meta import TensorMeta
from ..layout import Layout, footprint
from . import memory
from .access import Array
from .nest import Nest
from .vector import Block

FEWEST_BYTES = 24 << 20  # of all that a kernel touches: less may stay in the cache for its reader
_SHORTEST_RUN = 512  # bytes, of which a line at each end may be partial


def _direction(nest: Nest, array: Array) -> int:
    """The stride along a row if a slot's part is dense that way, or else 0."""
    return (array.step or 0) if nest.is_inner else array.turn


def _run_length(nest: Nest, array: Array, layout: Layout) -> int:
    """How many elements of one stage lie together in memory."""
    across, along = layout.kept[-1], layout.reduced[-1]
    length = min(along.size, nest.leaf)
    if abs(_direction(nest, array)) == 1:
        return length * (nest.slot_rows if across.strides[array.index] == length else 1)
    if nest.is_inner or array.step != 1:
        return 0
    return across.size * (length if along.strides[array.index] == across.size else 1)


def marked(
    nest: Nest, layout: Layout, tensors: Sequence[TensorMeta], outputs: Collection[int]
) -> Nest:
    """`nest`, with those `outputs` marked that are worth streaming."""
    touched = sum(footprint(tensors[x.index]) for x in nest.arrays if not x.is_virtual)
    if nest.register_bytes < 32 or touched < FEWEST_BYTES:
        return nest

    def is_worth(array: Array) -> bool:
        # A fresh page is in the cache already, from being zeroed.
        is_cold = array.index in outputs and memory.is_reused(tensors[array.index])
        return is_cold and _run_length(nest, array, layout) * array.dtype.itemsize >= _SHORTEST_RUN

    return nest._replace(arrays=tuple(x._replace(is_streamed=is_worth(x)) for x in nest.arrays))


def _of_slot(nest: Nest, array: Array, lines: list[str], condition: str) -> list[str]:
    i, first = array.index, "lo" if _direction(nest, array) > 0 else "(1 - hi)"
    start = f"stage{i} + {nest.lanes}"  # a ragged end may step back before `lo`
    return [
        f"alignas(64) {array.element} stage{i}[SLOT_ROWS * LEAF + {nest.lanes}];",
        "{",
        f"  const i64 slot_stride{i} = hi - lo, lane_stride{i} = slot_stride{i};",
        f"  const auto p{i} = {start} - {first}, base{i} = p{i} - row * slot_stride{i};",
        *(f"  {line}" for line in lines),
        "}",
        f"{condition}stream_runs(p{i} + {first}, slot_stride{i}, {start}, hi - lo, SLOT_ROWS);",
    ]


def _of_tile(array: Array, lines: list[str], condition: str) -> list[str]:
    i = array.index
    target = f"base{i} + first{i} + lo * row_stride{i}"
    return [
        f"const i64 first{i} = row_of(tile, 0);",
        f"const i64 width{i} = row_of(tile, tile.slots - 1) + SLOT_ROWS - first{i};",
        f"alignas(64) {array.element} stage{i}[width{i} * (hi - lo)];",
        "{",
        f"  const i64 row_stride{i} = width{i};",
        f"  const auto base{i} = stage{i} - first{i} - lo * width{i};",
        *(f"  {line}" for line in lines),
        "}",
        f"{condition}stream_runs({target}, row_stride{i}, stage{i}, width{i}, hi - lo);",
    ]


def slot_loop(nest: Nest, outputs: Sequence[Array], body: Block, condition: str = "") -> list[str]:
    """The loop that runs `body`, which writes elements `lo` to `hi` of `outputs`, for each slot."""
    streamed, lines = [array for array in outputs if array.is_streamed], body.lines
    for array in streamed:
        lines = _of_slot(nest, array, lines, condition) if _direction(nest, array) else lines
    lines = nest.slot_loop(lines)
    for array in streamed:
        lines = lines if _direction(nest, array) else _of_tile(array, lines, condition)
    return lines


HELPERS = """
INLINE void stream(char* to, const char* from, i64 bytes) {
  const i64 head = least(-(uintptr_t)to & 63, bytes), end = bytes - ((bytes - head) & 63);
  if (head) __builtin_memcpy(to, from, head);
  for (i64 i = head; i < end; i += sizeof(Register)) {
    Register v;
    __builtin_memcpy(&v, from + i, sizeof v);
    if constexpr (x86<Register>) X86("vmovntps %1, %0" : "=m"(*(Register*)(to + i)) : "v"(v));
    else *(Register*)(to + i) = v;
  }
  if (end < bytes) __builtin_memcpy(to + end, from + end, bytes - end);
}
// The runs lie end to end in `from`, and `stride` apart in `to`.
template <class T> void stream_runs(T* to, i64 stride, const T* from, i64 length, i64 runs) {
  if (stride == length) length *= runs, runs = 1;
  for (i64 run = 0; run < runs; run++)
    stream((char*)(to + run * stride), (const char*)(from + run * length), length * sizeof(T));
}
"""
