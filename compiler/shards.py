"""What the backend must know of a graph that holds DTensors."""

from typing import Any

from torch.fx import GraphModule

from ..prims.prim import is_dtensor
from ..prims.sharding.scope import mesh_axes
from .nodes import called_name
from .subgraphs import list_example_tensors, list_nodes


def rank_key(graph: GraphModule) -> str:
    """For the cache: each rank traces its own offsets into what looks like one graph."""
    dtensors: list[Any] = list(filter(is_dtensor, list_example_tensors(graph)))
    return " ".join(sorted({repr(mesh_axes(x.device_mesh)) for x in dtensors}))


def relies_on_placements(graph: GraphModule) -> bool:
    """Whether the graph reads a local tensor whose placement the refs might change.

    Dynamo has already taken it to be the one that DTensor gives, such as Partial for a sum.
    """
    for node in list_nodes(graph):
        if called_name(node).endswith("to_local") or node.args[1:] == ("_local_tensor",):
            source = node.all_input_nodes[0]
            # The input of a subgraph may be a result of ours.
            is_input = source.op == "placeholder" and source.graph is graph.graph
            if not is_input and not called_name(source).endswith("redistribute"):
                return True
    return False
