"""What fusion needs to know of an ATen node: how it re-indexes, or what it computes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ..meta import Dims, Size, TensorLike, dtypes, sizes
from ..prims.kernels import backends
from ..prims.prim import PRIMS
from ..prims.reduction import Reduction, read_reduction
from ..prims.scalar import Function, as_scalar
from ..prims.scalar.table import FLOATS
from . import overloads
from .gpu_config import is_on_gpu

aten: Any = torch.ops.aten
REDUCE, SCAN = PRIMS["reduce"].op, PRIMS["scan"].op

_FILLS = {aten.full.default: 1, aten.scalar_tensor.default: 0}  # where the value is in the args
_IOTA: Any = torch.ops.prims.iota.default
_RESHAPES = {aten.reshape, aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze}
_MATMULS = [x.default for x in (aten.mm, aten.addmm, aten.bmm, aten.convolution)]
_FUSED_READS = {aten.gather, aten.index, aten.sum, aten.amax, aten.amin, aten.any, aten.prod}
# Besides pointwise ops, those that Inductor computes inside the kernels that read them.
_INLINED = {
    *("gather", "index", "_unsafe_index", "_unsafe_masked_index", "embedding", "cat", "repeat"),
    *("constant_pad_nd", "rev", "slice_scatter", "select_scatter", "avg_pool2d"),
    *("iota", "full", "inductor_random", "inductor_randint"),
}


def value(node: Node) -> Any:
    return node.meta.get("val")


def find_calls(graph: Graph, *prim_names: str) -> list[Node]:
    """Return the calls of the named prims, in graph order."""
    ops = (PRIMS[name].op for name in prim_names)
    return sorted(x for op in ops for x in graph.find_nodes(op="call_function", target=op))


def reduction_of(node: Node) -> Reduction:
    """The Monoid of a `reduce` or `scan` node."""
    return read_reduction(str(node.args[1]))


def get_dims(node: Node) -> Dims:
    """Return the dims of a `reduce` node, or the one dim of a `scan` node."""
    dims: Any = node.args[2]
    return (dims,) if isinstance(dims, int) else tuple(dims)


def is_static(shape: Sequence[Size]) -> bool:
    return all(type(size) is int for size in shape)


def get_static_shape(node: Node) -> torch.Size | None:
    """Return None unless `node` is one tensor with no symbolic size."""
    x = value(node)
    return x.shape if isinstance(x, torch.Tensor) and is_static(x.shape) else None


def has_static_layout(x: TensorLike) -> bool:
    return is_static((*x.shape, *x.stride()))


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def has_matmuls(graph: Graph) -> bool:
    """Beside them page faults cost little, and memory held for reuse would raise the peak."""
    return any(graph.find_nodes(op="call_function", target=op) for op in _MATMULS)


def is_view(node: Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "is_view", False)


def is_reshape(node: Node) -> bool:
    return _packet(node) in _RESHAPES and node.target is not aten.view.dtype


def viewed(node: Node) -> Node:
    return viewed(node.all_input_nodes[0]) if is_view(node) else node


def list_readers(node: Node) -> Iterator[Node]:
    """Yield the users of `node` and of its views, other than those views."""
    for user in node.users:
        yield from list_readers(user) if is_view(user) else [user]


def is_pointwise(node: Node) -> bool:
    return node.target is overloads.CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_writable(node: Node) -> bool:
    """Whether it is one pointwise result that a kernel can store: not a pair, nor float8."""
    x = value(node)
    return is_pointwise(node) and isinstance(x, torch.Tensor) and x.dtype in dtypes.ORDERED


def needs_memory(reader: Node) -> bool:
    """Whether `reader` needs its input written out, where others can compute it as they go."""
    if is_view(reader):
        return any(map(needs_memory, reader.users))
    if reader.target is SCAN:
        return not is_on_gpu(value(reader)[0])
    return not (is_pointwise(reader) or reader.target is REDUCE or _packet(reader) in _FUSED_READS)


def is_gathered_by(node: Node, reader: Node) -> bool:
    """Return whether `reader` reads only the elements of `node` that its indices select."""
    return _packet(reader) in (aten.gather, aten.index) and reader.args[0] is node


def is_in_memory(node: Node) -> bool:
    """Whether `node` would be written out even if we did not read it."""
    node = viewed(node)
    is_lazy = is_pointwise(node) or _packet(node) in (aten.gather, aten.index, aten.embedding)
    return not is_lazy or is_materialized(node)


def is_inlined(node: Node) -> bool:
    """Return whether Inductor could compute `node` inside a kernel that reads it."""
    node = viewed(node)
    return is_pointwise(node) or getattr(_packet(node), "__name__", None) in _INLINED


def is_materialized(node: Node) -> bool:
    """Return whether a reader of `node`, or of the tensor that it views, needs it in memory."""
    return any(map(needs_memory, viewed(node).users))


def list_constant_ancestors(node: Node, max_elements: int) -> list[Node]:
    """Return `node` and all that it reads, in order, if they are small constants. Else nothing."""
    pending, found = [node], {node}
    while pending:
        node = pending.pop()
        x = value(node)
        if not (isinstance(x, torch.Tensor) and has_static_layout(x)):
            return []
        is_computed = node.target in (*_FILLS, _IOTA) or is_pointwise(node)
        if not (is_view(node) or (is_computed and x.numel() <= max_elements)):
            return []
        pending += set(node.all_input_nodes) - found
        found.update(node.all_input_nodes)
    return sorted(found)


def is_exact(node: Node) -> bool:
    if is_view(node) or node.target in _FILLS or node.target is aten.clone.default:
        return True
    return overloads.is_exact(node)


def is_index_range(node: Node) -> bool:
    """Return whether `node` is `arange(n)` in int64."""
    options = node.kwargs.get("start"), node.kwargs.get("step")
    return node.target is _IOTA and options == (0, 1) and value(node).dtype == torch.int64


def match_binade(node: Node) -> list[Node]:
    """Return the three nodes, last first, that a `binade` was lowered to, or an empty list."""
    chain = [node]
    for target in (aten.view.dtype, aten.bitwise_and.Scalar, aten.view.dtype):
        if chain[-1].target is not target:
            return []
        chain.append(chain[-1].all_input_nodes[0])
    dtype, bits_dtype = value(node).dtype, value(chain[1]).dtype
    if dtype not in FLOATS or (value(chain[3]).dtype, bits_dtype.itemsize) != (
        dtype,
        dtype.itemsize,
    ):
        return []
    return chain[:3] if chain[1].args[1] == dtypes.infinity_bits(dtype) else []


def scalar_function(node: Node) -> Function | None:
    """What a pointwise node makes of its `all_input_nodes`, if our kernels are good at it."""
    result = value(node)
    if not isinstance(result, torch.Tensor) or result.dtype not in dtypes.ORDERED:
        return None
    if node.target in _FILLS:
        fill: Any = node.args[_FILLS[node.target]]
        return (
            None if isinstance(fill, Node) else Function((), (as_scalar(fill, result.dtype).expr,))
        )
    if is_index_range(node) and sizes.known(result.shape[0], "==", 1):
        return Function((), (as_scalar(0, result.dtype).expr,))
    function = overloads.translate_call(node)
    if function is None or node.target in overloads.COPIES:
        return function
    backend = backends.get_backend(result.device)
    return function if backend is not None and backend.is_vectorized(function) else None


def called_name(node: Node) -> str:
    """What a node of Dynamo's graph calls, however it is spelled: "matmul" for `@` too."""
    if node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).strip("_").partition(".")[0]
