"""Prints a FusedReduction: reductions, then outputs, tile by tile."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ....meta import Dims, TensorMeta
from ...portable import Run
from ...reduction import Reduction, of_two
from ...scalar import Expr, Function
from ...scalar.expr import POSITION, arg, arguments, cast, substitute, walk
from ...scalar.function import stages
from ...summation import guard_sums
from ..fused_reduction import FusedReduction
from ..layout import Layout, ceil_div, layout_of, over_reals, over_rows, position_array, real_arrays
from . import halving, prefetch, streaming, strength
from .access import Array, unrounded
from .costs import Needs, arranged, choose_nest
from .fields import Struct
from .launch import Schedule, launcher, slot_counts, wanted_tasks
from .leaf import Leaf, common_parts
from .nest import Nest, framed, method
from .vector import Block, Value

_LEAF_PARAMETERS = "const Tile tile, const Row* rows, i64 leaf"
_TILE_ELEMENTS = 4096  # in a tile of the inner nest, so that the next step finds it in L1


class _Printer:
    """Every expression here is over the real operands, a position, and the states of steps."""

    def __init__(self, pipeline: FusedReduction, nest: Nest) -> None:
        self.nest, self.steps = nest, pipeline.stages
        count = len(over_reals(Function(pipeline.operand_dtypes, ())).params)
        self.inputs = {arg(x.index, x.dtype): x for x in nest.arrays[:count]}
        self.elements = {leaf: x for leaf, x in self.inputs.items() if not x.is_per_row}
        self.position: Expr | None = None
        places: dict[Expr, Expr] = {}
        if nest.arrays[-1].is_virtual:
            offset = arg(count, nest.arrays[-1].dtype)
            self.elements[offset], places[POSITION] = nest.arrays[-1], cast(offset, torch.int64)
            self.position = places[POSITION] if offset.dtype == torch.int32 else None

        known, spare = list(self.inputs), count + 1
        self.lifted: list[list[Expr]] = []
        self.states: list[list[Expr]] = []
        for step in self.steps:
            self.lifted.append(strength.prepared(substitute(over_reals(step.lift)(*known), places)))
            self.states.append([arg(spare + i, dtype) for i, dtype in enumerate(step.state)])
            known += over_reals(step.finish)(*self.states[-1])
            spare += len(step.state)
        self.row_results, element_results = (
            strength.prepared(over_reals(outputs)(*known))
            for outputs in (pipeline.rows, pipeline.elements)
        )
        outputs = nest.arrays[count : count + len(self.row_results + element_results)]
        self.row_arrays = outputs[: len(self.row_results)]
        self.late = list(zip(element_results, outputs[len(self.row_results) :], strict=True))
        self.early = self._take_early_outputs(spare)
        self._plan_rows(spare + len(nest.arrays))

    def _take_early_outputs(self, spare: int) -> list[tuple[Expr, Array]]:
        """Outputs that the first step computes anyway. It stores them, and the rest read them."""
        if not (self.steps and self.steps[0].merge) or self.nest.is_turned:
            return []
        computed = set(walk(self.lifted[0]))
        early = [(x, array) for x, array in self.late if x in computed and x.args]
        stored = {x: arg(spare + array.index, x.dtype) for x, array in early}
        self.elements |= {stored[x]: array for x, array in early}
        self.lifted[1:] = [substitute(lifted, stored) for lifted in self.lifted[1:]]
        taken = [array for _, array in early]
        self.late = [(substitute([x], stored)[0], a) for x, a in self.late if a not in taken]
        return [(x, array._replace(is_streamed=False)) for x, array in early]

    def _plan_rows(self, spare: int) -> None:
        """Each step leaves in a Row what later ones read of it, so that it is worked out once.

        To them a field is an argument, so that no rewrite asks for the state behind it.
        """
        self.saved: list[list[Expr]] = []
        self.fields: list[Expr] = []
        for done, state in enumerate(self.states, 1):
            later = self.lifted[done:] + ([self.row_results] if done < len(self.steps) else [])
            roots = [*itertools.chain(*later), *(unrounded(result) for result, _ in self.late)]
            parts = common_parts(roots, [*self.elements, *itertools.chain(*self.states[done:])])
            saved = [x for x in parts if not set(state).isdisjoint(walk([x]))]
            fields = arguments((x.dtype for x in saved), spare + len(self.fields))
            self.saved.append(saved)
            self.fields += fields
            as_fields = dict(zip(saved, fields, strict=True))
            for expressions in later:
                expressions[:] = substitute(expressions, as_fields)
            self.late = [(substitute([x], as_fields)[0], array) for x, array in self.late]
        self.row = Struct("Row", [x.dtype for x in self.fields], self.nest.slot_block())

    def _slot_block(self, steps_done: int) -> Block:
        block = self.nest.slot_block(lambda block, leaf: self.inputs[leaf].load(block, "0"))
        for index in range(sum(map(len, self.saved[:steps_done]))):
            block.values[self.fields[index]] = self.row.read(block, "rows[slot]", index)
        return block

    def _step(self, number: int, step: Reduction, state: Struct) -> str:
        combine = strength.prepared_function(step.pairwise)
        block = self.nest.slot_block()
        both = state.read_all(block, "p") + state.read_all(block, "q")
        quick = strength.prepared_function(of_two(step.shortcut)) if step.shortcut else combine
        if len(quick.nodes) < len(combine.nodes):
            holds, *values = block.applied(quick.args, both, quick.results)
            values = block.unless(
                holds, values, lambda rare: rare.applied(combine.args, both, combine.results)
            )
        else:
            values = block.applied(combine.args, both, combine.results)
        state.write(block, "p", values)
        signature = f"static INLINE void combine({state.name}& p, const {state.name}& q)"
        text = method(signature, block.lines)

        block, lifted = self._slot_block(number), self.lifted[number]
        leaf = Leaf(self.nest, block, self.elements, [] if number else self.early)

        def merged(leaf: Leaf, merge: Function) -> list[Value]:
            return leaf.merged(strength.prepared(merge(*lifted)), lifted, self.position)

        def reduce_without_shortcut(leaf: Leaf) -> list[Value]:
            if step.merge:
                return merged(leaf, step.merge)
            return leaf.combined(lifted, step.identity.results, combine)

        if step.shortcut:
            holds, *values = merged(leaf, step.shortcut)
            values = block.unless(
                holds, values, lambda rare: reduce_without_shortcut(leaf.again(rare))
            )
        else:
            values = reduce_without_shortcut(leaf)
        block.lines.append(f"{state.name} state;")
        state.write(block, "state", values)
        block.lines.append("if (follows) combine(states[slot], state); else states[slot] = state;")
        signature = f"reduce_leaf({_LEAF_PARAMETERS}, bool follows, {state.name}* states)"
        text += self.nest.over_tile(signature, halving.LEAF_HEAD, self.nest.slot_loop(block.lines))

        block = self._slot_block(number)
        block.values.update(
            zip(self.states[number], state.read_all(block, "states[slot]"), strict=True)
        )
        done = sum(map(len, self.saved[:number]))
        self.row.write(block, "rows[slot]", block.evaluate(self.saved[number]), done)
        if number + 1 == len(self.steps):
            values = block.evaluate(self.row_results)
            for array, value in zip(self.row_arrays, values, strict=True):
                array.store(block, "0", value)
        signature = f"finish(const Tile tile, const {state.name}* states, Row* rows)"
        loop = self.nest.slot_loop(block.lines)
        return text + self.nest.over_tile(signature, "const Cursor at = tile.at;", loop)

    def source(self) -> str:
        block = self._slot_block(len(self.steps))
        if self.late:
            Leaf(self.nest, block, self.elements, self.late).mapped(is_first=not self.steps)
        loop = streaming.slot_loop(self.nest, [array for _, array in self.late], block)
        methods = self.nest.over_tile(f"store_leaf({_LEAF_PARAMETERS})", halving.LEAF_HEAD, loop)
        states = [Struct(f"State{n}", step.state, block) for n, step in enumerate(self.steps)]
        methods += "".join(map(self._step, range(len(states)), self.steps, states))
        methods += halving.driver(
            [state.name for state in states],
            stores_elements=bool(self.late),
            even_leaves=self.nest.is_turned,  # so that none is shorter than a transpose
        )
        structs = [self.row, *states]
        size = " + ".join(f"sizeof({struct.name})" for struct in structs)
        types = [
            *(x.declaration() for x in structs),
            f"constexpr i64 SCRATCH_PER_SLOT = 64 + {size};",
        ]
        types += [prefetch.HELPERS, streaming.HELPERS]
        return framed(self.nest, "\n".join(types), methods)


@functools.lru_cache(maxsize=1024)
def _source(pipeline: FusedReduction, nest: Nest) -> str:
    return _Printer(pipeline, nest).source()


def _schedule(pipeline: FusedReduction, nest: Nest, layout: Layout, threads: int) -> Schedule:
    (across, repeats), wanted = slot_counts(nest, layout), wanted_tasks(threads)
    line, lines = layout.reduced[-1].size, math.prod(axis.size for axis in layout.reduced[:-1])
    slots = nest.slots
    # Rows that are interleaved in memory stay in one tile, or each tile would read them all.
    pairs = zip(layout.kept[-1].strides, layout.reduced[-1].strides, nest.arrays, strict=True)
    is_interleaved = any(0 < a < b for a, b, array in pairs if not array.is_virtual)
    if nest.is_turned or (nest.is_inner and not is_interleaved):
        rereads = len(pipeline.stages) + bool(pipeline.elements.results) > 1
        held = nest.slot_rows * (line * lines if rereads else line)
        slots = max(1, min(slots, _TILE_ELEMENTS // held))
    tiles, leaves, parts = repeats * ceil_div(across, slots), lines * ceil_div(line, nest.leaf), 1
    while tiles * parts < wanted and tiles * parts % threads and leaves // parts > halving.RUN:
        parts *= 2
    if tiles * parts < wanted and tiles * parts % threads:
        slots = max(1, min(slots, across * repeats * parts // wanted))
    return Schedule(slots, parts)


def _passes(step: Reduction) -> int:
    merge = step.shortcut or step.merge
    return len(stages(merge.results)) if merge else 2


def _cost_across_lanes(step: Reduction) -> int:
    if (merge := step.shortcut or step.merge) is None:
        return 8 * len(step.pairwise.nodes)
    return sum(20 if fold.op == "fold_add" else 50 for fold in merge.folds)


def _fold_count(step: Reduction) -> int:
    merge = step.shortcut or step.merge
    return len(merge.folds if merge else step.pairwise.nodes)


def _specialise(
    pipeline: FusedReduction,
    operands: Sequence[TensorMeta],
    dims: Dims,
    results: Sequence[TensorMeta],
) -> tuple[str, Nest, Layout]:
    pipeline = replace(pipeline, stages=tuple(map(guard_sums, pipeline.stages)))
    shape, count = operands[0].shape, len(pipeline.rows.results)
    rows = [over_rows(result, shape, dims) for result in results[:count]]
    arrays = real_arrays([*operands, *rows, *results[count:]])
    elements = range(len(real_arrays([*operands, *rows])), len(arrays))
    if any(step.lift.reads_position for step in pipeline.stages):
        places = position_array(shape, dims)
        if math.prod(shape[dim] for dim in dims) < 2**31 - 1:
            places.dtype = torch.int32
        arrays.append(places)
    layout = layout_of(arrays, dims)
    if not pipeline.stages and not dims:  # a map runs along its innermost axis
        layout = Layout(layout.kept[:-1] or layout.reduced, layout.kept[-1:])
    passes = sum(_passes(step) for step in pipeline.stages)
    parts = max((len(step.state) for step in pipeline.stages), default=1)
    needs = Needs(
        inner_cost=2 + 2 * passes,
        outer_cost=3 + 3 * passes,
        row_cost=8 + sum(map(_cost_across_lanes, pipeline.stages)),
        outer_registers=4 if parts <= 3 else 2,
        # Longer leaves combine less often, but rows a power of two apart share a set of L1.
        outer_leaf=8 if parts <= 3 else 16,
        state_parts=parts,
        band_cost=sum(4 * _passes(step) + 4 * _fold_count(step) for step in pipeline.stages)
        or None,
    )
    layout = arranged(layout, arrays, needs)
    nest = streaming.marked(choose_nest(layout, arrays, needs), layout, arrays, elements)
    return _source(pipeline, nest), nest, layout


def source_of_pipeline(
    pipeline: FusedReduction,
    operands: Sequence[TensorMeta],
    dims: Dims,
    results: Sequence[TensorMeta],
) -> str:
    return _specialise(pipeline, operands, dims, results)[0]


def plan_pipeline(
    pipeline: FusedReduction,
    operands: Sequence[TensorMeta],
    dims: Dims,
    results: Sequence[TensorMeta],
) -> Run:
    source, nest, layout = _specialise(pipeline, operands, dims, results)
    return launcher(
        source, nest, layout, functools.partial(_schedule, pipeline, nest, layout), results
    )
