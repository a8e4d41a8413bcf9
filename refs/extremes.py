"""Maxima and minima: their values, their places, and their running forms. NaN beats any number."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .. import prims
from ..meta import (
    DimsLike,
    TensorLike,
    canonical_dims,
    dtypes,
    each_dim,
    is_empty_list,
    reduced_shape,
    refusal,
)
from ..prims import Monoid
from ..prims.prim import check_operand, is_operand
from ..prims.scalar import Scalar, fold, isnan, maximum, minimum, position, where
from .out import Out
from .pipeline import broadcast_together, one_dim, reduce, require_elements, require_kernel, scan
from .registry import ref

NO_INDEX = 2**63 - 1

LARGEST = Monoid(merge=fold.max, identity=-math.inf)
SMALLEST = Monoid(merge=fold.min, identity=math.inf)
EXTENT = Monoid(
    lift=lambda x: (x, x),
    merge=lambda state: (fold.min(state[0]), fold.max(state[1])),
    identity=(math.inf, -math.inf),
)


@functools.cache
def locating(extreme: Monoid) -> Monoid:
    """The value of `LARGEST` or `SMALLEST`, and the first place that has it."""

    def merge(state: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        value, index = state
        assert extreme.merge
        best = extreme.merge(value)
        return best, fold.min(where((value == best) | isnan(value), index, NO_INDEX))

    return Monoid(
        lift=lambda x: (x, position()),
        merge=merge,
        identity=(extreme.identity, NO_INDEX),
        derivative=lambda _, state, cotangents: where(position() == state[1], cotangents[0], 0),
    )


@functools.cache
def indexing(extreme: Monoid) -> Monoid:
    return locating(extreme).replace(finish=lambda state: state[1], derivative=None)


@functools.cache
def _running(extreme: Monoid) -> Monoid:
    """As `locating`, but of tied values the last is taken."""

    def combine(p: tuple[Scalar, Scalar], q: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        takes = (q[0] >= p[0] if extreme is LARGEST else q[0] <= p[0]) | isnan(q[0])
        return where(takes, q[0], p[0]), where(takes, maximum(p[1], q[1]), p[1])

    return Monoid(combine, (extreme.identity, 0), lambda x: (x, position()))


def _reduce_values(monoid: Monoid, input: TensorLike, dim: DimsLike, keepdim: bool) -> Any:
    if_empty = RuntimeError if dim is None or is_empty_list(dim) else IndexError
    require_elements(input, each_dim(dim, input.ndim), if_empty)
    dims = canonical_dims(dim, input.ndim)
    require_kernel(input.dtype, dtypes.ORDERED, input.shape)
    if input.dtype.is_complex:  # and so empty
        return prims.reshape(input, reduced_shape(input.shape, dims, keepdim))
    return reduce(monoid, input, dims, keepdim)


def _reduce_places(monoid: Monoid, input: TensorLike, dim: int | None, keepdim: bool) -> Any:
    dims = canonical_dims(None, input.ndim) if dim is None else one_dim(dim, input.ndim)
    require_elements(input, dims, IndexError)
    if input.dtype.is_complex:
        dtypes.check_dtype(input.dtype, dtypes.ORDERED, TypeError)
    require_kernel(input.dtype, dtypes.ORDERED, input.shape)
    return reduce(monoid, input, dims, keepdim)


@ref("amax")
def amax(input: TensorLike, dim: DimsLike = (), keepdim: bool = False) -> TensorLike:
    """The largest value over `dim`, as `torch.amax`. Ties share the gradient evenly.

    >>> refs.amax(torch.tensor([[1, 5], [7, 2]]), dim=1)
    tensor([5, 7])
    """
    return _reduce_values(LARGEST, input, dim, keepdim)


@ref("amin")
def amin(input: TensorLike, dim: DimsLike = (), keepdim: bool = False) -> TensorLike:
    """The smallest value over `dim`, as `torch.amin`. Ties share the gradient evenly.

    >>> refs.amin(torch.tensor([[1, 5], [7, 2]]), dim=1)
    tensor([1, 2])
    """
    return _reduce_values(SMALLEST, input, dim, keepdim)


@ref("aminmax")
def aminmax(input: TensorLike, *, dim: int | None = None, keepdim: bool = False) -> Any:
    """The smallest and largest values in one pass, as `torch.aminmax`.

    >>> tuple(refs.aminmax(torch.tensor([3, 1, 2])))
    (tensor(1), tensor(3))
    """
    if input.dtype.is_complex:
        dtypes.check_dtype(input.dtype, dtypes.ORDERED, TypeError)
    if dim is not None:
        require_elements(input, one_dim(dim, input.ndim), IndexError)
    return torch.return_types.aminmax(_reduce_values(EXTENT, input, dim, keepdim))


def _argument(extreme: Monoid, input: TensorLike, dim: int | None, keepdim: bool) -> TensorLike:
    if input.dtype == torch.bool or input.dtype.is_complex:
        kind = TypeError if input.dtype.is_complex else NotImplementedError
        dtypes.check_dtype(input.dtype, dtypes.ORDERED - dtypes.BOOL, kind)
    return _reduce_places(indexing(extreme), input, dim, keepdim)


@ref("argmax")
def argmax(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> TensorLike:
    """The first place of the largest value, as `torch.argmax`.

    >>> refs.argmax(torch.tensor([[1, 7], [7, 2]]))
    tensor(1)
    """
    return _argument(LARGEST, input, dim, keepdim)


@ref("argmin")
def argmin(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> TensorLike:
    """The first place of the smallest value, as `torch.argmin`.

    >>> refs.argmin(torch.tensor([4, 1, 1]))
    tensor(1)
    """
    return _argument(SMALLEST, input, dim, keepdim)


@functools.cache
def _picking(extreme: Monoid, dtype: torch.dtype) -> prims.Elementwise:
    pick = maximum if extreme is LARGEST else minimum
    return prims.Elementwise(lambda a, b: pick(a.to(dtype), b.to(dtype)))


def _or_of_two(extreme: Monoid) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Adds torch's elementwise overload, which a tensor picks unless it is passed as `dim=`."""

    def decorate(reduction: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(reduction)
        def overloaded(input: TensorLike, *args: Any, **kwargs: Any) -> Any:
            if not ("other" in kwargs or (args and is_operand(args[0]))):
                return reduction(input, *args, **kwargs)
            other, *more = *args, *kwargs.values()
            if more:
                raise refusal(TypeError, "a second tensor takes no dim or keepdim; drop them")
            check_operand(other)
            if (dtype := dtypes.promoted(input, other)).is_complex:
                raise refusal(TypeError, "complex numbers have no order; compare their abs")
            return prims.map(_picking(extreme, dtype), *broadcast_together(input, other))

        return overloaded

    return decorate


def _max_or_min(
    extreme: Monoid, return_type: Any, input: TensorLike, dim: int | None, keepdim: bool
) -> Any:
    if dim is not None:
        return return_type(_reduce_places(locating(extreme), input, dim, keepdim))
    if keepdim:
        raise refusal(TypeError, "keepdim needs a dim; pass one, or use amax or amin")
    return _reduce_values(extreme, input, None, False)


@ref("max", out=Out.CASTS)
@_or_of_two(LARGEST)
def max(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> Any:
    """The largest value; along `dim`, with its first place; or of two tensors. As `torch.max`.

    >>> refs.max(torch.tensor([[1, 5], [7, 2]]), 1).indices
    tensor([1, 0])
    """
    return _max_or_min(LARGEST, torch.return_types.max, input, dim, keepdim)


@ref("min", out=Out.CASTS)
@_or_of_two(SMALLEST)
def min(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> Any:
    """The smallest value; along `dim`, with its first place; or of two tensors. As `torch.min`.

    >>> refs.min(torch.tensor([[1, 5], [7, 2]]), 1).values
    tensor([1, 2])
    """
    return _max_or_min(SMALLEST, torch.return_types.min, input, dim, keepdim)


def _cumulative(extreme: Monoid, input: TensorLike, dim: int) -> tuple[TensorLike, TensorLike]:
    if one_dim(dim, input.ndim):  # eager just copies a 0-d tensor
        require_kernel(input.dtype, dtypes.ORDERED, input.shape)
    return scan(_running(extreme), input, dim)


@ref("cummax")
def cummax(input: TensorLike, dim: int) -> Any:
    """The running maximum along `dim`, and the last place that had it, as `torch.cummax`.

    >>> refs.cummax(torch.tensor([1, 3, 2, 3]), 0).indices
    tensor([0, 1, 1, 3])
    """
    return torch.return_types.cummax(_cumulative(LARGEST, input, dim))


@ref("cummin")
def cummin(input: TensorLike, dim: int) -> Any:
    """The running minimum along `dim`, and the last place that had it, as `torch.cummin`.

    >>> refs.cummin(torch.tensor([2, 3, 1]), 0).values
    tensor([2, 2, 1])
    """
    return torch.return_types.cummin(_cumulative(SMALLEST, input, dim))
