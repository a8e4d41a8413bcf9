"""Prints a scan. A few long rows are cut into fixed parts: their totals first, then the scan."""

import functools
import string
from collections.abc import Sequence
from typing import Any

from ....meta import TensorMeta
from ...portable import Run
from ...reduction import Reduction
from ...scalar import Expr
from ...scalar.expr import POSITION
from ..layout import Axis, Layout, ceil_div, layout_of, over_reals, position_array, real_arrays
from . import prefetch, streaming, turning
from .access import unrounded
from .costs import Needs, choose_nest
from .fields import Struct
from .launch import Schedule, launcher, slot_counts, wanted_tasks
from .nest import Nest, framed, method
from .strength import prepared_function
from .vector import Block, Value

_FEW_SLOTS = 8
_PART_ELEMENTS = 2**16
_MOST_PARTS = 256
_IF_STORING = "if constexpr (STORE) "

_DRIVER = string.Template("""
  template <bool STORE> void scan_part(const Tile& tile, i64 part, State* states) const {
    const i64 first = share(g.reduced[0].size, part, g.parts),
              length = share(g.reduced[0].size, part + 1, g.parts) - first;
    if (!$even_spans) {
      for (i64 lo = 0; lo < length; lo += $span)
        scan_span<STORE>(tile, first + lo, first + least(lo + $span, length), states);
      return;
    }
    for (i64 index = 0, count = (length + $span - 1) / $span; index < count; index++)
      scan_span<STORE>(tile, first + share(length, index, count),
                       first + share(length, index + 1, count), states);
  }
  void run(void* scratch) const {
    State* const totals = (State*)scratch;
    if (g.parts > 1) {
#pragma omp for schedule(static)
      for (i64 task = 0; task < g.tiles * (g.parts - 1); task++) {
        const Tile tile = tile_at(task % g.tiles);
        State states[SLOTS];
        for (i64 slot = 0; slot < tile.slots; slot++) clear(states[slot]);
        scan_part<false>(tile, task / g.tiles, states);
        for (i64 slot = 0; slot < tile.slots; slot++)
          totals[task * g.tile_slots + slot] = states[slot];
      }
    }
#pragma omp for schedule(static) nowait
    for (i64 task = 0; task < g.tiles * g.parts; task++) {
      const Tile tile = tile_at(task % g.tiles);
      State states[SLOTS];
      for (i64 slot = 0; slot < tile.slots; slot++) {
        clear(states[slot]);
        for (i64 earlier = task % g.tiles; earlier < task; earlier += g.tiles)
          combine(states[slot], totals[earlier * g.tile_slots + slot]);
      }
      scan_part<true>(tile, task / g.tiles, states);
    }
  }
""")


