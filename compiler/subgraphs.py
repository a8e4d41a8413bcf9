"""Walks Dynamo's graph with its subgraphs: checkpoints, branches, loops, regions, Functions."""

from collections.abc import Iterator

from torch import Tensor
from torch.fx import GraphModule, Node


def list_nodes(root: GraphModule) -> Iterator[Node]:
    for module in root.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def list_example_tensors(root: GraphModule) -> Iterator[Tensor]:
    """Yield the fake value of each node that is one tensor."""
    values = (node.meta.get("example_value") for node in list_nodes(root))
    return (x for x in values if isinstance(x, Tensor))
