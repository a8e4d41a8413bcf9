"""Loops: the iteration space of a kernel, and how tensors and their views map onto it."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch.fx import Node

from ..meta import Dims, Shape, Size, other_dims, sizes
from . import nodes
from .gpu_config import is_on_gpu
from .nodes import aten, value

# For each dim of a tensor, the loop dims that it merges, outermost first. Empty for a size of 1.
type Placement = tuple[Dims, ...]

_MAX_NEIGHBOURS = 400  # searched for reshapes


def flatten_placement(placement: Iterable[Dims]) -> Dims:
    return tuple(itertools.chain(*placement))


def broadcast_placement(shape: Sequence[Size], placement: Placement) -> Placement:
    """Return the placement of a tensor of `shape` that broadcasts to one with `placement`."""
    pairs = zip(shape, placement[len(placement) - len(shape) :], strict=True)
    return tuple(() if sizes.known(size, "==", 1) else dims for size, dims in pairs)


def _list_neighbour_shapes(start: Node) -> Iterator[Shape]:
    """Yield the shapes with as many elements that pointwise ops and views connect to `start`."""
    element_count, pending, seen = value(start).numel(), deque([start]), {start}
    while pending and len(seen) < _MAX_NEIGHBOURS:
        node = pending.popleft()
        yield tuple(value(node).shape)
        users = [x for x in node.users if nodes.is_pointwise(x) or nodes.is_view(x)]
        is_computed = nodes.is_pointwise(node) or nodes.is_view(node)
        for other in (*(node.all_input_nodes if is_computed else ()), *users):
            shape = nodes.get_static_shape(other)
            if other not in seen and shape is not None and shape.numel() == element_count:
                seen.add(other)
                pending.append(other)


def _compute_inner_sizes(shape: Shape) -> list[int]:
    """Return the number of elements inside each dim boundary, from the whole tensor down to 1."""
    return [math.prod(shape[dim:]) for dim in range(len(shape) + 1)]


def _split_dims(shape: Shape, other_shapes: Iterable[Shape]) -> list[list[int]]:
    """Factor each size, so that `other_shapes` too are made by merging adjacent factors."""
    inner_sizes = _compute_inner_sizes(shape)
    boundaries = set(inner_sizes)
    for other_shape in dict.fromkeys(other_shapes):
        others = _compute_inner_sizes(other_shape)
        if all(a % b == 0 or b % a == 0 for a in boundaries for b in others):
            boundaries.update(others)
    factors = []
    for outer, inner in itertools.pairwise(inner_sizes):
        between = sorted((x for x in boundaries if inner <= x <= outer), reverse=True)
        factors.append([a // b for a, b in itertools.pairwise(between)] or [1])
    return factors


@dataclass(frozen=True)
class Loops:
    """Loops over `shape` that reduce or scan `dims`."""

    shape: Shape
    dims: Dims
    is_gpu: bool = False
    merges_dims: bool = False  # whether one dim of a tensor may span several loop dims

    @classmethod
    def from_node(cls, node: Node, dims: Sequence[int], splits_dims: bool = True) -> Self:
        """On a GPU, dims are split until the reshapes around `node` need no index arithmetic."""
        shape, is_gpu = tuple(value(node).shape), is_on_gpu(value(node))
        if not (splits_dims and is_gpu and nodes.is_static(shape) and all(shape)):
            return cls(shape, tuple(dims), is_gpu)
        factors = _split_dims(shape, _list_neighbour_shapes(node))
        owners = [dim for dim, own in enumerate(factors) for _ in own]
        reduced = tuple(loop_dim for loop_dim, dim in enumerate(owners) if dim in dims)
        return cls(flatten_placement(map(tuple, factors)), reduced, True, True)

    def with_dims(self, dims: Dims) -> Self:
        return replace(self, dims=dims)

    def _drop_unit_dims(self, dims: Iterable[int]) -> Dims:
        return tuple(dim for dim in dims if not sizes.known(self.shape[dim], "==", 1))

    @property
    def all_dims(self) -> Dims:
        """Like the next two, it leaves out the dims of size 1."""
        return self._drop_unit_dims(range(len(self.shape)))

    @property
    def reduced_dims(self) -> Dims:
        return self._drop_unit_dims(self.dims)

    @property
    def batch_dims(self) -> Dims:
        return self._drop_unit_dims(other_dims(self.dims, len(self.shape)))

    def is_full(self, placement: Placement) -> bool:
        return len(flatten_placement(placement)) == len(self.all_dims)

    def place(self, shape: Sequence[Size], loop_dims: Dims) -> Placement | None:
        """Return the placement that reshapes `loop_dims` to `shape`, or None if there is none."""
        pending, placement = deque(loop_dims), []
        for size in shape:
            group: list[int] = []
            while not sizes.known(sizes.product(self.shape[dim] for dim in group), "==", size):
                if not pending or (group and not self.merges_dims):
                    return None
                group.append(pending.popleft())
            placement.append(tuple(group))
        return None if pending else tuple(placement)

    def place_view_input(self, node: Node, placement: Placement) -> Placement | None:
        """Return the placement of the input of `node`, if it is a view that the loops can index."""
        if node.op != "call_function" or not node.all_input_nodes:
            return None
        source = value(node.all_input_nodes[0])
        if node.target in (aten.expand.default, aten.alias.default):
            return broadcast_placement(source.shape, placement)
        if node.target is aten.permute.default:
            order: Any = node.args[1]
            by_source = {dim % source.ndim: at for dim, at in zip(order, placement, strict=True)}
            return tuple(by_source[dim] for dim in range(source.ndim))
        if nodes.is_reshape(node):
            return self.place(source.shape, flatten_placement(placement))
        return None
