"""Prints the innermost loops: a Monoid, or a map, over one leaf of a slot's rows.

A leaf is elements `lo` to `hi` of the innermost reduced axis. It fits in the L1 cache, so a `merge`
takes each of its passes over it in turn, and memory is still read once.
"""

from collections.abc import Callable, Mapping, Sequence

import torch

from ...scalar import Expr, Function
from ...scalar.expr import apply, arg, arguments, fold_identity, walk
from ...scalar.function import stages, varying
from ...scalar.table import FOLDS
from . import band, prefetch, strength, turning
from .access import Array, unrounded
from .loops import SPARE, Loops, Pass, Trip
from .nest import Nest
from .vector import Block, Value, lane_type

_CHEAP_OPS = 6  # a lift that costs no more in all the later passes is redone, not kept
_LENGTH = arg(SPARE, torch.int32)


def common_parts(roots: Sequence[Expr], elements: Sequence[Expr]) -> list[Expr]:
    """The largest parts of `roots` that are the same for every element of a row."""
    varies = varying(roots, elements)
    return [
        x for x in walk(roots, lambda x: x not in varies) if x not in varies and not x.is_const()
    ]


class Leaf:
    """`elements` are the arrays that vary along a row. The first pass stores `outputs`."""

    def __init__(
        self,
        nest: Nest,
        block: Block,
        elements: Mapping[Expr, Array],
        outputs: Sequence[tuple[Expr, Array]],
    ) -> None:
        self.nest, self.block, self.elements, self.outputs = nest, block, elements, outputs
        self.prefetches = True

    def again(self, block: Block) -> "Leaf":
        """The same elements, once they are in the cache and the outputs are stored."""
        leaf = Leaf(self.nest, block, self.elements, [])
        leaf.prefetches = False
        return leaf

    def _store_outputs(self, trip: Trip) -> None:
        for result, array in self.outputs:
            (value,) = trip.block.evaluate([unrounded(result)])
            self.nest.store(trip.block, array, trip.place, value)
            if not trip.fresh:
                trip.block.lines += prefetch.for_writing(self.nest, array, trip.block.lanes)

    def mapped(self, *, is_first: bool) -> None:
        """Store the outputs, and reduce nothing. If it `is_first`, no step has read the leaf."""
        roots = [unrounded(result) for result, _ in self.outputs]
        self._hoist(roots)
        self._turn_in(roots)

        def body(trip: Trip) -> None:
            if is_first:
                self._prefetch(trip, roots, 0, 1)
            self._store_outputs(trip)

        with (
            turning.writing(self.block, [array for _, array in self.outputs]),
            band.each_row(self.nest, self.block) as row,
        ):
            Loops(self.nest, row, self.elements).visit(body)

    def _hoist(self, roots: Sequence[Expr]) -> None:
        self.block.evaluate(common_parts(roots, list(self.elements)))

    def _turn_in(self, roots: Sequence[Expr]) -> None:
        read = walk(roots, lambda node: self.block.known(node) is not None)
        turning.read(self.block, [self.elements[x] for x in read if x in self.elements])

    def combined(
        self, lifted: Sequence[Expr], identity: Sequence[Expr], combine: Function
    ) -> list[Value]:
        """The leaf's state under a Monoid that has only a `combine`."""
        self._turn_in(lifted)
        one = Pass(identity, lifted, combine)
        state = self._run(one, lambda trip: self._prefetch(trip, lifted, 0, 1))
        if not self.block.uniform:
            return state
        return [self.block.rearranged([part], lambda _: 0) for part in state]

    def merged(
        self, folded: Sequence[Expr], lifted: Sequence[Expr], position: Expr | None
    ) -> list[Value]:
        """The leaf's state, given as folds over its elements."""
        roots = strength.leaf_folds(folded, _LENGTH, position)
        self.block.values[_LENGTH] = self.block.splat("i32", "hi - lo")
        self._turn_in(roots)
        passes = stages(roots, lambda node: self.block.known(node) is not None)
        kept = self._worth_keeping(lifted, passes)
        self._hoist([*kept, *(unrounded(result) for result, _ in self.outputs)])
        for number, folds in enumerate(passes):
            both = arguments([fold.dtype for fold in folds] * 2)
            joined = [
                apply(FOLDS[x.op], p, q)
                for x, p, q in zip(folds, both, both[len(folds) :], strict=False)
            ]
            identity = [fold_identity(fold.op, fold.dtype) for fold in folds]
            terms = [fold.args[0] for fold in folds]

            def prepare(trip: Trip, number: int = number) -> None:
                self._share(trip, kept, is_first=number == 0)
                if number == 0:
                    self._store_outputs(trip)
                self._prefetch(trip, lifted, number, len(passes))

            state = self._run(Pass(identity, terms, Function.over(both, joined)), prepare)
            self.block.values.update(zip(folds, state, strict=True))
        return self.block.evaluate(roots)

    def _worth_keeping(
        self, lifted: Sequence[Expr], passes: Sequence[Sequence[Expr]]
    ) -> dict[Expr, str]:
        """Declare buffers for the lifted values that later passes should not work out again."""
        later = set(
            walk([fold.args[0] for folds in passes[1:] for fold in folds], lambda x: x.op in FOLDS)
        )
        varies = varying(lifted, list(self.elements))
        kept = []
        for node in dict.fromkeys(x for x in lifted if x in later and x in varies):
            below = [x for x in walk([node]) if x in varies]
            reads = [self.elements[x] for x in below if x in self.elements]
            # The outer nest's rows may be a power of two apart, and so evict each other from L1.
            is_slow = any(
                array.step not in (0, 1) or (array.step and not self.nest.is_inner)
                for array in reads
                if not (array.is_virtual or array.turn)
            )
            work = len(below) + 2 * sum(array.dtype.itemsize < 4 for array in reads)
            if is_slow or work * (len(passes) - 1) > _CHEAP_OPS:
                kept.append(node)
        trips = self.nest.leaf // (1 if self.nest.slot_rows > 1 else self.nest.lanes)
        lanes = {node: lane_type(node.dtype) for node in kept}
        return {
            node: self.block.array(lane, trips * len(self.block.starts(lane)))
            for node, lane in lanes.items()
        }

    def _share(self, trip: Trip, kept: Mapping[Expr, str], *, is_first: bool) -> None:
        before = "i - lo" if self.nest.is_inner else f"(i - lo) * {self.nest.lanes}"
        if self.nest.is_banded:
            padded = f"((hi - lo + {self.nest.lanes - 1}) & -{self.nest.lanes})"
            before = f"r * {padded} + (i - lo) * {self.nest.group_rows}"
        for node, name in kept.items():
            lane = lane_type(node.dtype)
            first = f"(({trip.block.type(lane)}*)(({lane}*){name} + {before}))"
            places = [f"{first}[{r}]" for r in range(len(trip.block.starts(lane)))]
            if is_first:
                (value,) = trip.block.evaluate([node])
                trip.block.lines += map("{} = {};".format, places, value.registers)
            else:
                trip.block.values[node] = trip.block.let(lane, places)

    def _prefetch(self, trip: Trip, roots: Sequence[Expr], number: int, passes: int) -> None:
        for leaf in walk(roots):
            if leaf in self.elements and self.prefetches and not trip.fresh:
                array, lanes = self.elements[leaf], trip.block.lanes
                trip.block.lines += prefetch.statements(self.nest, array, lanes, number, passes)

    def _run(self, one: Pass, prepare: Callable[[Trip], None]) -> list[Value]:
        """Each row's state after one pass."""
        self._hoist(one.terms)
        if self.nest.is_banded:
            partials = band.Partials(self.block, self.block.evaluate(one.identity))
            with band.each_row(self.nest, self.block) as row:
                state = Loops(self.nest, row, self.elements).fold(one, prepare)
                row.assign(partials.at("r", self.nest.group_rows), state)
            return partials.joined(one.combine)
        loops = Loops(self.nest, self.block, self.elements)
        state = loops.fold(one, prepare)
        return loops.across_lanes(state, one.combine) if self.nest.is_inner else state
