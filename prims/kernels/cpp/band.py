"""The banded nest, for short rows: a slot is as many rows as there are lanes.

Each pass runs along one row after another, and leaves a vector for each. One transposing reduction
then gives each row's result a lane of its own, so that what follows is done once a band.
"""

import contextlib
from collections.abc import Iterator, Sequence

from ...scalar import Expr, Function
from .nest import Nest
from .vector import Block, Value

LONGEST_ROW_VECTORS = 12  # so that a band stays in L1 from pass to pass


class _Group(Block):
    """A few rows of a band from row `r` on. Each sees its own lane of the band's values."""

    def __init__(self, band: Block, rows: int) -> None:
        super().__init__(band.lanes * rows, band.register_bytes, outer=band)
        self.band, self.rows = band, rows

    def known(self, node: Expr) -> Value | None:
        if node not in self.values and not node.is_const() and (value := self.band.known(node)):
            lane, count = value.lane, len(value.registers)
            lanes = f"(({lane}*){self.band.array(lane, count, value.registers)})"
            splats = [f"splat<{self.type(lane)}>({lanes}[r + {k}])" for k in range(self.rows)]
            self.values[node] = self.let(lane, [text for text in splats for _ in range(count)])
        return self.values.get(node)


@contextlib.contextmanager
def each_row(nest: Nest, slot: Block) -> Iterator[Block]:
    """A block that runs for each group of the slot's rows, with the pointers at its first."""
    if not nest.is_banded:
        yield slot
        return
    group = _Group(slot, nest.group_rows)
    for i in (array.index for array in nest.arrays if not array.is_per_row):
        group.lines.append(f"const auto p{i} = base{i} + (row + r) * slot_stride{i};")
    yield group
    slot.nest(f"for (i64 r = 0; r < SLOT_ROWS; r += {group.rows})", group)


class Partials:
    """A state for each row of a band, and room for the tree that joins their lanes."""

    def __init__(self, band: Block, like: Sequence[Value]) -> None:
        self.band, self.like = band, like
        self.names = [band.array(x.lane, 2 * band.lanes * len(x.registers)) for x in like]

    def at(self, place: str, rows: int = 1) -> list[Value]:
        def cells(name: str, count: int) -> tuple[str, ...]:
            return tuple(f"{name}[({place}) * {count} + {k}]" for k in range(rows * count))

        pairs = zip(self.names, self.like, strict=True)
        return [Value(x.lane, cells(name, len(x.registers))) for name, x in pairs]

    def joined(self, combine: Function) -> list[Value]:
        """Each step halves the lanes of two vectors' rows, and packs them into one."""
        band, step = self.band, self.band.inner(self.band.lanes)
        pairs = list(zip(self.at("2 * n"), self.at("2 * n + 1"), strict=True))
        evens = [step.rearranged(pair, lambda i: 2 * i) for pair in pairs]
        odds = [step.rearranged(pair, lambda i: 2 * i + 1) for pair in pairs]
        state = step.applied(combine.args, evens + odds, combine.results)
        step.assign(self.at("SLOT_ROWS + n"), state)
        band.lines.append("#pragma GCC unroll 16")
        band.nest("for (int n = 0; n < SLOT_ROWS - 1; n++)", step)
        return [band.let(x.lane, x.registers) for x in self.at("2 * SLOT_ROWS - 2")]
