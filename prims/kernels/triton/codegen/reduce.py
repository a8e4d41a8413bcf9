"""Generates the kernel of a FusedReduction, and so of a map and of a reduce.

Each thread keeps a state through the loop over the tiles, and the lanes of a row combine theirs
once, after it. A row of one tile is loaded once for all the stages.
"""

import functools
from collections.abc import Collection, Sequence

import torch

from .....meta import dtypes
from ....reduction import Reduction
from ....scalar import Expr, Function
from ....scalar.expr import apply, cast
from ...fused_reduction import FusedReduction
from ..space import IterationSpace
from ..tiling import Tiling
from .builder import KernelBuilder, Variables
from .collectives import Lanes, flatten_states, unflatten_states
from .elementwise import (
    apply_function,
    are_half_precision,
    list_rows,
    list_tile_elements,
    load_row_operands,
    make_groups,
    store_results,
)
from .indexing import Element, Indexer, Vector
from .state import make_shortcut_reduction
from .unrolling import Group, State, Unroller


class _LoopState:
    """The states of a thread's rows in a loop. Components that every row has in common, such as a
    count, share a variable, so that what is computed from them is computed once.
    """

    def __init__(self, builder: KernelBuilder, reduction: Reduction, row_count: int) -> None:
        size, join = len(reduction.state), reduction.merge or reduction.pairwise
        shared = {index for index, x in enumerate(reduction.lift.results) if x.is_const()}
        while unshared := {
            index
            for index in shared
            if any(i % size not in shared for i in join.select_results([index]).used)
        }:
            shared -= unshared
        self._slots = [
            [(0 if index in shared else row, index) for index in range(size)]
            for row in range(row_count)
        ]
        self._distinct = list(dict.fromkeys(slot for slots in self._slots for slot in slots))
        identity = reduction.identity.results
        self._variables = Variables(builder, [identity[index] for _, index in self._distinct])

    def read_values(self) -> list[State]:
        values = dict(zip(self._distinct, self._variables.read_values(), strict=True))
        return [[values[slot] for slot in slots] for slots in self._slots]

    def assign_values(self, states: Sequence[State]) -> None:
        self._variables.assign_values([states[row][index] for row, index in self._distinct])


class _RowReducer:
    """Emits the stages and the outputs of `fused` for the rows that `indexer` has selected."""

    def __init__(self, indexer: Indexer, fused: FusedReduction) -> None:
        self.indexer, self.fused, self.builder = indexer, fused, indexer.builder
        self._lanes = Lanes.from_indexer(indexer)
        self._rows = range(indexer.tiling.rows_per_thread)
        self._known: list[list[Expr]] = [[] for _ in self._rows]
        self._has_fast_exp = are_half_precision(indexer.space, indexer.space.inputs)
        self._early_outputs, self._late_outputs = fused.partition_elements()
        self._remaining_passes = len(fused.stages) + bool(self._late_outputs)
        self._rereads_memory = indexer.tiling.has_loop and self._remaining_passes > 1

    def apply_to_vectors(
        self, function: Function, vectors: Sequence[Vector], fast_nodes: Collection[Expr] = ()
    ) -> dict[Element, list[Expr]]:
        policy = "evict_last" if self._remaining_passes > 1 else "evict_first"
        policy *= self._rereads_memory
        elements = list_tile_elements(self.indexer, vectors)
        return apply_function(self.indexer, function, elements, self._known, policy, fast_nodes)

    def _store_elements(self, indices: Sequence[int], vectors: Sequence[Vector]) -> None:
        """Store the element outputs at `indices`."""
        indexer, fused = self.indexer, self.fused
        function = fused.elements.select_results(indices)
        arrays = [indexer.space.outputs[len(fused.rows.results) + index] for index in indices]
        fast_nodes = set(function.nodes) if set(function.dtypes) <= dtypes.HALVES else set[Expr]()
        # A value that a stage also computes must have the same bits in both.
        fast_nodes -= {node for stage in fused.stages for node in stage.lift.nodes}
        results = self.apply_to_vectors(function, vectors, fast_nodes)
        policy = "evict_first" * self._rereads_memory
        store_results(indexer, arrays, results, indexer.is_row_valid, policy)

    def _lift_vectors(self, reduction: Reduction, vectors: Sequence[Vector]) -> list[list[Group]]:
        states = self.apply_to_vectors(reduction.lift, vectors)
        self._store_elements(self._early_outputs, vectors)
        return [make_groups(self.indexer, states, row, vectors) for row in self._rows]

    def _reduce_split(self, reduction: Reduction, is_fallback: bool = False) -> list[State]:
        """Return the state of the program's split of each row, in all its lanes."""
        indexer, unroller = self.indexer, Unroller(reduction, self._has_fast_exp)
        edges, length = indexer.get_edges(), None
        if is_fallback or indexer.tiling.has_loop:
            edge_groups = self._lift_vectors(reduction, edges)  # their loads overlap the loop
            carried = _LoopState(self.builder, reduction, len(self._rows))
            for tile in indexer.emit_small_tiles() if is_fallback else indexer.emit_tiles():
                pairs = zip(self._lift_vectors(reduction, tile), carried.read_values(), strict=True)
                carried.assign_values(
                    [unroller.merge_groups([*new, Group([old])]) for new, old in pairs]
                )
            pairs = zip(edge_groups, carried.read_values(), strict=True)
            rows = [[Group([state]), *groups] for groups, state in pairs]
        else:
            (tile,) = indexer.emit_tiles()
            rows = self._lift_vectors(reduction, [*tile, *edges])
            if indexer.split_count > 1:  # the last split of a peeled row may be empty
                rows = [[*groups, Group([unroller.identity])] for groups in rows]
            else:
                zeros = f"tl.zeros({self.builder.shape}, tl.int32)"
                length = f"({zeros} + {indexer.get_length()}).to(tl.int32)"
                length = self.builder.bind_leaf(length, torch.int32)
        self._early_outputs = []
        if reduction.merge:
            return unroller.merge_rows(rows, self._lanes.fold_values, length)
        return self._lanes.combine_states(unroller, list(map(unroller.merge_groups, rows)))

    def _reduce_stage(self, stage: Reduction) -> list[State]:
        """Try the shortcut. If it is invalid in any row of the program, start again by `merge`."""
        if stage.shortcut is None:
            return self._reduce_split(stage)
        builder, shortcut = self.builder, make_shortcut_reduction(stage)
        results = [shortcut.finish(*state) for state in self._reduce_split(shortcut)]
        is_valid = functools.reduce(functools.partial(apply, "and"), [x[0] for x in results])
        states = Variables(builder, flatten_states([x[1:] for x in results]))
        (flag,) = builder.emit_exprs([cast(is_valid, torch.int32)])
        with builder.open_block(f"if tl.min({flag}, 0) == 0:"):
            states.assign_values(flatten_states(self._reduce_split(stage, is_fallback=True)))
        return unflatten_states(states.read_values(), len(stage.state))

    def emit_rows(self) -> None:
        indexer, fused = self.indexer, self.fused
        load_row_operands(indexer, [*(x.lift for x in fused.stages), fused.rows, fused.elements])
        for stage in fused.stages:
            for known, state in zip(self._known, self._reduce_stage(stage), strict=True):
                known += stage.finish(*state)
            self._remaining_passes -= 1
        if arrays := indexer.space.outputs[: len(fused.rows.results)]:
            results = apply_function(indexer, fused.rows, list_rows(indexer), self._known)
            mask = self.builder.name_value(f"{indexer.is_row_valid} & ({indexer.lane} == 0)")
            store_results(indexer, arrays, results, mask)
        if self._late_outputs:
            for tile in indexer.emit_tiles():
                self._store_elements(self._late_outputs, tile)
            self._store_elements(self._late_outputs, indexer.get_edges())


