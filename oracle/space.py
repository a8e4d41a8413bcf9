"""Space: the shapes and values that a kernel must handle, going by its examples."""

import math
import numbers
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler.graph import Graph
from ..compiler.tracing import trace
from ..meta import Dims, Shape, TensorMeta, dtypes

# From each size in the examples to the one that stands for it in a trial.
type Sizes = Mapping[int, int]
type Bounds = tuple[float, float]

# What a user's function may raise. A call of `sys.exit` must not end a check as if it had passed.
USER_ERRORS = (Exception, SystemExit)

_INDICES = (torch.int32, torch.int64)
_ALONG_DIMS = ("reduce", "scan", "kth", "sort")


def _reduced(graph: Graph) -> list[tuple[Shape, Dims]]:
    """The shape and the dims of each reduction, scan and ordering."""
    found = []
    for node in graph.nodes:
        if node.prim.name in _ALONG_DIMS:
            params = node.named_params
            found.append((node.operands[0].meta.shape, params.get("dims", (params.get("dim"),))))
    return found


def _along(shape: Shape, reduced: Sequence[tuple[Shape, Dims]]) -> Dims:
    if same := [dims for other, dims in reduced if other == shape]:
        return same[0]
    lengths = {other[dim] for other, dims in reduced for dim in dims}
    return tuple(dim for dim, size in enumerate(shape) if size in lengths)


def _indexing(graph: Graph) -> dict[int, int]:
    """For each argument that holds indices, by its place, the size that they point into."""
    origins = {x: {i} for i, x in enumerate(graph.inputs) if x.meta.dtype in _INDICES}
    found = {}
    for node in graph.nodes:
        places = [origins.get(x, set()) for x in node.operands]
        if node.prim.name == "gather":
            found |= dict.fromkeys(places[1], node.operands[0].meta.shape[node.params[0]])
        elif node.prim.name not in _ALONG_DIMS:
            origins |= dict.fromkeys(node.results, set().union(*places))
    return found


def _allowed(sizes: Any, present: Collection[int]) -> dict[int, Collection[int]]:
    if not isinstance(sizes, Mapping):
        raise TypeError(f"check(): sizes= is {sizes!r}; give a dict, as in {{1000: range(4097)}}")
    allowed: dict[int, Any] = {size: [x] if isinstance(x, int) else x for size, x in sizes.items()}
    for size, options in allowed.items():
        if size not in present:
            raise ValueError(
                f"check(): sizes= names {size!r}, but the examples' sizes are {sorted(present)}; "
                "name a size by its value in the examples"
            )
        if isinstance(options, range):
            options = [*options[:1], *options[-1:]]
        is_listed = isinstance(options, Collection) and len(options)
        if not is_listed or not all(isinstance(x, int) and x >= 0 for x in options):
            raise ValueError(
                f"check(): sizes= gives {size} the values {sizes[size]!r}; "
                "give a size, or a range or list of sizes"
            )
    return allowed


def _bounds(values: Any, examples: Sequence[Tensor]) -> dict[int, Bounds]:
    if values is None:
        return {}
    bounds: Any = values
    if not isinstance(values, Mapping):
        bounds = dict.fromkeys(range(len(examples)), values)
    for place, pair in bounds.items():
        is_pair = isinstance(pair, (tuple, list)) and len(pair) == 2
        is_pair = is_pair and all(isinstance(end, numbers.Real) for end in pair)
        if place not in range(len(examples)) or not is_pair or not pair[0] <= pair[1]:
            raise ValueError(
                f"check(): values= is {values!r}; give (low, high), or a dict of those "
                "by the place of the argument"
            )
        dtype = examples[place].dtype
        if not dtypes.is_inexact(dtype) and np.ceil(float(pair[0])) > pair[1]:
            raise ValueError(f"check(): values= leaves argument {place} no integer; widen {pair}")
    return dict(bounds)


