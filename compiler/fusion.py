"""The pass that gathers each reduction, its siblings, producers and consumers into one kernel."""

import logging

from torch.fx import Graph, Node

from ..meta import TensorLike, dtypes, sizes
from ..prims.kernels import backends
from ..prims.prim import PRIMS
from . import (
    corrections,
    kernel_calls,
    lowering,
    maps,
    monoid_rewrites,
    nodes,
    profitability,
    replacement,
)
from .gpu_config import is_on_gpu
from .growth import grow_region
from .loops import Loops
from .nodes import value
from .region import Region

log = logging.getLogger("primrefs")


def _is_fusible(x: TensorLike) -> bool:
    return backends.get_backend(x.device) is not None and all(
        sizes.known(size, ">=", 1) for size in x.shape
    )


def _fuse_reduction(seed: Node, with_columns: bool) -> None:
    region, outputs = grow_region(seed, with_columns)
    call = kernel_calls.make_fused_call(region, outputs)
    if region.columns and not (call and call.is_static() and call.has_kernel()):
        return _fuse_reduction(seed, with_columns=False)
    if profitability.is_inductor_cheaper(region, outputs, call):
        log.info("a reduction over %s goes back to Inductor", region.loops.shape)
        for member in region.members:
            if not profitability.requires_kernel(member.node):
                replacement.by_aten_ops(member.node)
    elif call:
        call.insert(seed)
        counts = len(region.members) + len(region.columns), len(region.covered)
        log.info(
            "one kernel over %s has %d reductions and %d more nodes", region.loops.shape, *counts
        )


def _fuse_reductions(graph: Graph) -> None:
    """On a GPU inner reductions come first, since they can take outer ones as their columns."""

    def is_outer_on_gpu(reduce: Node) -> bool:
        like = value(reduce.all_input_nodes[0])
        return is_on_gpu(like) and not lowering.is_inner(like, nodes.get_dims(reduce))

    for seed in sorted(nodes.find_calls(graph, "reduce"), key=is_outer_on_gpu):
        if seed.users and _is_fusible(like := value(seed.all_input_nodes[0])):
            _fuse_reduction(seed, with_columns=is_on_gpu(like))


def _fuse_scan(scan: Node) -> None:
    """Its producers move into `lift`, if they can be computed from what is in memory anyway."""
    operands = scan.all_input_nodes
    tensors = [*map(value, operands), *value(scan)]
    if not (is_on_gpu(tensors[0]) and _is_fusible(tensors[0])):
        return
    if not {x.dtype for x in tensors} <= dtypes.ORDERED:
        return
    loops = Loops.from_node(operands[0], nodes.get_dims(scan), splits_dims=False)
    region = maps.make_producer_region(loops, operands)
    if region.unmade(term.expr for term in region.operand_terms(scan)):
        region = Region(loops, operands)
    if (call := kernel_calls.make_scan_call(region, scan)) and call.has_kernel():
        call.insert(scan)


def fuse(graph: Graph) -> None:
    monoid_rewrites.adopt_siblings(graph)
    for node in nodes.find_calls(graph, "reduce", "map", *lowering.ALWAYS_OURS):
        replacement.merge_repeated_items(node)
    monoid_rewrites.split_wider_siblings(graph)
    for node in nodes.find_calls(graph, "reduce", "scan"):
        if is_on_gpu(value(node)[0]):
            monoid_rewrites.move_consumers_into_finish(node)
    for scan in nodes.find_calls(graph, "scan"):
        monoid_rewrites.drop_unread_results(scan)
    _fuse_reductions(graph)
    for scan in nodes.find_calls(graph, "scan"):
        _fuse_scan(scan)
    for name in (*lowering.ALWAYS_OURS, "map"):
        for node in nodes.find_calls(graph, name):
            # A small `map` would run by ATen ops, which round otherwise than its reduction.
            if name == "map" and not lowering.has_inexact_comparison(PRIMS[name], node.args[1:]):
                continue
            if call := kernel_calls.make_planned_call(node, PRIMS[name]):
                call.insert(node)
    has_matmuls = nodes.has_matmuls(graph)
    for node in reversed(list(graph.nodes)):
        if (
            nodes.is_writable(node)
            and nodes.is_materialized(node)
            and _is_fusible(x := value(node))
        ):
            if is_on_gpu(x):
                maps.fuse_row_map(node)
            elif not has_matmuls and profitability.is_fresh_memory(x):
                maps.fuse_cpu_map(node)
    corrections.correct_miscompiled_nodes(graph)
