"""Finds the pointwise results that are cheaper as one of our kernels than as Inductor's."""

from collections.abc import Sequence

from torch.fx import Node

from ..meta import Dims
from ..prims.scalar.expr import walk
from . import gpu_config, kernel_calls, nodes
from .growth import Outputs, count_bytes
from .loops import Loops, flatten_placement
from .nodes import value
from .pinning import is_pinned
from .region import Region, Term

_EXPENSIVE_OPS = {"div", "sqrt", "pow", "exp", "expm1", "log", "log1p"}


def make_producer_region(loops: Loops, roots: Sequence[Node], writes_roots: bool = False) -> Region:
    """Return a Region that computes `roots` from the nearest nodes that are in memory anyway."""
    unbarred = Region(loops)
    terms = (unbarred.get_term(root, loops.all_dims) for root in roots)
    covered = {node for term in terms if term for node in term.covers}
    covered -= set(roots) if writes_roots else set()
    in_memory = {x for x in covered if nodes.is_pointwise(x) and nodes.is_in_memory(x)}
    return Region(loops, in_memory.union(filter(is_pinned, covered)))


def _translate_map(node: Node, dims: Dims) -> tuple[Region, Term | None]:
    region = make_producer_region(Loops.from_node(node, dims), [node], writes_roots=True)
    term = region.get_computable_term(node, region.loops.all_dims)
    region.covered.update(term.covers if term else ())
    return region, term


def _insert_map(region: Region, node: Node, term: Term) -> None:
    call = kernel_calls.make_fused_call(region, Outputs({}, {node: term.expr}))
    if call and call.has_kernel():
        call.insert(node)


def fuse_cpu_map(node: Node) -> None:
    """A large pointwise result, if the kernel can do all the work from what is in memory."""
    region, term = _translate_map(node, ())
    if term and not region.unmade([term.expr]):
        _insert_map(region, node, term)


def _find_row_dims(region: Region, term: Term) -> Dims:
    """Return the loop dims along which the largest expensive broadcast value is constant."""
    indexed_dims = {x: {*flatten_placement(at)} for x, (_, at) in region.sources.items()}
    all_dims, candidates = region.loops.all_dims, []
    for expr in walk([term.expr]):
        own = indexed_dims.setdefault(expr, set().union(*(indexed_dims[x] for x in expr.args)))
        if expr.op in _EXPENSIVE_OPS and 0 < len(own) < len(all_dims):
            candidates.append(tuple(dim for dim in all_dims if dim not in own))
    return min(candidates, key=len, default=())


def _has_other_pointwise_readers(region: Region, node: Node) -> bool:
    """Return whether Inductor could share one read of `node` with an op outside `region`."""
    return any(
        _has_other_pointwise_readers(region, user) if nodes.is_view(user) else True
        for user in node.users
        if user not in region.covered and not nodes.needs_memory(user)
    )


def fuse_row_map(node: Node) -> None:
    """A large result that does expensive work on a row's values, as a reduction's gradient does.

    Inductor would repeat that work for each element, or launch it apart.
    """
    shape = nodes.get_static_shape(node)
    if shape is None or shape.numel() < gpu_config.CONFIG.min_elements:
        return
    region, term = _translate_map(node, ())
    if not (term and (dims := _find_row_dims(region, term))):
        return
    region = make_producer_region(region.loops.with_dims(dims), [node], writes_roots=True)
    if not (term := region.get_computable_term(node, region.loops.all_dims)):
        return
    region.covered |= term.covers
    operands = region.operands_of([term.expr])
    full_size = [x for x, _ in region.full_sources(operands)]
    is_large = count_bytes(node) >= gpu_config.CONFIG.large_map_bytes
    in_memory = full_size if is_large else [region.sources[x][0] for x in operands]
    if any(map(nodes.is_inlined, in_memory)):
        return
    full_size += [x for x in term.covers - {node} if value(x).shape.numel() == shape.numel()]
    if not any(_has_other_pointwise_readers(region, x) for x in full_size):
        _insert_map(region, node, term)
