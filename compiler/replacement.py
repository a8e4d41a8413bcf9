"""Graph surgery: inserts nodes with their fake values, and puts ATen ops in the place of a prim."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from ..meta import Dims, Size, sizes
from ..prims.prim import PRIMS
from ..prims.reduction import Reduction
from . import inductor_private, lowering, nodes
from .nodes import aten, value
from .region import items


def insert_call(graph: Graph, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Insert a call of `op` at the graph's insertion point."""
    node, values = graph.call_function(op, args, kwargs), map_arg(args, value)
    with inductor_private.fake_mode_of(values):
        node.meta["val"] = op(*values, **kwargs)
    return node


def insert_reduce(operands: Sequence[Node], reduction: Reduction, dims: Dims) -> list[Node]:
    graph = operands[0].graph
    call = insert_call(graph, nodes.REDUCE, list(operands), reduction.text, list(dims))
    return [insert_call(graph, operator.getitem, call, i) for i in range(len(value(call)))]


def insert_reshape(node: Node, shape: Sequence[Size]) -> Node:
    """If a size is symbolic, the shapes may differ only by dims of size 1."""
    graph, old_shape = node.graph, value(node).shape
    if nodes.is_static((*shape, *old_shape)):
        is_same = tuple(shape) == tuple(old_shape)
        return node if is_same else insert_call(graph, aten.reshape.default, node, list(shape))
    old_unit_dims, unit_dims = (
        [dim for dim, size in enumerate(x) if sizes.known(size, "==", 1)]
        for x in (old_shape, shape)
    )
    if old_unit_dims == unit_dims:
        return node
    for dim in reversed(old_unit_dims):
        node = insert_call(graph, aten.squeeze.dim, node, dim)
    for dim in unit_dims:
        node = insert_call(graph, aten.unsqueeze.default, node, dim)
    return node


def insert_traced(
    anchor: Node, function: Callable[..., Sequence[Tensor]], operands: Sequence[Node]
) -> list[Node]:
    """Insert before `anchor` the ATen ops that `function` applies to `operands`."""
    values, table = list(map(value, operands)), inductor_private.stock_decompositions()
    with inductor_private.fake_mode_of(values):
        # Distinct objects, or the tracer would confuse operands that share a fake tensor.
        traced = make_fx(lambda *x: function(*x), table)(*(x.detach() for x in values))
    traced.graph.eliminate_dead_code()
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), operands, strict=True))
    with anchor.graph.inserting_before(anchor):
        results: Any = anchor.graph.graph_copy(traced.graph, copies)
    return list(results)


def erase_unused(obsolete: Iterable[Node]) -> None:
    for node in sorted(obsolete, reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def replace_results(node: Node, results: Sequence[Node]) -> None:
    """Replace a node that has several results."""
    users = list(node.users)
    for item in users:
        item.replace_all_uses_with(results[item.args[1]])  # pyright: ignore
    erase_unused([node, *users])


def merge_repeated_items(node: Node) -> None:
    """So that each result has one node."""
    first_items = items(node)
    for item in [user for user in node.users if user not in first_items.values()]:
        item.replace_all_uses_with(first_items[item.args[1]])  # pyright: ignore
        node.graph.erase_node(item)


def by_aten_ops(reduce: Node) -> None:
    operands, params = PRIMS["reduce"].split(reduce.args)
    results = insert_traced(reduce, lambda *x: lowering.aten_reduce(x, *params), operands)
    replace_results(reduce, results)
