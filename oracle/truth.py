"""A graph of prims, evaluated in NumPy. No torch op takes part: those are on trial."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..compiler.graph import Graph, Node
from ..meta import Dims, dtypes, other_dims
from ..prims.reduction import Reduction, read_function, read_reduction
from ..prims.scalar import Scalar
from ..prims.scalar.expr import POSITION, arg
from .accumulation import Rows
from .arithmetic import FLOAT64, Array, beyond_float64
from .bounded import Bounded, Complex, Model, Places, Truth, from_tensor, joined, roundoff
from .naive import remove_range_guards
from .propagation import evaluate

_DOUBLES = (torch.float64, torch.complex128)


def model_of(graph: Graph, chain: float = math.inf) -> Model:
    """A kernel owes float64 only if it returns it, or finds integers from it."""
    given = {x.meta.dtype for x in graph.inputs}
    inexact = {x.dtype for x in graph.outputs if dtypes.is_inexact(x.dtype)}
    if (inexact or given).isdisjoint(_DOUBLES):
        return Model(FLOAT64, torch.float32, chain)
    return Model(beyond_float64(), torch.float64, chain)


def _held_once(x: Array) -> Array:
    """Without the repeats of a broadcast, so that what is common to a row is worked out once."""
    return x[(..., *(np.s_[:] if stride else np.s_[:1] for stride in x.strides))]


def _as_rows(x: Truth, dims: Dims) -> Truth:
    def move(array: Array) -> Array:
        kept = other_dims(dims, array.ndim)
        shape = *(array.shape[d] for d in kept), math.prod(array.shape[d] for d in dims)
        return array.transpose(kept + dims).reshape(shape)

    return x.moved(move)


def _placed(indices: Bounded, source: Bounded, ties: str) -> Bounded:
    """Indices along the last axis of `source`."""
    *kept, length = source.value.shape
    rows = np.arange(math.prod(kept)).reshape(*kept, 1)
    value, rows = np.broadcast_arrays(indices.value, rows)
    flat = source.moved(lambda x: x.reshape(math.prod(kept), length))
    return Bounded(value, indices.error, Places(flat, rows, ties))


def _is_index(reduction: Reduction, result: Any) -> bool:
    return result.op == "arg" and reduction.lift.results[result.value] is POSITION


def _with_ties_settled(x: Truth) -> Truth:
    """A copy of indices, which is what a stable sort gives, leaves no tie open."""
    if isinstance(x, Complex) or not x.places:
        return x
    return Bounded(x.value, x.error, x.places._replace(ties="first"))


def _unless_contested(picked: Truth, index: Bounded) -> Truth:
    """Where another index is as right, so is any value, unless it is one of those that tie."""
    if isinstance(picked, Complex):
        return Complex(*(_unless_contested(part, index) for part in picked))
    places = index.places
    if not places or np.array_equal(picked.value, places.at(index.value).value, equal_nan=True):
        return picked
    return picked.with_error(np.where(places.is_contested(index.value), np.inf, picked.error))


class _Evaluator:
    """Each prim is a method of the same name. Its results may be left broadcast."""

    def __init__(self, graph: Graph, model: Model) -> None:
        self.graph, self.model = graph, model

    def __call__(self, node: Node, operands: list[Truth]) -> list[Truth]:
        results = getattr(self, node.prim.name)(node, operands, *node.params)
        return [
            result.moved(lambda x, shape=like.meta.shape: np.broadcast_to(x, shape))
            for result, like in zip(results, node.results, strict=True)
        ]

    def map(self, _: Node, operands: list[Truth], text: str, __: bool) -> list[Truth]:
        function = read_function(text)
        leaves = dict(zip(function.args, [x.moved(_held_once) for x in operands], strict=True))
        return [_with_ties_settled(x) for x in evaluate(function.results, leaves, self.model)]

    def convert_element_type(self, node: Node, operands: list[Truth], dtype: Any) -> list[Truth]:
        leaf = arg(0, node.operands[0].meta.dtype)
        return evaluate([Scalar(leaf).to(dtype).expr], {leaf: operands[0]}, self.model)

    def _rows(self, node: Node, operands: list[Truth], text: str, dims: Dims) -> Rows:
        shape = node.operands[0].meta.shape
        kept = [shape[d] for d in other_dims(dims, len(shape))]
        later = self.graph.nodes[self.graph.nodes.index(node) + 1 :]
        return Rows(
            remove_range_guards(read_reduction(text)).pruned(),
            [_as_rows(x, dims) for x in operands],
            (*kept, math.prod(shape[d] for d in dims)),
            self.model,
            is_final=not any(x.prim.name == "map" for x in later),
        )

    def _with_places(self, rows: Rows, results: list[Truth], ties: str) -> list[Truth]:
        """An index is taken to point at an extreme of the first part of the state."""
        reduction = rows.reduction
        found = [_is_index(reduction, x) for x in reduction.finish.results]
        if not any(found):
            return results
        source = rows.lifted()[0]
        pairs = zip(results, found, strict=True)
        return [_placed(x, source, ties) if is_index else x for x, is_index in pairs]

    def reduce(self, node: Node, operands: list[Truth], text: str, dims: Dims) -> list[Truth]:
        rows = self._rows(node, operands, text, dims)
        shape = (*rows.shape[:-1], 1)
        results = self._with_places(rows, rows.reduce(), "first")
        return [x.moved(lambda array: np.broadcast_to(array, shape)[..., 0]) for x in results]

    def scan(self, node: Node, operands: list[Truth], text: str, dim: int, *flags: bool) -> Any:
        rows = self._rows(node, operands, text, (dim,))
        results = self._with_places(rows, rows.scan(*flags), "first" if flags[0] else "earlier")
        return [
            x.moved(lambda array: np.moveaxis(np.broadcast_to(array, rows.shape), -1, dim))
            for x in results
        ]

    def sort(self, _: Node, operands: list[Truth], dim: int, descending: bool) -> list[Truth]:
        source = _as_rows(operands[0], (dim,))
        keys = source.value[..., ::-1] if descending else source.value
        order = np.argsort(keys, -1, kind="stable")
        if descending:
            order = keys.shape[-1] - 1 - order[..., ::-1]
        values = source.moved(lambda x: np.take_along_axis(x, order, -1))
        if not source.is_exact:  # a rank moves no more than the most that an element does
            values = values.with_error(source.error.max(-1, keepdims=True, initial=0))
        results = values, _placed(Bounded(order), source, "any")
        return [x.moved(lambda array: np.moveaxis(array, -1, dim)) for x in results]

    def kth(
        self,
        node: Node,
        operands: list[Truth],
        dim: int,
        descending: bool,
        rank_bound: int | None = None,
    ) -> list[Truth]:
        ordered, ranks = self.sort(node, operands, dim, descending), operands[1]
        if rank_bound is not None and (ranks.value >= rank_bound).any():
            raise IndexError(f"rank {ranks.value.max()} is not less than rank_bound={rank_bound}")
        values, indices = (self.gather(node, [x, ranks], dim)[0] for x in ordered)
        if not ranks.is_exact:  # a rank that was rounded from a float may be one off
            last = ordered[0].value.shape[dim] - 1
            for step in (-1, 1):
                nearby = np.clip(ranks.value + step * (ranks.error > 0), 0, last)
                gap = np.abs(np.take_along_axis(ordered[0].finite, nearby, dim) - values.finite)
                values = values.with_error(values.error + gap)
        return [values, indices]

    def gather(self, _: Node, operands: list[Truth], dim: int) -> list[Truth]:
        source, index = operands[0], operands[1].value
        if (index < 0).any():
            raise IndexError(f"index {index.min()} is out of bounds")
        picked = source.moved(lambda x: np.take_along_axis(x, index, dim))
        return [_unless_contested(picked, operands[1])]

    def scatter_add(self, node: Node, operands: list[Truth], dim: int, size: int) -> list[Truth]:
        terms, index = operands
        if isinstance(terms, Complex):
            return [Complex(*(self.scatter_add(node, [x, index], dim, size)[0] for x in terms))]
        places = list(np.indices(index.value.shape, sparse=True))
        places[dim] = index.value

        def total(x: Array) -> Array:
            totals = np.zeros(node.results[0].meta.shape, np.result_type(x))
            np.add.at(totals, tuple(places), x)
            return totals

        if not node.results[0].meta.dtype.is_floating_point:
            return [terms.moved(total)]
        drift = total(np.float64(1)) * total(terms.size) * roundoff(self.model.accumulator)
        return [Bounded(total(terms.value), total(terms.error) + drift)]

    def broadcast_in_dim(self, _: Node, operands: list[Truth], shape: Any, dims: Dims) -> Any:
        return [operands[0].moved(lambda x: np.expand_dims(x, other_dims(dims, len(shape))))]

    def reshape(self, _: Node, operands: list[Truth], shape: Dims) -> list[Truth]:
        return [operands[0].moved(lambda x: x.reshape(shape))]

    def transpose(self, _: Node, operands: list[Truth], permutation: Dims) -> list[Truth]:
        return [operands[0].moved(lambda x: x.transpose(permutation))]

    def slice(self, _: Node, operands: list[Truth], dim: int, start: int, length: int) -> Any:
        return [operands[0].moved(lambda x: x.take(np.arange(start, start + length), dim))]

    def concatenate(self, _: Node, operands: list[Truth], dim: int) -> list[Truth]:
        return [joined(lambda *x: np.concatenate(x, dim), operands)]

    def iota(self, _: Node, __: list[Truth], length: int, start: int) -> list[Truth]:
        return [Bounded(np.arange(start, start + length))]


def truth_of(graph: Graph, inputs: Sequence[torch.Tensor], model: Model) -> list[Truth]:
    """The results of `graph`, each with the error that a kernel like `model` may make."""

    def read(tensor: torch.Tensor) -> Truth:
        return from_tensor(tensor, model.arithmetic)

    with np.errstate(all="ignore"):
        return graph.interpret([read(x) for x in inputs], _Evaluator(graph, model), read)
