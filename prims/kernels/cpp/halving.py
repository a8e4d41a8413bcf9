"""The order in which a row's leaves are combined, and how threads share it.

Leaves are combined by halves, so rounding errors grow with the logarithm of the length. Threads
that share a row take subtrees of that same tree, so the bits are the same at any thread count.
"""

import string
from collections.abc import Sequence

RUN = 8  # leaves that are combined one after another

# Sets up a method that works on one `leaf`, for `Nest.over_tile`.
LEAF_HEAD = (
    "const Span span = span_of(tile, leaf); const Cursor& at = span.at; "
    "i64 i, lo = span.lo, hi = span.hi;"
)

_DRIVER = string.Template("""
  i64 leaves_per_line() const { return (g.reduced[REDUCED - 1].size + LEAF - 1) / LEAF; }
  i64 leaves() const {
    i64 count = leaves_per_line();
    for (int axis = 0; axis < REDUCED - 1; axis++) count *= g.reduced[axis].size;
    return count;
  }
  struct Span {
    Cursor at;
    i64 lo, hi;
  };
  INLINE Span span_of(const Tile& tile, i64 leaf) const {
    const i64 length = g.reduced[REDUCED - 1].size, count = leaves_per_line();
    const i64 line = REDUCED > 1 ? leaf / count : 0, index = leaf - line * count;
    const Cursor at = advanced<REDUCED>(tile.at, g.reduced, line);
    if ($even_leaves) return {at, share(length, index, count), share(length, index + 1, count)};
    return {at, index * LEAF, least((index + 1) * LEAF, length)};
  }
  void leaves_of_part(i64 part, i64& begin, i64& end) const {
    begin = 0, end = leaves();
    for (i64 half = g.parts / 2; half; half /= 2) (part & half ? begin : end) = (begin + end) / 2;
  }
  template <class State>
  void halves(const Tile& tile, const Row* rows, i64 begin, i64 end, State* states) const {
    if (end - begin <= $run) {
      for (i64 leaf = begin; leaf < end; leaf++)
        reduce_leaf(tile, rows, leaf, leaf > begin, states);
      return;
    }
    State later[SLOTS];
    halves(tile, rows, begin, (begin + end) / 2, states);
    halves(tile, rows, (begin + end) / 2, end, later);
    for (i64 slot = 0; slot < tile.slots; slot++) combine(states[slot], later[slot]);
  }
  template <class State> void whole_step(const Tile& tile, Row* rows) const {
    State states[SLOTS];
    halves(tile, rows, 0, leaves(), states);
    finish(tile, states, rows);
  }
  template <class State> void split_step(Row* rows, State* states) const {
#pragma omp for schedule(static)
    for (i64 task = 0; task < g.tiles * g.parts; task++) {
      const i64 tile = task % g.tiles, part = task / g.tiles;
      i64 begin, end;
      leaves_of_part(part, begin, end);
      halves(tile_at(tile), rows + tile * g.tile_slots, begin, end,
             states + (tile * g.parts + part) * g.tile_slots);
    }
#pragma omp for schedule(static)
    for (i64 index = 0; index < g.tiles; index++) {
      const Tile tile = tile_at(index);
      State* own = states + index * g.parts * g.tile_slots;
      for (i64 gap = g.tile_slots; gap < g.parts * g.tile_slots; gap *= 2)
        for (i64 first = 0; first < g.parts * g.tile_slots; first += 2 * gap)
          for (i64 slot = first; slot < first + tile.slots; slot++)
            combine(own[slot], own[slot + gap]);
      finish(tile, own, rows + index * g.tile_slots);
    }
  }
  void run(void* scratch) const {
    if (g.parts == 1) {
      return each_task(g.tiles, [&](i64 index) {
        const Tile tile = tile_at(index);
        Row rows[SLOTS];
        $whole_steps
        if ($has_elements)
          for (i64 leaf = 0, end = leaves(); leaf < end; leaf++) store_leaf(tile, rows, leaf);
      });
    }
    Row* rows = (Row*)scratch;
    $split_steps
    if (!$has_elements) return;
#pragma omp for schedule(static) nowait
    for (i64 task = 0; task < g.tiles * g.parts; task++) {
      const Tile tile = tile_at(task % g.tiles);
      i64 leaf, end;
      leaves_of_part(task / g.tiles, leaf, end);
      for (; leaf < end; leaf++) store_leaf(tile, rows + task % g.tiles * g.tile_slots, leaf);
    }
  }
""")


def driver(states: Sequence[str], *, stores_elements: bool, even_leaves: bool) -> str:
    """Methods that call `reduce_leaf` and `finish` for each type of state, then `store_leaf`."""
    after_rows = "((char*)scratch + (g.tiles * g.tile_slots * sizeof(Row) + 63) / 64 * 64)"
    return _DRIVER.substitute(
        run=RUN,
        even_leaves=int(even_leaves),
        has_elements=int(stores_elements),
        whole_steps=" ".join(f"whole_step<{state}>(tile, rows);" for state in states),
        split_steps=" ".join(f"split_step(rows, ({state}*){after_rows});" for state in states),
    )
