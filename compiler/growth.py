"""Grows a Region from one reduction, and chooses the nodes that its kernel writes."""

from collections.abc import Collection, Iterator, Set
from typing import NamedTuple

from torch.fx import Node

from ..meta import sizes
from ..prims.scalar import Expr
from ..prims.scalar.expr import POSITION, walk
from ..prims.scalar.function import stages
from . import nodes
from .loops import Loops
from .nodes import value
from .pinning import is_pinned
from .region import Region, Source, Term

_WINDOW = 600  # nodes from a reduction that may fuse with it: the pass stays linear in the graph
_MAX_MEMBERS = 8


class Outputs(NamedTuple):
    """The pointwise nodes that a kernel writes."""

    rows: dict[Node, Expr]
    elements: dict[Node, Expr]

    @property
    def exprs(self) -> list[Expr]:
        return [*self.rows.values(), *self.elements.values()]


def _list_window(node: Node, is_backward: bool = False) -> Iterator[Node]:
    for _ in range(_WINDOW):
        node = node.prev if is_backward else node.next
        if node.op in ("output", "placeholder", "root"):
            return
        yield node


def list_nearby_reductions(seed: Node) -> list[Node]:
    window = (*_list_window(seed, is_backward=True), *_list_window(seed))
    return sorted(node for node in window if node.target is nodes.REDUCE)


def _can_fuse(region: Region, reduce: Node) -> bool:
    if region.get_reduced_dims(reduce) != region.loops.reduced_dims:
        return False
    terms = region.operand_terms(reduce)
    return len(region.members) < _MAX_MEMBERS and all(map(region.is_computable, terms))


def _get_element_term(region: Region, node: Node) -> Term | None:
    is_writable = nodes.is_writable(node)
    return region.get_computable_term(node, region.loops.all_dims) if is_writable else None


def _get_row_term(region: Region, node: Node) -> Term | None:
    """Every thread of a GPU kernel holds its row's values, so work on them costs almost nothing."""
    is_writable = region.loops.is_gpu and nodes.is_writable(node)
    return region.get_computable_term(node, region.loops.batch_dims) if is_writable else None


def _grow(
    seed: Node, loops: Loops, barred: set[Node], foreseen: Set[Source] = frozenset()
) -> Region:
    """Admit each later reduction that reads the same rows, or the results.

    In a cosine, only the last of three shows that the first two belong together. So a region grows
    again if it came to read the rows of one that it passed over.
    """
    region = Region(loops, barred)
    region.admit(seed)
    read, passed_over = {*foreseen, *region.rows_read(seed)}, set[Source]()
    for node in _list_window(seed):
        if not region.dependents.isdisjoint(node.all_input_nodes):
            region.dependents.add(node)
        if node.target is nodes.REDUCE and _can_fuse(region, node):
            rows = region.rows_read(node)
            if node in region.dependents or rows & read:
                region.admit(node)
                read |= rows
            else:
                passed_over |= rows
        elif node in region.dependents and (
            term := _get_element_term(region, node) or _get_row_term(region, node)
        ):
            region.covered |= term.covers
    return _grow(seed, loops, barred, read) if passed_over & read else region


def _is_column_reduction(region: Region, reduce: Node) -> bool:
    if region.get_reduced_dims(reduce) != region.loops.batch_dims:
        return False
    reduction, terms = nodes.reduction_of(reduce).pruned(), region.operand_terms(reduce)
    if reduction.merge is None or len(stages(reduction.folded)) != 1:
        return False
    lifted = reduction.lift(*(term.expr for term in terms))
    return POSITION not in walk(lifted) and all(map(region.is_computable, terms))


def _admit_columns(region: Region, seed: Node) -> None:
    """Admit the reductions over the batch dims that read what the kernel reads or computes."""
    if not (region.loops.batch_dims and region.loops.reduced_dims):
        return
    computed = [term.expr for x in region.covered if (term := _get_element_term(region, x))]
    read = set(region.full_sources(region.operands(computed)))
    for reduce in list_nearby_reductions(seed):
        is_candidate = reduce not in region.barred and len(region.columns) < _MAX_MEMBERS
        if (
            is_candidate
            and _is_column_reduction(region, reduce)
            and region.rows_read(reduce) & read
        ):
            region.admit_column(reduce)


def feeds(node: Node, targets: Collection[Node]) -> bool:
    """Return whether one of `targets` depends on `node`."""
    last = max(targets, default=node)
    pending, seen = [node], set[Node]()
    while pending:
        fresh = {user for user in pending.pop().users if user <= last} - seen
        seen |= fresh
        pending += fresh
    return not seen.isdisjoint(targets)


def _choose_outputs(region: Region) -> tuple[Outputs, set[Node]]:
    """Return the covered nodes that the kernel should write, and those that it should just read.

    Any other that is still needed stays in the graph, where its readers compute it again.
    """
    rows, elements, barred, gathered = {}, {}, set(), set()
    for node in sorted(region.covered, reverse=True):
        readers = region.outside_readers(node)
        if not readers:
            continue
        is_dependent, is_gpu = node in region.dependents, region.loops.is_gpu
        if all(x in gathered or nodes.is_gathered_by(node, x) for x in readers):
            gathered.add(node)
        is_needed = nodes.is_pointwise(node) and (
            any(map(nodes.needs_memory, readers)) or is_pinned(node)
        )
        if term := _get_element_term(region, node):
            # Written once, a sum of several tensors is cheaper to read than they are.
            reads_several = len(region.full_sources(region.operands_of([term.expr]))) > 1
            is_reread = node not in gathered if is_gpu else not is_dependent
            if is_needed or (reads_several and is_reread):
                elements[node] = term.expr
                continue
        elif (is_needed or is_dependent) and (term := _get_row_term(region, node)):
            rows[node] = term.expr
            continue
        if is_needed and not is_dependent:
            barred.add(node)
        region.staying.add(node)
    return Outputs(dict(reversed(rows.items())), dict(reversed(elements.items()))), barred


def count_bytes(node: Node) -> int:
    return sizes.hint(value(node).numel()) * value(node).dtype.itemsize


def _find_narrower_operands(region: Region) -> set[Node]:
    """Return the nodes that are smaller than the inlined ops that they alone are computed from.

    Inductor then writes a dropout's mask for the kernel, and not its random numbers.
    """
    found = set()
    for node in region.covered - region.dependents:
        if term := _get_element_term(region, node):
            sources = [x for x, _ in region.full_sources(region.operands_of([term.expr]))]
            is_inlined = all(nodes.is_inlined(x) and not nodes.is_materialized(x) for x in sources)
            if is_inlined and count_bytes(node) < sum(map(count_bytes, sources)):
                found.add(node)
    return found


def grow_region(seed: Node, with_columns: bool) -> tuple[Region, Outputs]:
    loops, barred = Loops.from_node(seed.all_input_nodes[0], nodes.get_dims(seed)), set[Node]()
    while True:
        region = _grow(seed, loops, barred)
        if with_columns:
            _admit_columns(region, seed)
        outputs, excluded = _choose_outputs(region)
        read = {region.sources[x][0] for x in region.operands(outputs.exprs)}
        # Nothing that the kernel writes may be needed to compute what it reads.
        written = {*outputs.rows, *outputs.elements} - region.dependents
        written |= {member.node for member in region.columns}
        excluded |= {x for x in written if feeds(x, read)}
        if loops.is_gpu:
            excluded |= _find_narrower_operands(region)
        if not excluded:
            return region, outputs
        barred |= excluded
