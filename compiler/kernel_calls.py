"""Turns a Region into a call of one of our ops, and puts that call into the graph."""

import json
import logging
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Node

from ..meta import Dims, memory_order
from ..prims.kernels.fused_reduction import FusedReduction, side_by_side
from ..prims.kernels.interface import KernelSpec
from ..prims.kernels.triton import TritonBackend
from ..prims.prim import Prim
from ..prims.reduction import Reduction
from ..prims.scalar import Expr, Function
from ..prims.scalar.expr import walk
from ..prims.scalar.function import pairs
from . import inductor_private, nodes, replacement
from .fused import FUSED, FUSED_SCAN, PLANNED, SPEC_FACTORIES, Wiring, encode_text
from .gpu_config import get_triton_backend
from .growth import Outputs
from .loops import Loops, flatten_placement
from .nodes import value
from .region import Member, Region, get_items_read_outside, items

log = logging.getLogger("primrefs")


class KernelCall(NamedTuple):
    op: Any  # an OpOverload of fused.py
    operands: Sequence[Node]
    texts: Sequence[str]
    replaced: Mapping[int, Node]  # for the index of a result, the node whose users it takes over
    obsolete: set[Node]  # erased if they have no users left

    def is_static(self) -> bool:
        return all(nodes.has_static_layout(value(x)) for x in self.operands)

    def _get_static_spec(self) -> tuple[TritonBackend, KernelSpec] | None:
        """Return None unless the call is on a GPU, with sizes that are known."""
        values = list(map(value, self.operands))
        backend = get_triton_backend(values[0].device)
        if backend is None or not self.is_static():
            return None
        spec = SPEC_FACTORIES[self.op](values, *self.texts)
        return spec and (backend, spec)

    def has_kernel(self) -> bool:
        found = self._get_static_spec()
        return found is None or found[0].choose_config(found[1]) is not None

    def count_loaded_bytes(self) -> int:
        """Return the bytes that the launches load on a GPU, or 0 if that is unknown."""
        found = self._get_static_spec()
        program = found and found[0].generate_program(found[1])
        return sum(launch.loaded_bytes for launch in program.launches) if program else 0

    def insert(self, anchor: Node) -> None:
        graph = anchor.graph
        with graph.inserting_before(anchor):
            texts = map(encode_text, self.texts)
            call = replacement.insert_call(graph, self.op, list(self.operands), *texts)
            for index, old in self.replaced.items():
                result = replacement.insert_call(graph, operator.getitem, call, index)
                old.replace_all_uses_with(replacement.insert_reshape(result, value(old).shape))
        inductor_private.stable_topological_sort(graph)
        replacement.erase_unused(self.obsolete)


def _combine_members(
    members: Sequence[Member], known: Sequence[Expr], read: set[Expr]
) -> tuple[Reduction, list[Expr]]:
    """Return one Monoid over `known` with the results of `members` that are `read`, and those."""
    parts, results = [], []
    for member in members:
        finished = pairs(member.results, member.reduction.finish.results)
        used = [x for x in member.results if x in read]
        reduction = member.reduction.finishing([finished[x] for x in used]).pruned()
        parts.append(
            replace(reduction, lift=Function.over(known, reduction.lift(*member.operands)))
        )
        results += used
    return side_by_side(parts) if len(parts) > 1 else parts[0], results


def _make_stages(
    members: Sequence[Member], operands: list[Expr], roots: list[Expr]
) -> tuple[list[Reduction], list[Expr]]:
    """The members as the fewest passes, without the results that nothing reads.

    Also gives what the arguments of the FusedReduction's outputs stand for.
    """
    read = set(walk([*roots, *(x for member in members for x in member.operands)]))
    depth_of: dict[Expr, int] = {}
    siblings: dict[tuple[int, int], list[Member]] = {}
    for number, member in enumerate(members, 1):
        depth = 1 + max(depth_of.get(x, 0) for x in walk(member.operands))
        depth_of |= dict.fromkeys(member.results, depth)
        if not read.isdisjoint(member.results):
            siblings.setdefault((depth, 0 if member.reduction.merge else number), []).append(member)
    stages, known = [], list(operands)
    for key in sorted(siblings):
        stage, results = _combine_members(siblings[key], known, read)
        stages.append(stage)
        known += results
    return stages, known


