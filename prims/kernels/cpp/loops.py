"""The loops over elements `lo` to `hi` of a row, or in the outer nest of a vector of rows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...scalar import Expr, Function
from ...scalar.expr import arguments
from .access import Array
from .nest import Nest
from .vector import Block, Value

_MOST_COPIES = 4  # of an accumulator, to hide the latency of an update
SPARE = 1_000_000  # argument numbers past any function's own


class Pass(NamedTuple):
    identity: Sequence[Expr]
    terms: Sequence[Expr]
    combine: Function


class Trip(NamedTuple):
    """One trip of a loop along a row."""

    block: Block
    place: str  # of its first element
    fresh: Value | None = None  # the lanes that no earlier trip has seen, unless all


def _update(block: Block, accumulator: Expr, result: Expr) -> Value:
    """Print `result`, in fewer instructions where it is one op on the accumulator and a term."""
    if result.dtype.is_floating_point and result.args and result.args[0] is accumulator:
        match result.op, result.args[-1]:
            case "add", Expr(op="mul") as term:
                operands = block.evaluate([*term.args, accumulator])
                return block.each(operands[0].lane, "multiply_add({0}, {1}, {2})", *operands)
            case "max", Expr(op="abs"):
                operands = block.evaluate(result.args)
                return block.each(operands[0].lane, "larger_bits({0}, {1})", *operands)
    return block.evaluate([result])[0]


def _updated(trip: Trip, one: Pass, state: Sequence[Value]) -> list[Value]:
    block = trip.block
    own = arguments(one.combine.dtypes, SPARE + 1)
    block.values.update(zip(own, state, strict=True))
    updated = list(map(functools.partial(_update, block), own, one.combine(*own, *one.terms)))
    if trip.fresh:
        return [block.select(trip.fresh, new, old) for new, old in zip(updated, state, strict=True)]
    return updated


class Loops:
    """Prints loops into `block`. `elements` are the arrays that vary along a row."""

    def __init__(self, nest: Nest, block: Block, elements: Mapping[Expr, Array]) -> None:
        self.nest, self.block, self.elements = nest, block, elements
        block.lines.append("i = lo;")

    def _trip(self, copies: int, place: str) -> Trip:
        def fetch(block: Block, leaf: Expr) -> Value:
            return self.nest.load(block, self.elements[leaf], place)

        return Trip(self.block.inner(self.block.lanes * copies, fetch), place)

    def _copies(self, registers: int) -> int:
        """How many vectors one trip of the inner nest's main loop takes."""
        spare = 8 if self.nest.register_bytes == 64 else 4  # of 32 registers, or of 16
        fitting = 1 << min(_MOST_COPIES, max(1, spare // registers)).bit_length() - 1
        return fitting if self.nest.is_unrolled else 1

    def _last_trip(self) -> Trip:
        """The ragged end of a row steps back over lanes already seen, and masks them."""
        lanes = self.nest.lanes
        trip = self._trip(1, "last")
        ramp = f"build<{trip.block.type('i32')}>([](int lane) {{ return lane; }})"
        trip.block.lines.append(f"const i64 last = hi - {lanes};")
        seen = f"i32((lo - hi) & {lanes - 1})"
        fresh = trip.block.let("i32", [f"{ramp} >= {seen}"] * self.nest.group_rows)
        return trip._replace(fresh=fresh)

    def _loop(self, copies: int, body: Callable[[Trip], None]) -> None:
        stride = copies * (self.nest.lanes if self.nest.is_inner else 1)
        trip = self._trip(copies, "i")
        body(trip)
        self.block.nest(f"for (; i + {stride} <= hi; i += {stride})", trip.block)

    def visit(self, body: Callable[[Trip], None]) -> None:
        """Print `body` for the elements that are left."""
        self._loop(1, body)
        if self.nest.is_inner:
            last = self._last_trip()
            body(last)
            self.block.nest("if (i < hi)", last.block)

    def fold(self, one: Pass, prepare: Callable[[Trip], None]) -> list[Value]:
        """Each lane's own state. `prepare` starts each trip."""
        block, combine = self.block, one.combine
        state = block.evaluate(one.identity)
        copies = self._copies(sum(len(part.registers) for part in state))

        def updating(variables: Sequence[Value]) -> Callable[[Trip], None]:
            def body(trip: Trip) -> None:
                prepare(trip)
                trip.block.assign(variables, _updated(trip, one, variables))

            return body

        sets = [[block.variable(part) for part in state] for _ in range(copies)]
        if copies > 1:
            wide = list(map(Value.joined, zip(*sets, strict=True)))
            self._loop(copies, updating(wide))
        while len(sets) > 1:
            joined = self._by_lane(combine, sets.pop(0) + sets.pop(0))
            sets.append([block.variable(part) for part in joined])
        self.visit(updating(sets[0]))
        return sets[0]

    def across_lanes(self, state: list[Value], combine: Function) -> list[Value]:
        """The lanes' states joined, in every lane."""
        distance = self.nest.lanes // 2
        while distance:
            partner = [self.block.rearranged([part], distance.__xor__) for part in state]
            state = self._by_lane(combine, state + partner)
            distance //= 2
        return [Value(part.lane, part.registers[:1] * len(part.registers)) for part in state]

    def _by_lane(self, combine: Function, both: list[Value]) -> list[Value]:
        block = self.block.inner(self.block.lanes)  # not uniform: the lanes still differ
        block.lines = self.block.lines
        return block.applied(combine.args, both, combine.results)
