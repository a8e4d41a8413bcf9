"""Generates the kernel of a scan, which reads its input once.

A thread reduces each of its runs, the lanes scan those totals, and the thread then scans each run
serially from its prefix. A program loops over a whole row, or else takes one tile and gets the
prefix of that tile from the other programs.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ....reduction import Reduction
from ....scalar import Expr
from ..program import Buffer
from ..space import IterationSpace
from ..tiling import Tiling
from .builder import KernelBuilder, Variables
from .collectives import Lanes, flatten_states, unflatten_states
from .elementwise import (
    apply_function,
    are_half_precision,
    list_tile_elements,
    load_row_operands,
    make_groups,
    store_results,
)
from .indexing import Element, Indexer, Vector
from .lookback import emit_lookback, take_ticket
from .unrolling import Group, State, Unroller


class _Run(NamedTuple):
    """Consecutive elements of one row in one thread."""

    row: int
    states: dict[Element, State]  # in the order of the scan
    prefix: State  # within the tile


class _ScannedTile(NamedTuple):
    runs: list[_Run]
    totals: list[State]  # for each row of the thread


class _Scanner:
    def __init__(self, indexer: Indexer, reduction: Reduction, exclusive: bool) -> None:
        self.indexer, self._exclusive = indexer, exclusive
        space, tiling = indexer.space, indexer.tiling
        is_half = all(are_half_precision(space, x) for x in (space.inputs, space.outputs))
        self.unroller = Unroller(reduction, is_half)
        self._rows = range(tiling.rows_per_thread)
        stride = tiling.stripe_lanes if tiling.is_inner else tiling.row_threads
        self._stripe = Lanes(indexer.builder, tiling.stripe_lanes, 1)
        self._stripes = Lanes(indexer.builder, tiling.lane_count // tiling.stripe_lanes, stride)

    def combine_rows(self, firsts: Sequence[State], seconds: Sequence[State]) -> list[State]:
        return list(map(self.unroller.combine_states, firsts, seconds))

    def scan_tile(self, vectors: Sequence[Vector]) -> _ScannedTile:
        """Load a tile, and compute the prefix of each run within it."""
        indexer, unroller, tiling = self.indexer, self.unroller, self.indexer.tiling
        elements = list_tile_elements(indexer, vectors)
        lifted = apply_function(indexer, unroller.reduction.lift, elements)
        runs: list[_Run] = []
        totals: list[State] = []
        for run in itertools.batched(vectors, tiling.get_run_size(len(vectors))):
            rows = [make_groups(indexer, lifted, row, run) for row in self._rows]
            if not tiling.peeled_array:  # only invalid elements follow an invalid element
                rows = [[Group(group.states) for group in groups] for groups in rows]
            lane_totals = list(map(unroller.merge_groups, rows))
            prefixes, run_totals = self._stripe.scan_states(unroller, lane_totals, True)
            if totals:
                prefixes = self.combine_rows(totals, prefixes)
            totals = self.combine_rows(totals, run_totals) if totals else run_totals
            for row, prefix in enumerate(prefixes):
                ordered = (x for vector in run for x in indexer.list_elements(row, vector))
                runs.append(_Run(row, {element: lifted[element] for element in ordered}, prefix))
        if self._stripes.count > 1:
            prefixes, totals = self._stripes.scan_states(unroller, totals)
            combine = unroller.combine_states
            runs = [run._replace(prefix=combine(prefixes[run.row], run.prefix)) for run in runs]
        return _ScannedTile(runs, totals)

    def store_tile(self, tile: _ScannedTile, prefixes: Sequence[State]) -> list[State]:
        """Store the results of a tile that follows `prefixes`, and return the next prefixes."""
        combine, finish = self.unroller.combine_states, self.unroller.reduction.finish
        results: dict[Element, list[Expr]] = {}
        for run in tile.runs:
            start = combine(prefixes[run.row], run.prefix)
            if len(start) == 1:  # as cheap, and it rounds only once at the size of the prefix
                within = itertools.accumulate(run.states.values(), combine)
                states = [start, *(combine(start, state) for state in within)]
            else:
                states = [*itertools.accumulate(run.states.values(), combine, initial=start)]
            for element, state in zip(run.states, states[not self._exclusive :], strict=False):
                results[element] = finish(*state)
        store_results(self.indexer, self.indexer.space.outputs, results, self.indexer.is_row_valid)
        return self.combine_rows(prefixes, tile.totals)


def _emit_whole_rows(scanner: _Scanner) -> None:
    indexer, unroller = scanner.indexer, scanner.unroller
    prefixes, edges = [unroller.identity] * indexer.tiling.rows_per_thread, indexer.get_edges()
    if edges:
        prefixes = scanner.store_tile(scanner.scan_tile(edges[:1]), prefixes)
    carried = Variables(indexer.builder, flatten_states(prefixes))

    def read_prefixes() -> list[State]:
        return unflatten_states(carried.read_values(), len(unroller.identity))

    for vectors in indexer.emit_tiles():
        tile = scanner.scan_tile(vectors)
        carried.assign_values(flatten_states(scanner.store_tile(tile, read_prefixes())))
    if edges:
        scanner.store_tile(scanner.scan_tile(edges[1:]), read_prefixes())


def _emit_one_tile(scanner: _Scanner, workspace: Buffer) -> None:
    indexer = scanner.indexer
    (vectors,), edges = indexer.emit_tiles(), indexer.get_edges()
    tiles = [scanner.scan_tile(x) for x in (edges[:1], vectors, edges[1:]) if x]
    totals = tiles[0].totals
    for tile in tiles[1:]:
        totals = scanner.combine_rows(totals, tile.totals)
    prefixes = emit_lookback(indexer, scanner.unroller, workspace, totals)
    for tile in tiles:
        prefixes = scanner.store_tile(tile, prefixes)


def generate_scan_kernel(
    reduction: Reduction,
    space: IterationSpace,
    tiling: Tiling,
    reverse: bool,
    exclusive: bool,
    workspace: Buffer | None,
) -> KernelBuilder:
    """Return the kernel. It needs a zeroed `workspace` if `tiling` splits the rows."""
    indexer = Indexer(space, tiling, reverse)
    indexer.select_program(take_ticket(indexer, workspace) if workspace else "tl.program_id(0)")
    load_row_operands(indexer, [reduction.lift])
    scanner = _Scanner(indexer, reduction, exclusive)
    if workspace:
        _emit_one_tile(scanner, workspace)
    else:
        _emit_whole_rows(scanner)
    return indexer.builder
