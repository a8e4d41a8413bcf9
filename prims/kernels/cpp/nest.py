"""The loop nests: what a kernel is specialised on, and the C++ frame around its loops.

A task is a tile of slots along the innermost kept axis. In the inner nest a slot is one row, and
lanes run along it. In the outer nest a slot is a vector of rows, walked together in memory order.
The banded nest is the inner one with a vector of rows in a slot: see `band`.
"""

import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...scalar import Expr
from . import turning
from .access import Array
from .prelude import PRELUDE
from .vector import Block, Value

SHORT_LEAF_VECTORS = 8  # a row of the inner nest this short is not worth unrolling


class Nest(NamedTuple):
    """All that a kernel is specialised on, beside its expressions."""

    is_inner: bool  # lanes run along a row
    is_banded: bool
    lanes: int
    leaf: int  # the most elements of a row that the innermost loops take at once
    slots: int  # the most in a tile
    register_bytes: int
    kept_rank: int
    reduced_rank: int
    arrays: tuple[Array, ...]

    @property
    def slot_rows(self) -> int:
        return 1 if self.is_inner and not self.is_banded else self.lanes

    @property
    def group_rows(self) -> int:
        """Of a band, that one loop takes together. They share its overhead, and some loads."""
        return self.register_bytes // 16 if self.is_banded else 1

    def slot_block(self, fetch: Callable[[Block, Expr], Value] | None = None) -> Block:
        """A block for the values that each row of a slot has one of."""
        return Block(
            self.lanes, self.register_bytes, fetch, uniform=self.is_inner and not self.is_banded
        )

    @property
    def is_unrolled(self) -> bool:
        is_long = self.is_inner and self.leaf > SHORT_LEAF_VECTORS * self.lanes
        return is_long and not self.is_banded and self.lanes * 4 == self.register_bytes

    @property
    def is_turned(self) -> bool:
        return any(array.turn for array in self.arrays)

    def _along_row(self, array: Array, place: str) -> str:
        stride = array.lane_stride if self.is_inner else f"row_stride{array.index}"
        return f"({place}) * {stride}"

    def _by_row(self, block: Block, array: Array, place: str) -> tuple[Block, list[str]]:
        """A block for one row of a group, and the offset of element `place` in each."""
        one, first = block.inner(block.lanes // self.group_rows), self._along_row(array, place)
        one.lines = block.lines
        return one, [f"{first} + {k} * slot_stride{array.index}" for k in range(self.group_rows)]

    def load(self, block: Block, array: Array, place: str) -> Value:
        """Element `place` of the innermost reduced axis, and the lanes that go with it."""
        if array.turn:
            return turning.buffered(block, array, place)
        one, offsets = self._by_row(block, array, place)
        return Value.joined([array.load(one, offset) for offset in offsets])

    def store(self, block: Block, array: Array, place: str, value: Value) -> None:
        if array.turn:
            return turning.buffer(block, array, place, value)
        one, offsets = self._by_row(block, array, place)
        for offset, piece in zip(offsets, value.split(len(offsets)), strict=True):
            array.store(one, offset, piece)

    def slot_loop(self, lines: Sequence[str]) -> list[str]:
        """Runs `lines` for each slot of `tile`, with a pointer to its first row of each array."""
        indices = (array.index for array in self.arrays)
        pointers = [f"const auto p{i} = base{i} + row * slot_stride{i};" for i in indices]
        inside = ["const i64 row = row_of(tile, slot);", *pointers, *lines]
        return ["for (i64 slot = 0; slot < tile.slots; slot++) {", *(f"  {x}" for x in inside), "}"]

    def over_tile(self, signature: str, head: str, loop: Sequence[str]) -> str:
        """A method that runs a `slot_loop`. `head` sets the cursor `at`."""
        before = [head]
        for array in self.arrays:
            i, is_along = array.index, self.is_inner and not array.is_per_row
            base = "" if array.is_virtual else f"({array.element}*)data[{i}] + "
            across = 0 if array.is_repeated else f"g.kept[KEPT - 1].stride[{i}]"
            before += [
                f"const auto base{i} = {base}at.offset[{i}];",
                f"const i64 slot_stride{i} = {across};",
                f"const i64 row_stride{i} = g.reduced[REDUCED - 1].stride[{i}];",
                f"const i64 lane_stride{i} = {'row' if is_along else 'slot'}_stride{i};",
            ]
        return method(f"__attribute__((noinline)) void {signature} const", [*before, *loop])


_FRAME = string.Template("""
constexpr int ARRAYS = $arrays, KEPT = $kept, REDUCED = $reduced, SLOT_ROWS = $slot_rows,
              SLOTS = $slots, LEAF = $leaf, BATCHES = 16;
typedef vec<f32, $register_lanes> Register;
struct Axis {
  i64 size, stride[ARRAYS];
};
struct Cursor {
  i64 offset[ARRAYS];
};
struct Geometry {
  i64 threads, tiles, tile_slots, tiles_across, revisits, parts;
  Cursor origin;
  Axis kept[KEPT], reduced[REDUCED];
};
struct alignas(64) Queue {
  i64 taken;
  i64 take(i64 count) { return __atomic_fetch_add(&taken, count, __ATOMIC_RELAXED); }
};
struct Tile {
  Cursor at;
  i64 first_row, last_row, slots;
};

// Move along all but the innermost of `axes`.
template <int RANK> INLINE Cursor advanced(Cursor at, const Axis* axes, i64 index) {
  for (int axis = RANK - 2; axis >= 0; axis--) {
    const i64 place = axis ? index % axes[axis].size : index;
    for (int i = 0; i < ARRAYS; i++) at.offset[i] += place * axes[axis].stride[i];
    if (axis) index /= axes[axis].size;
  }
  return at;
}
// A ragged last slot steps back over the one before it, so that no load or store is partial.
INLINE i64 row_of(const Tile& tile, i64 slot) {
  return least(tile.first_row + slot * SLOT_ROWS, tile.last_row);
}

namespace {
$types
struct Kernel {
  Geometry g;
  void* const* data;
  Queue* queues;

  Tile tile_at(i64 index) const {
    const i64 visit = KEPT > 1 ? index % g.revisits : 0;
    if (KEPT > 1) index /= g.revisits;
    const i64 line = KEPT > 1 ? index / g.tiles_across : 0;
    const i64 rows = g.kept[KEPT - 1].size, first = (index - line * g.tiles_across) * g.tile_slots;
    const Cursor at = advanced<KEPT>(g.origin, g.kept, line * g.revisits + visit);
    return {at, first * SLOT_ROWS, rows - SLOT_ROWS,
            least(g.tile_slots, (rows + SLOT_ROWS - 1) / SLOT_ROWS - first)};
  }
  // A thread takes its own share of the tasks, which its cache may hold, and then helps the others.
  template <class F> INLINE void each_task(i64 count, F run_task) const {
    const i64 own = omp_get_thread_num(), batch = count / (g.threads * BATCHES) + 1;
    for (i64 turn = 0; turn < g.threads; turn++) {
      const i64 owner = (own + turn) % g.threads, start = share(count, owner, g.threads),
                end = share(count, owner + 1, g.threads);
      for (i64 task; (task = start + queues[owner].take(batch)) < end;)
        for (const i64 stop = least(task + batch, end); task < stop; task++) run_task(task);
    }
  }
$methods
};
}

// Gives 1 if there is no memory.
extern "C" int kernel(const Geometry* g, void* const* data) {
  Queue queues[g->threads];
  for (i64 thread = 0; thread < g->threads; thread++) queues[thread].taken = 0;
  const Kernel k{*g, data, queues};
  const i64 bytes = g->parts > 1 ? g->tiles * g->tile_slots * g->parts * SCRATCH_PER_SLOT : 0;
  void* const scratch = bytes ? aligned_alloc(64, bytes / 64 * 64 + 64) : nullptr;
  if (bytes && !scratch) return 1;
  const auto work = [&] {
    k.run(scratch);
    X86("sfence" ::: "memory");  // streamed stores are weakly ordered
  };
  if (g->threads == 1) {  // also keeps a forked worker out of OpenMP
    work();
  } else {
#pragma omp parallel num_threads(g->threads)
    work();
  }
  free(scratch);
  return 0;
}
""")


def method(signature: str, lines: Sequence[str]) -> str:
    return "".join([f"  {signature} {{\n", *(f"    {line}\n" for line in lines), "  }\n"])


def framed(nest: Nest, types: str, methods: str) -> str:
    """A whole source file. `methods` has `run(scratch)`, and `types` has SCRATCH_PER_SLOT."""
    return PRELUDE + _FRAME.substitute(
        arrays=len(nest.arrays),
        kept=nest.kept_rank,
        reduced=nest.reduced_rank,
        slot_rows=nest.slot_rows,
        leaf=nest.leaf,
        slots=nest.slots,
        register_lanes=nest.register_bytes // 4,
        types=types,
        methods=methods,
    )