class _Printer:
    def __init__(self, reduction: Reduction, nest: Nest, exclusive: bool) -> None:
        self.nest, self.exclusive, self.identity = nest, exclusive, reduction.identity.results
        self.lift = prepared_function(over_reals(reduction.lift))
        self.finish = prepared_function(over_reals(reduction.finish))
        self.pairwise = prepared_function(reduction.pairwise)
        self.state = Struct("State", reduction.state, nest.slot_block())

    def _fetch(self, block: Block, leaf: Expr) -> Value:
        return self.nest.load(block, self.nest.arrays[-1 if leaf is POSITION else leaf.value], "i")

    def _prefetch(self, block: Block) -> None:
        for array in self.nest.arrays[: len(self.lift.params)]:
            block.lines += prefetch.statements(self.nest, array, block.lanes, 0, 1)

    def _combine(self, block: Block, first: list[Value], second: list[Value]) -> list[Value]:
        return block.applied(self.pairwise.args, first + second, self.pairwise.results)

    def _store(self, block: Block, state: list[Value]) -> None:
        body = block.inner(block.lanes)
        values = body.applied(self.finish.args, state, list(map(unrounded, self.finish.results)))
        for array, value in zip(self.nest.arrays[len(self.lift.params) :], values, strict=False):
            self.nest.store(body, array, "i", value)
        block.nest(_IF_STORING.strip(), body)

    def _one_step(self, outer: Block, carry: list[Value]) -> None:
        """Each lane takes one more element of its own row."""
        block = outer.inner(outer.lanes, self._fetch)
        if not self.nest.is_inner:
            self._prefetch(block)
        after = self._combine(block, carry, block.evaluate(self.lift.results))
        self._store(block, carry if self.exclusive else after)
        block.assign(carry, after)
        outer.nest("for (; i < hi; i++)", block)

    def _vector_step(self, outer: Block, carry: list[Value]) -> None:
        """The lanes take the next elements of one row, and scan them by doubling."""
        block, lanes = outer.inner(outer.lanes, self._fetch), outer.lanes
        self._prefetch(block)

        def delayed(state: list[Value], fill: list[Value], distance: int) -> list[Value]:
            pairs = zip(fill, state, strict=True)
            return [block.rearranged(pair, (lanes - distance).__add__) for pair in pairs]

        state, distance = block.evaluate(self.lift.results), 1
        while distance < lanes:
            earlier = delayed(state, block.evaluate(self.identity), distance)
            state, distance = self._combine(block, earlier, state), 2 * distance
        state = self._combine(block, carry, state)
        self._store(block, delayed(state, carry, 1) if self.exclusive else state)
        block.assign(carry, [block.rearranged([part], lambda _: lanes - 1) for part in state])
        outer.nest(f"for (; i + {lanes} <= hi; i += {lanes})", block)

    def _span(self) -> Block:
        block = self.nest.slot_block()
        carry = [block.variable(part) for part in self.state.read_all(block, "states[slot]")]
        block.lines.append("i64 i = lo;")
        if self.nest.is_inner:
            self._vector_step(block, carry)
            single = block.inner(1)
            single.lines = block.lines
            carry = [single.variable(single.splat(x.lane, f"{x.registers[0]}[0]")) for x in carry]
            self._one_step(single, carry)
            carry = [block.splat(x.lane, f"{x.registers[0]}[0]") for x in carry]
        else:
            count = len(self.lift.params)
            turning.read(block, self.nest.arrays[:count])
            with turning.writing(block, self.nest.arrays[count:], _IF_STORING):
                self._one_step(block, carry)
        self.state.write(block, "states[slot]", carry)
        return block

    def source(self) -> str:
        clear, combine = self.nest.slot_block(), self.nest.slot_block()
        self.state.write(clear, "p", clear.evaluate(self.identity))
        both = (self.state.read_all(combine, name) for name in "pq")
        self.state.write(combine, "p", self._combine(combine, *both))
        is_streamed = any(array.is_streamed for array in self.nest.arrays)
        span = "length" if self.nest.is_inner and not is_streamed else "LEAF"
        methods = [
            method("static INLINE void clear(State& p)", clear.lines),
            method("static INLINE void combine(State& p, const State& q)", combine.lines),
            "  template <bool STORE>\n",
            self.nest.over_tile(
                "scan_span(const Tile tile, i64 lo, i64 hi, State* states)",
                "const Cursor at = tile.at;",
                streaming.slot_loop(self.nest, self.nest.arrays, self._span(), _IF_STORING),
            ),
            _DRIVER.substitute(span=span, even_spans=int(self.nest.is_turned)),
        ]
        types = f"{self.state.declaration()}\nconstexpr i64 SCRATCH_PER_SLOT = sizeof(State);"
        return framed(self.nest, types + prefetch.HELPERS + streaming.HELPERS, "".join(methods))


@functools.lru_cache(maxsize=1024)
def _source(reduction: Reduction, nest: Nest, exclusive: bool) -> str:
    return _Printer(reduction, nest, exclusive).source()


def _schedule(nest: Nest, layout: Layout, threads: int) -> Schedule:
    across, repeats = slot_counts(nest, layout)
    if across * repeats < _FEW_SLOTS:  # by shape alone, as the parts decide the rounding
        elements = layout.reduced[0].size * across * nest.slot_rows
        parts = min(elements // _PART_ELEMENTS, _MOST_PARTS)
        if parts > 1:
            return Schedule(nest.slots, parts)
    wanted = wanted_tasks(threads) if nest.is_inner else threads
    tiles = ceil_div(max(wanted, repeats * ceil_div(across, nest.slots)), threads) * threads
    return Schedule(min(nest.slots, ceil_div(across * repeats, tiles)), 1)


def _specialise(
    reduction: Reduction,
    operands: Sequence[TensorMeta],
    results: Sequence[TensorMeta],
    dim: int,
    reverse: bool,
    exclusive: bool,
) -> tuple[str, Nest, Layout, list[int]]:
    arrays = real_arrays([*operands, *results])
    outputs = range(len(real_arrays(operands)), len(arrays))
    if reduction.lift.reads_position:
        arrays.append(position_array(operands[0].shape, (dim,)))
    kept, (axis,), _ = layout_of(arrays, (dim,))
    origin = [(axis.size - 1) * stride * reverse for stride in axis.strides]
    if reverse:
        axis = Axis(axis.size, tuple(-stride for stride in axis.strides))
    layout = Layout(kept, (axis,))
    work = len(reduction.pairwise.nodes)  # which the inner nest does five times, by doubling
    needs = Needs(
        5 * work,
        3 * work,
        row_cost=20 * work,
        outer_registers=1,
        outer_leaf=4,
        state_parts=len(reduction.state),
    )
    nest = streaming.marked(choose_nest(layout, arrays, needs), layout, arrays, outputs)
    return _source(reduction, nest, exclusive), nest, layout, origin


def source_of_scan(
    reduction: Reduction, operands: Sequence[TensorMeta], results: Sequence[TensorMeta], *axis: Any
) -> str:
    return _specialise(reduction, operands, results, *axis)[0]


def plan_scan(
    reduction: Reduction, operands: Sequence[TensorMeta], results: Sequence[TensorMeta], *axis: Any
) -> Run:
    source, nest, layout, origin = _specialise(reduction, operands, results, *axis)
    return launcher(
        source, nest, layout, functools.partial(_schedule, nest, layout), results, origin
    )
