"""Gives each split of a row its prefix, within one launch and in a fixed order of operations.

The splits are the leaves of a tree whose nodes have one child for each lane. A split publishes its
total, and the last child of a node publishes that of the node. The prefix of a split is made of
the earlier siblings of it and of each of its ancestors. So it does not depend on timing.

The workspace is int64: a counter, then the totals by level, word, node and row. Each entry has 32
bits of a state and a flag, so one store publishes both and no fence is needed.
"""

from collections.abc import Sequence

import torch

from .....meta import dtypes
from ....reduction import Reduction
from ....scalar import Expr
from ....scalar.expr import apply, cast, const
from ...layout import ceil_div
from ..program import Buffer
from ..space import IterationSpace
from ..tiling import Tiling
from .builder import KernelBuilder, Variables
from .collectives import Lanes, bitcast_value, flatten_states, unflatten_states
from .indexing import Indexer
from .unrolling import State, Unroller

_WORD_BITS = const(32, torch.int64)
_WORD_MASK = const(2**32 - 1, torch.int64)
_FLAG = const(2**32, torch.int64)


def _count_nodes(space: IterationSpace, tiling: Tiling) -> list[int]:
    """Return the number of nodes at each level below the root, leaves first."""
    counts = [tiling.count_splits(space)]
    while counts[-1] > tiling.lane_count:
        counts.append(ceil_div(counts[-1], tiling.lane_count))
    return counts


def _count_words(reduction: Reduction) -> int:
    return sum(dtype.itemsize // 4 for dtype in reduction.state)


def count_workspace_entries(reduction: Reduction, space: IterationSpace, tiling: Tiling) -> int:
    row_count = tiling.count_row_blocks(space) * tiling.rows_per_block
    return 1 + sum(_count_nodes(space, tiling)) * _count_words(reduction) * row_count


def take_ticket(indexer: Indexer, workspace: Buffer) -> str:
    """Return the program's index in order of starting, so that it waits only for running ones."""
    pointer = indexer.builder.get_pointer(workspace)
    increment = f'tl.atomic_add({pointer}, 1, sem="relaxed").to(tl.int32)'
    return indexer.builder.emit_assignment(increment, stem="ticket")[0]


def _encode_entries(builder: KernelBuilder, components: Sequence[Expr]) -> list[Expr]:
    words = []
    for component in components:
        bits = cast(
            bitcast_value(builder, component, dtypes.bits_dtype(component.dtype)), torch.int64
        )
        words += [bits, apply("shr", bits, _WORD_BITS)][: component.dtype.itemsize // 4]
    return [apply("or", apply("and", word, _WORD_MASK), _FLAG) for word in words]


def _decode_entries(
    builder: KernelBuilder, entries: Sequence[Expr], component_dtypes: Sequence[torch.dtype]
) -> list[Expr]:
    words, components = iter(entries), []
    for dtype in component_dtypes:
        bits = next(words)
        if dtype.itemsize == 8:
            bits = apply(
                "or", apply("and", bits, _WORD_MASK), apply("shl", next(words), _WORD_BITS)
            )
        components.append(bitcast_value(builder, cast(bits, dtypes.bits_dtype(dtype)), dtype))
    return components


def _wait_for_entries(builder: KernelBuilder, addresses: Sequence[str], mask: str) -> list[Expr]:
    """Spin until the entries at `addresses` are published, where `mask` is true."""
    entries = Variables(builder, [_FLAG] * len(addresses))
    (is_ready,) = builder.emit_assignment("tl.full([], 0, tl.int32)", stem="is_ready")
    with builder.open_block(f"while {is_ready} == 0:"):
        loads = [f"tl.load({x}, {mask}, {_FLAG.value}, volatile=True)" for x in addresses]
        names = [builder.emit_assignment(load)[0] for load in loads]
        entries.assign_values([builder.bind_leaf(name, torch.int64) for name in names])
        builder.write_line(f"{is_ready} = tl.min((({' & '.join(names)}) >> 32).to(tl.int32), 0)")
    return entries.read_values()


def emit_lookback(
    indexer: Indexer, unroller: Unroller, workspace: Buffer, totals: Sequence[State]
) -> list[State]:
    """Publish the `totals` of this split of each row, and return the states before the split."""
    builder, space, tiling = indexer.builder, indexer.space, indexer.tiling
    lanes, radix = Lanes.from_indexer(indexer), tiling.lane_count
    row_threads = tiling.count_row_blocks(space) * tiling.row_threads
    node_stride = builder.get_scalar("node_stride", row_threads, is_wide=True)
    row_thread = f"{indexer.row_block} * {tiling.row_threads} + {indexer.row_thread}"
    level_start = builder.name_value(f"{builder.get_pointer(workspace)} + 1 + ({row_thread})")
    word_count = _count_words(unroller.reduction) * len(totals)
    state_dtypes = unroller.reduction.state * len(totals)
    node, publishes = indexer.split, builder.name_value(f"{indexer.lane} == 0")
    prefixes: list[State] = []
    for level, node_count in enumerate(_count_nodes(space, tiling)):
        word_stride = builder.get_scalar(f"word_stride{level}", node_count * row_threads, True)
        planes = [
            builder.name_value(f"{level_start} + {word} * {word_stride}")
            for word in range(word_count)
        ]
        level_start = builder.name_value(f"{level_start} + {word_count} * {word_stride}")
        own = [*map(unroller.combine_states, prefixes, totals)] if prefixes else totals
        entries = builder.emit_exprs(_encode_entries(builder, flatten_states(own)))
        for plane, entry in zip(planes, entries, strict=True):
            address = f"{plane} + {node} * {node_stride}"
            builder.write_line(f'tl.atomic_xchg({address}, {entry}, {publishes}, sem="relaxed")')
        child_index = builder.name_value(f"{node} % {radix}")
        sibling = builder.name_value(f"({node} - {child_index} + {indexer.lane}) * {node_stride}")
        is_earlier = builder.name_value(f"{indexer.lane} < {child_index}")
        loaded = _wait_for_entries(
            builder, [f"{plane} + {sibling}" for plane in planes], is_earlier
        )
        siblings = [
            unroller.mask_state(builder.bind_leaf(is_earlier, torch.bool), state)
            for state in unflatten_states(
                _decode_entries(builder, loaded, state_dtypes), len(totals[0])
            )
        ]
        _, earlier = lanes.scan_states(unroller, siblings)
        prefixes = [*map(unroller.combine_states, earlier, prefixes)] if prefixes else earlier
        publishes = builder.name_value(
            f"tl.where({child_index} == {radix - 1}, {publishes}, False)"
        )
        node = builder.name_value(f"{node} // {radix}")
    return prefixes
