"""Leaves a softmax between two matmuls to Inductor, whose attention patterns look for its own."""

from collections.abc import Callable, Iterable

from torch.fx import GraphModule, Node

from .nodes import called_name
from .subgraphs import list_nodes

MARK = "primrefs_attention"

_MATMULS = {"matmul", "bmm", "baddbmm", "einsum"}
_PROJECTIONS = {"linear", "addmm", "mm"}  # a matmul beyond one of these is of another layer
_REACH = 6  # scaling, masks, casts and dropout may stand between


def _meets_matmul(node: Node, neighbours: Callable[[Node], Iterable[Node]]) -> bool:
    frontier = {node}
    for _ in range(_REACH):
        frontier = {near for node in frontier for near in neighbours(node)}
        if any(called_name(near) in _MATMULS for near in frontier):
            return True
        frontier = {near for near in frontier if called_name(near) not in _PROJECTIONS}
    return False


def mark_attention(graph: GraphModule) -> None:
    """Put `MARK` in the meta of each such softmax of Dynamo's graph."""
    for node in list_nodes(graph):
        if (
            called_name(node) == "softmax"
            and _meets_matmul(node, lambda node: node.all_input_nodes)
            and _meets_matmul(node, lambda node: node.users)
        ):
            node.meta[MARK] = True