class Space:
    """A size is named by its value in the examples. It is one of the `lengths` if the reference
    reduces it, and otherwise one of the `counts` of rows. `along` has each argument's reduced dims.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        examples: Sequence[Tensor],
        sizes: Mapping[int, Any] | None,
        values: Any,
    ) -> None:
        self.reference, self.examples = reference, examples
        self._graphs: dict[tuple[Shape, ...], Graph] = {}
        self.given = {size: size for x in examples for size in x.shape}
        self.allowed = _allowed(sizes or {}, self.given)
        self.bounds = _bounds(values, examples)
        if refusal := self.refusal(self.given):
            refusal.add_note("check(): this came from tracing the reference on the examples")
            raise refusal
        reduced = _reduced(self.graph(self.given))
        self.along = [_along(tuple(x.shape), reduced) for x in examples]
        if not any(self.along):  # the reference reshapes first, or reduces nothing
            self.along = [tuple(range(x.ndim))[0 if reduced else -1 :] for x in examples]
        lengths = {x.shape[d] for x, dims in zip(examples, self.along, strict=True) for d in dims}
        self.lengths = [size for size in self.given if size in lengths]
        self.counts = [size for size in self.given if size not in lengths]
        for size in self.given.keys() - self.allowed.keys():
            if options := self._implied(size):
                self.allowed[size] = options

    def _implied(self, size: int) -> Collection[int] | None:
        """What the reference lets `size` become, if not just anything."""

        def takes(*others: int) -> bool:
            return all(self.accepts(self.given | {size: other}) for other in others)

        if size == 1 and len(self.examples) > 1:  # it broadcasts
            return [size]
        if takes(size + 1):
            return None
        for block in (n for n in range(2, size + 1) if size % n == 0):
            if takes(size + block, size + 2 * block):
                return range(block, sys.maxsize, block)
        return None if takes(2 * size) else [size]

    def shapes(self, sizes: Sizes) -> tuple[Shape, ...]:
        return tuple(tuple(sizes[size] for size in x.shape) for x in self.examples)

    def elements(self, sizes: Sizes) -> int:
        return max(map(math.prod, self.shapes(sizes)))

    def graph(self, sizes: Sizes) -> Graph:
        """The reference at these sizes. It is traced on ints, so it may do anything with them."""
        shapes = self.shapes(sizes)
        if shapes not in self._graphs:
            pairs = zip(shapes, self.examples, strict=True)
            inputs = [TensorMeta(shape, x.dtype, device=x.device) for shape, x in pairs]
            self._graphs[shapes] = trace(self.reference, *inputs)
        return self._graphs[shapes]

    def index_limits(self, sizes: Sizes) -> dict[int, int]:
        """What each argument that is read as indices must stay below, unless it has bounds."""
        limits = _indexing(self.graph(sizes)) if self.accepts(sizes) else {}
        return {place: n for place, n in limits.items() if n and place not in self.bounds}

    def refusal(self, sizes: Sizes) -> BaseException | None:
        try:
            self.graph(sizes)
        except USER_ERRORS as error:  # a reference may assert on its shapes, or divide by a size
            return error
        return None

    def accepts(self, sizes: Sizes) -> bool:
        return self.refusal(sizes) is None

    def nearest(self, size: int, wanted: int) -> int:
        """The allowed stand-in for `size` that is closest to `wanted`."""
        options = self.allowed.get(size, [wanted])
        if isinstance(options, range):
            place = round((wanted - options.start) / options.step)
            return options[min(max(place, 0), len(options) - 1)]
        return min(options, key=lambda option: abs(option - wanted))


def clamped(x: Tensor, low: float, high: float) -> Tensor:
    """`x` with no NaN, and within bounds that its dtype may not hold exactly.

    >>> oracle.clamped(torch.tensor([-5.0, math.nan, 5.0]), 0, 1)
    tensor([0., 0., 1.])
    """
    if x.is_complex():
        return torch.complex(clamped(x.real, low, high), clamped(x.imag, low, high))
    if x.dtype == torch.bool:
        return x
    if not x.is_floating_point():
        info = torch.iinfo(x.dtype)
        return x.clamp(math.ceil(max(low, info.min)), math.floor(min(high, info.max)))
    exact = torch.tensor([low, high], dtype=torch.float64)
    ends = exact.to(x.dtype)
    is_outside = (ends.double() < low) | (ends.double() > high)
    ends = torch.where(is_outside, ends.nextafter(exact.flip(0).to(x.dtype)), ends)
    return x.nan_to_num(0, math.inf, -math.inf).clamp(*ends.tolist())