def _emit_with_columns(indexer: Indexer, fused: FusedReduction, columns: Reduction) -> None:
    """Loop over row blocks, and keep the state of each of the thread's columns.

    The last outputs take those states, with one split for each program.
    """
    builder, tiling, space = indexer.builder, indexer.tiling, indexer.space
    (tile,) = indexer.emit_tiles()
    elements, unroller = list_tile_elements(indexer, tile), Unroller(columns, False)
    carried = Variables(builder, unroller.identity * len(elements))
    block_count = builder.get_scalar("row_block_count", tiling.count_row_blocks(space))
    options = f", num_stages={tiling.pipeline_stages}" * (tiling.pipeline_stages > 1)
    row_blocks = f"tl.range(tl.program_id(0), {block_count}, tl.num_programs(0){options})"
    with builder.open_block(f"for row_block in {row_blocks}:"):
        indexer.select_rows("row_block")
        reducer = _RowReducer(indexer, fused)
        reducer.emit_rows()
        is_valid = None
        if space.row_count % tiling.rows_per_block:
            is_valid = builder.bind_leaf(indexer.is_row_valid, torch.bool)
        lifted = reducer.apply_to_vectors(columns.lift, tile).values()
        pairs = zip(
            unflatten_states(carried.read_values(), len(columns.state)), lifted, strict=True
        )
        merged = [
            unroller.merge_groups([Group([old]), Group([new], is_valid)]) for old, new in pairs
        ]
        carried.assign_values(flatten_states(merged))
    groups = [
        [Group([state])] for state in unflatten_states(carried.read_values(), len(columns.state))
    ]
    states = unroller.merge_rows(
        groups, Lanes(builder, tiling.row_threads, tiling.lane_count).fold_values
    )
    indexer.select_rows("0")
    indexer.split = "tl.program_id(0)"
    arrays, mask = (
        space.outputs[-len(columns.state) :],
        builder.name_value(f"{indexer.row_thread} == 0"),
    )
    store_results(indexer, arrays, dict(zip(elements, states, strict=True)), mask)


def generate_fused_kernel(
    fused: FusedReduction, space: IterationSpace, tiling: Tiling
) -> KernelBuilder:
    """Return the kernel for `fused`. Each program reduces only its own split of a row."""
    indexer = Indexer(space, tiling)
    if fused.columns:
        _emit_with_columns(indexer, fused, fused.columns)
    else:
        indexer.select_program("tl.program_id(0)")
        _RowReducer(indexer, fused).emit_rows()
    return indexer.builder
