"""Applies scalar functions to the elements that a thread visits, and stores their results."""

from collections.abc import Collection, Sequence

import torch

from .....meta import dtypes
from ....scalar import Expr, Function
from ....scalar.expr import POSITION, cast
from ..space import Array, IterationSpace
from .access import load_elements, store_elements
from .indexing import Element, Indexer, Vector
from .unrolling import Group, instantiate_exprs

type RowValues = Sequence[Sequence[Expr]]  # for each row of the thread


def are_half_precision(space: IterationSpace, arrays: Sequence[Array]) -> bool:
    """Return whether the largest floating-point `arrays` are all float16 or bfloat16."""
    floats = [array for array in arrays if array.dtype.is_floating_point]
    counts = [space.count_bytes(array) // array.dtype.itemsize for array in floats]
    largest = [x for x, count in zip(floats, counts, strict=True) if count == max(counts)]
    return bool(largest) and all(array.dtype in dtypes.HALVES for array in largest)


def list_tile_elements(indexer: Indexer, vectors: Sequence[Vector]) -> list[Element]:
    rows = range(indexer.tiling.rows_per_thread)
    return [x for vector in vectors for row in rows for x in indexer.list_elements(row, vector)]


def list_rows(indexer: Indexer) -> list[Element]:
    return [Element(row) for row in range(indexer.tiling.rows_per_thread)]


def load_row_operands(indexer: Indexer, functions: Sequence[Function]) -> None:
    """Load, ahead of any loop, the inputs of `functions` that have one value a row."""
    used = {index for function in functions for index in function.used}
    for index, array in enumerate(indexer.space.inputs):
        if index in used and array.is_per_row:
            load_elements(indexer, array, list_rows(indexer))


def apply_function(
    indexer: Indexer,
    function: Function,
    elements: Sequence[Element],
    known: RowValues = (),
    eviction_policy: str = "",
    fast_nodes: Collection[Expr] = (),
) -> dict[Element, list[Expr]]:
    """Return `function` of each of `elements`. It takes the inputs, then the row's `known`."""
    space = indexer.space
    columns: dict[Expr, list[Expr]] = {}
    for index in function.used:
        if index >= len(space.inputs):
            values = [known[element.row][index - len(space.inputs)] for element in elements]
        else:
            array = space.inputs[index]
            is_streamed = space.count_bytes(array) >= space.row_count * space.length
            values = load_elements(indexer, array, elements, eviction_policy * is_streamed)
        columns[function.args[index]] = values
    if function.reads_position:
        columns[POSITION] = [cast(indexer.get_position(x), torch.int64) for x in elements]
    return {
        element: instantiate_exprs(
            function.results, {k: v[i] for k, v in columns.items()}, fast_nodes
        )
        for i, element in enumerate(elements)
    }


def make_groups(
    indexer: Indexer, states: dict[Element, list[Expr]], row: int, vectors: Sequence[Vector]
) -> list[Group]:
    """Return the `states` of one row, with a group for each of `vectors`."""
    return [
        Group([states[element] for element in indexer.list_elements(row, vector)], vector.is_valid)
        for vector in vectors
    ]


def store_results(
    indexer: Indexer,
    arrays: Sequence[Array],
    results: dict[Element, list[Expr]],
    mask: str | None,
    eviction_policy: str = "",
) -> None:
    for index, array in enumerate(arrays):
        values = {element: values[index] for element, values in results.items()}
        store_elements(indexer, array, values, mask, eviction_policy)
