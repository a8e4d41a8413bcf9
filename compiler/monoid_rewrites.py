"""Rewrites of `reduce` and `scan` nodes that let more work share a kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from torch.fx import Graph, Node

from ..meta import Dims, other_dims
from ..prims.reduction import Reduction
from ..prims.scalar import Function
from ..prims.scalar.expr import arguments
from ..prims.scalar.table import COMPUTED
from . import inductor_private, lowering, nodes, replacement
from .gpu_config import is_on_gpu
from .growth import list_nearby_reductions
from .loops import Loops
from .nodes import aten, value
from .region import Region, Source, items

_FOLDS = {
    aten.sum.dim_IntList: "fold_add",
    aten.amax.default: "fold_max",
    aten.amin.default: "fold_min",
    aten.any.dims: "fold_or",
}


def find_gpu_reductions(graph: Graph) -> list[Node]:
    return [node for node in nodes.find_calls(graph, "reduce") if is_on_gpu(value(node)[0])]


def _get_rows_read(reduction: Node) -> set[Source]:
    loops = Loops.from_node(reduction.all_input_nodes[0], (), splits_dims=False)
    return Region(loops).rows_read(reduction)


def _replace_by_prim(fold: Node, dims: Dims) -> None:
    graph, (x,) = fold.graph, fold.all_input_nodes
    element = arguments([value(x).dtype])
    reduction = Reduction.of_folds(Function.over(element, element), [_FOLDS[fold.target]])
    with graph.inserting_before(fold):
        (result,) = replacement.insert_reduce([x], reduction, dims)
        fold.replace_all_uses_with(replacement.insert_reshape(result, value(fold).shape))
    graph.erase_node(fold)


def adopt_siblings(graph: Graph) -> None:
    """Take back each of Inductor's reductions that reads only rows which one of ours reads."""
    ours: dict[Source, list[tuple[Dims, set[Source]]]] = {}
    for reduce in find_gpu_reductions(graph):
        read = _get_rows_read(reduce)
        for source in read:
            ours.setdefault(source, []).append((nodes.get_dims(reduce), read))
    for op in _FOLDS if ours else ():
        for fold in graph.find_nodes(op="call_function", target=op):
            x, dims = cast(Any, (*fold.args, None)[:2])
            dtype = value(x).dtype
            if not (dims and value(x).ndim and dtype == value(fold).dtype and dtype in COMPUTED):
                continue
            dims, read = tuple(sorted(dim % value(x).ndim for dim in dims)), _get_rows_read(fold)
            candidates = (other for source in read for other in ours.get(source, ()))
            if any(dims == their_dims and read <= theirs for their_dims, theirs in candidates):
                _replace_by_prim(fold, dims)


def _split_reduction(reduce: Node, inner_dims: Dims) -> None:
    """Reduce `inner_dims` first, and leave the reduction of the partial states to Inductor."""
    reduction, operands = nodes.reduction_of(reduce).pruned(), cast(Sequence[Node], reduce.args[0])
    state = arguments(reduction.state)
    remaining = other_dims(inner_dims, value(operands[0]).ndim)
    outer_dims = tuple(i for i, dim in enumerate(remaining) if dim in nodes.get_dims(reduce))
    with reduce.graph.inserting_before(reduce):
        partial_states = replacement.insert_reduce(operands, reduction.finishing(state), inner_dims)
        combining = replace(reduction, lift=Function.over(state, state))
        results = replacement.insert_reduce(partial_states, combining, outer_dims)
    replacement.replace_results(reduce, results)
    replacement.by_aten_ops(results[0].all_input_nodes[0])


def split_wider_siblings(graph: Graph) -> None:
    """Let a fold over more dims share the pass of a reduction over some of them.

    The gradient of a group norm's weight is then a sum over the batch of sums over each channel.
    """
    for reduce in find_gpu_reductions(graph):
        reduction, like = nodes.reduction_of(reduce).pruned(), value(reduce.all_input_nodes[0])
        dims = set(nodes.get_dims(reduce))
        if len(dims) < 2 or not reduction.plain_folds or reduction.lift.reads_position:
            continue
        if not nodes.is_static(like.shape) or not like.numel():
            continue
        for other in list_nearby_reductions(reduce):
            inner_dims = nodes.get_dims(other)
            if (
                nodes.get_static_shape(other.all_input_nodes[0]) == like.shape
                and set(inner_dims) < dims
                and not lowering.is_resident(like, inner_dims)
                and _get_rows_read(reduce) <= _get_rows_read(other)
            ):
                _split_reduction(reduce, inner_dims)
                break


def _move_consumer_into_finish(node: Node, index: int, item: Node) -> bool:
    """Return whether `item` had a unary op as its only reader, behind any reshapes."""
    chain = [item]
    while len(chain[-1].users) == 1 and nodes.is_reshape(user := next(iter(chain[-1].users))):
        chain.append(user)
    if len(chain[-1].users) != 1:
        return False
    (consumer,) = chain[-1].users
    function = nodes.scalar_function(consumer) if consumer.all_input_nodes == chain[-1:] else None
    if function is None or not nodes.is_pointwise(consumer):
        return False
    reduction = nodes.reduction_of(node)
    results = list(reduction.finish.results)
    (results[index],) = function(results[index])
    node.update_arg(1, reduction.finishing(results).text)
    with inductor_private.fake_mode_of([value(item)]):
        for link in chain:
            link.meta["val"] = value(link).to(value(consumer).dtype)
    node.meta["val"] = [value(item) if i == index else x for i, x in enumerate(value(node))]
    consumer.replace_all_uses_with(chain[-1])
    node.graph.erase_node(consumer)
    return True


def move_consumers_into_finish(node: Node) -> None:
    """A cast of a scan's or a column's result would otherwise be a launch."""
    for index, item in items(node).items():
        while _move_consumer_into_finish(node, index, item):
            pass


def drop_unread_results(scan: Node) -> None:
    read, reduction = items(scan), nodes.reduction_of(scan)
    if len(read) == len(scan.users) < len(reduction.finish.results):
        scan.update_arg(1, reduction.finishing([reduction.finish.results[i] for i in read]).text)
        scan.meta["val"] = [value(scan)[index] for index in read]
        for index, item in enumerate(read.values()):
            item.update_arg(1, index)
