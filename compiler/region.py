"""Region: the nodes around some reductions that one kernel can compute, as scalar expressions."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..meta import Dims
from ..prims.reduction import Reduction
from ..prims.scalar import Expr
from ..prims.scalar.expr import POSITION, apply, arg, walk
from . import gpu_config, nodes
from .loops import Loops, Placement, broadcast_placement, flatten_placement
from .nodes import value

_MAX_DEPTH = 96  # of recursion here. On the CPU it also bounds the nodes behind one value.

type Source = tuple[Node, Placement]


class Term(NamedTuple):
    expr: Expr
    covers: frozenset[Node]  # the nodes whose work it does


class Member(NamedTuple):
    node: Node
    reduction: Reduction
    operands: list[Expr]
    results: list[Expr]


def items(node: Node) -> dict[int, Any]:
    """The getitem nodes of a node with several results."""
    users: Any = sorted(node.users, reverse=True)  # so that the first of twins stands
    return {user.args[1]: user for user in users if user.target is operator.getitem}


class Region:
    """The `barred` nodes are read, never computed."""

    def __init__(self, loops: Loops, barred: Collection[Node] = ()) -> None:
        self.loops, self.barred = loops, barred
        self.members: list[Member] = []
        self.columns: list[Member] = []  # reductions over the batch dims
        self.dependents: set[Node] = set()  # of the members, whether covered or not
        self.covered: set[Node] = set()
        self.staying: set[Node] = set()  # covered, but left in the graph for other readers
        self.sources: dict[Expr, Source] = {}  # what the operands stand for
        self._terms: dict[Source, Term] = {}
        self._count = 0
        self._max_nodes = gpu_config.CONFIG.max_term_nodes if loops.is_gpu else _MAX_DEPTH

    def _fresh(self, dtype: torch.dtype) -> Expr:
        self._count += 1
        return arg(self._count, dtype)

    def operands_of(self, roots: Iterable[Expr]) -> list[Expr]:
        return [x for x in walk(roots) if x in self.sources]

    def operands(self, outputs: Iterable[Expr]) -> list[Expr]:
        """What a kernel reads to run the reductions, and to write `outputs`."""
        lifted = (x for member in (*self.members, *self.columns) for x in member.operands)
        return self.operands_of([*lifted, *outputs])

    def full_sources(self, operands: Iterable[Expr]) -> list[Source]:
        """The sources of those `operands` that are not broadcast."""
        return [x for x in map(self.sources.__getitem__, operands) if self.loops.is_full(x[1])]

    def rows_read(self, reduction: Node) -> set[Source]:
        """The tensors in memory that the kernel would read in full, to run this one."""
        terms = (self.get_term(x, self.loops.all_dims) for x in reduction.all_input_nodes)
        return set(self.full_sources(self.operands_of(term.expr for term in terms if term)))

    def unmade(self, outputs: Iterable[Expr]) -> list[Node]:
        """The full-size operands that would be written out only for the kernel to read."""
        sources = self.full_sources(self.operands(outputs))
        return [x for x, _ in sources if not nodes.is_in_memory(x)]

    def outside_readers(self, node: Node) -> list[Node]:
        reductions = {member.node for member in (*self.members, *self.columns)}
        inside = (self.covered - self.staying) | reductions
        return [user for user in node.users if user not in inside]

    def is_computable(self, term: Term) -> bool:
        """Whether all that it reads can be had before the kernel starts."""
        return not any(self.sources[x][0] in self.dependents for x in self.operands_of([term.expr]))

    def get_term(self, node: Node, loop_dims: Dims) -> Term | None:
        """Return the term of `node` as a reshape of `loop_dims`, or None if it is not one."""
        placement = self.loops.place(value(node).shape, loop_dims)
        return None if placement is None else self._get_placed_term(node, placement)

    def get_computable_term(self, node: Node, loop_dims: Dims) -> Term | None:
        term = self.get_term(node, loop_dims)
        return term if term and node in term.covers and self.is_computable(term) else None

    def _get_placed_term(self, node: Node, placement: Placement, depth: int = 0) -> Term:
        if (node, placement) not in self._terms:
            is_read = node in self.barred or depth > _MAX_DEPTH
            term = None if is_read else self._translate(node, placement, depth + 1)
            if term is None or len(term.covers) > self._max_nodes:
                term = Term(self._fresh(value(node).dtype), frozenset())
                self.sources[term.expr] = node, placement
            self._terms[node, placement] = term
        return self._terms[node, placement]

    def _translate(self, node: Node, placement: Placement, depth: int) -> Term | None:
        loops = self.loops
        if (inner := loops.place_view_input(node, placement)) is not None:
            source = self._get_placed_term(node.all_input_nodes[0], inner, depth)
            return Term(source.expr, source.covers | {node})
        if loops.is_gpu and (chain := nodes.match_binade(node)):
            source = self._get_placed_term(chain[-1].all_input_nodes[0], placement, depth)
            return Term(apply("binade", source.expr), source.covers.union(chain))
        is_along_row = flatten_placement(placement) == loops.reduced_dims != ()
        if loops.is_gpu and is_along_row and nodes.is_index_range(node):
            return Term(POSITION, frozenset([node]))
        function = nodes.scalar_function(node)
        # On the CPU a broadcast value is cheaper computed once, outside, unless it needs our own
        # results. On a GPU that would be a launch.
        is_cheap = loops.is_gpu or loops.is_full(placement) or node in self.dependents
        if function is None or (function.params and not is_cheap):
            return None
        inputs = [
            self._get_placed_term(x, broadcast_placement(value(x).shape, placement), depth)
            for x in node.all_input_nodes[: len(function.params)]
        ]
        (expr,) = function(*(term.expr for term in inputs))
        return Term(expr, frozenset([node]).union(*(term.covers for term in inputs)))

    def _place_operands(self, reduce: Node) -> Placement | None:
        return self.loops.place(value(reduce.all_input_nodes[0]).shape, self.loops.all_dims)

    def get_reduced_dims(self, reduce: Node) -> Dims | None:
        """Return the loop dims that `reduce` reduces, or None if the loops do not fit it."""
        placement, dims = self._place_operands(reduce), nodes.get_dims(reduce)
        return None if placement is None else flatten_placement(placement[dim] for dim in dims)

    def operand_terms(self, reduce: Node) -> list[Term]:
        operands: Any = reduce.args[0]
        placement = self._place_operands(reduce)
        assert placement is not None
        return [self._get_placed_term(x, placement) for x in operands]

    def _make_member(self, reduce: Node) -> Member:
        reduction, terms = nodes.reduction_of(reduce), self.operand_terms(reduce)
        results = [self._fresh(dtype) for dtype in reduction.finish.dtypes]
        self.covered.update(*(term.covers for term in terms))
        return Member(reduce, reduction, [term.expr for term in terms], results)

    def admit(self, reduce: Node) -> None:
        self.members.append(member := self._make_member(reduce))
        self.dependents.add(reduce)
        for index, item in items(reduce).items():
            placement = self.loops.place(value(item).shape, self.loops.batch_dims)
            assert placement is not None
            self._terms[item, placement] = Term(member.results[index], frozenset())

    def admit_column(self, reduce: Node) -> None:
        """Its results exist only after the kernel, so no term can read them."""
        self.columns.append(self._make_member(reduce))


def get_items_read_outside(region: Region, members: Sequence[Member]) -> dict[Node, Expr]:
    return {
        item: member.results[index]
        for member in members
        for index, item in items(member.node).items()
        if region.outside_readers(item)
    }