def _get_memory_order(node: Node, loops: Loops) -> Dims:
    """Return the order of the loop dims in which `node` lies in memory."""
    placement = loops.place(value(node).shape, loops.all_dims)
    assert placement is not None
    order = memory_order(value(node))
    if len(placement) == len(loops.shape) and all(
        dims in ((), (dim,)) for dim, dims in enumerate(placement)
    ):
        return order
    unit_dims = (dim for dim in range(len(loops.shape)) if dim not in loops.all_dims)
    return (*unit_dims, *flatten_placement(placement[dim] for dim in order))


def _make_wiring(
    region: Region, operands: Sequence[Expr], written: Sequence[Node]
) -> Wiring | None:
    """Return None if the operands leave the length of a loop unknown."""
    loops, sources = region.loops, [region.sources[x] for x in operands]
    placements = [placement for _, placement in sources]
    indexed_dims = {dim for placement in placements for dim in flatten_placement(placement)}
    if not operands or not (loops.merges_dims or indexed_dims == set(loops.all_dims)):
        return None
    shape = [
        1 if dim not in loops.all_dims else size if type(size) is int else None
        for dim, size in enumerate(loops.shape)
    ]
    orders = [_get_memory_order(node, loops) for node in written]
    return Wiring(shape, loops.dims, placements, orders, not nodes.has_matmuls(sources[0][0].graph))


def make_fused_call(region: Region, outputs: Outputs) -> KernelCall | None:
    rows = get_items_read_outside(region, region.members) | outputs.rows
    columns = get_items_read_outside(region, region.columns)
    operands = region.operands(outputs.exprs)
    if not (wiring := _make_wiring(region, operands, list(outputs.elements))):
        return None
    lifted = [x for member in region.columns for x in member.operands]
    stages, known = _make_stages(
        region.members, operands, [*rows.values(), *outputs.exprs, *lifted]
    )
    column_reduction, column_results = (
        _combine_members(region.columns, known, set(columns.values())) if columns else (None, [])
    )
    fused = FusedReduction(
        tuple(stages),
        Function.over(known, list(rows.values())),
        Function.over(known, list(outputs.elements.values())),
        column_reduction,
    )
    column_items = {result: item for item, result in columns.items()}
    replaced = [*rows, *outputs.elements, *(column_items[x] for x in column_results)]
    reductions = [member.node for member in (*region.members, *region.columns)]
    return KernelCall(
        FUSED,
        [region.sources[x][0] for x in operands],
        (fused.text, wiring.text),
        dict(enumerate(replaced)),
        {*region.covered, *reductions, *(item for node in reductions for item in node.users)},
    )


def make_scan_call(region: Region, scan: Node) -> KernelCall | None:
    """The nodes of `region` that produce the operands of `scan` become part of its `lift`."""
    reduction, terms = nodes.reduction_of(scan).pruned(), region.operand_terms(scan)
    lifted = reduction.lift(*(term.expr for term in terms))
    operands = region.operands_of(lifted)
    if not (wiring := _make_wiring(region, operands, [])):
        return None
    monoid = replace(reduction, lift=Function.over(operands, lifted))
    return KernelCall(
        FUSED_SCAN,
        [region.sources[x][0] for x in operands],
        (monoid.text, wiring.text, json.dumps(scan.args[3:])),
        items(scan),
        {scan, *scan.users}.union(*(term.covers for term in terms)),
    )


def make_planned_call(node: Node, prim: Prim) -> KernelCall | None:
    """Return None for a call with a symbolic parameter, which stays a call of the prim's op."""
    operands, params = prim.split(node.args)
    if any(isinstance(x, Node) for x in params):
        return None
    texts = prim.name, json.dumps(params)
    return KernelCall(PLANNED, operands, texts, items(node), {node, *node.users})
