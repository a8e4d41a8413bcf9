"""Tells the partitioner what to recompute around a reduction."""

from torch.fx import Graph, Node

from . import inductor_private, nodes


def _is_per_row(node: Node, reduce: Node) -> bool:
    return nodes.viewed(node) in reduce.users


def recompute_from_rows(joint: Graph) -> None:
    """Where backward reads a reduction's input anyway, `x - mean` need not be saved beside it.

    On the CPU the partitioner does not know that our reductions fuse. On any device, it takes
    `x == max` for a reduction, since the result is so much smaller than the operands.
    """
    for reduce in joint.find_nodes(op="call_function", target=nodes.REDUCE):
        for x in reduce.all_input_nodes:
            if not any(map(inductor_private.is_derivative, x.users)):
                continue
            for reader in filter(nodes.is_pointwise, x.users):
                others = [y for y in reader.all_input_nodes if y is not x]
                if others and all(_is_per_row(y, reduce) for y in others):
                    inductor_private.prefer_recomputing(reader)
