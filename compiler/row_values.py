"""Merges the equal values of a row in a joint graph, so that fewer are saved for backward.

A derivative reads a Monoid's state, and computes from it again much of what `finish` has.
"""

import math

from torch.fx import Graph, Node

from ..meta import Shape
from ..prims.scalar import Expr
from ..prims.scalar.expr import apply, const, substitute
from ..prims.scalar.function import pairs
from ..prims.scalar.legalize import legalize
from . import nodes, replacement
from .loops import Loops
from .monoid_rewrites import find_gpu_reductions
from .nodes import aten, value
from .region import Region


def _get_results(reduce: Node, row_length: int) -> list[Expr]:
    """Return the results as expressions of folds, with each count replaced by its value."""
    reduction = nodes.reduction_of(reduce)
    if reduction.merge is None:
        return legalize(reduction.finish.results)
    state = [
        apply("mul", part.args[0], const(row_length, part.dtype))
        if part.op == "fold_add" and part.args[0].is_const()
        else part
        for part in reduction.folded
    ]
    return legalize(reduction.finish(*state))


def _list_row_nodes(reduce: Node, row_shape: Shape) -> list[Node]:
    """Return the results of `reduce`, and the pointwise ops and views of their shape after them."""
    pending, found = list(reduce.users), set(reduce.users)
    while pending:
        for user in pending.pop().users:
            is_elementwise = nodes.is_writable(user) or nodes.is_view(user)
            if user not in found and is_elementwise and nodes.get_static_shape(user) == row_shape:
                found.add(user)
                pending.append(user)
    return sorted(found)


def _insert_constant(constant: Expr, like: Node) -> Node:
    options = {"dtype": constant.dtype, "device": value(like).device}
    with like.graph.inserting_before(like):
        shape = list(value(like).shape)
        return replacement.insert_call(
            like.graph, aten.full.default, shape, constant.value, **options
        )


def _merge_values(reduce: Node) -> None:
    like, row_shape = reduce.all_input_nodes[0], tuple(value(reduce)[0].shape)
    loops = Loops.from_node(like, nodes.get_dims(reduce), splits_dims=False)
    region, row_nodes = Region(loops, reduce.all_input_nodes), _list_row_nodes(reduce, row_shape)
    region.admit(reduce)
    row_length = math.prod(loops.shape[dim] for dim in loops.dims)
    results = pairs(region.members[0].results, _get_results(reduce, row_length))
    terms = {node: region.get_term(node, loops.batch_dims) for node in row_nodes}
    first_nodes: dict[Expr, Node] = {}
    for node, term in terms.items():
        if term is None or region.operands_of([term.expr]):
            continue
        (expr,) = legalize(substitute([term.expr], results))
        if expr.is_const() and expr not in first_nodes:
            first_nodes[expr] = _insert_constant(expr, like=node)
        is_output = any(reader.op == "output" for reader in nodes.list_readers(node))
        if first_nodes.setdefault(expr, node) is not node and not is_output:  # it must not alias
            node.replace_all_uses_with(first_nodes[expr])
    replacement.erase_unused(row_nodes)


def merge_row_values(joint: Graph) -> None:
    for reduce in find_gpu_reductions(joint):
        shape = nodes.get_static_shape(reduce.all_input_nodes[0])
        if shape and shape.numel() and reduce.users:
            replacement.merge_repeated_items(reduce)
            _merge_values(reduce)
