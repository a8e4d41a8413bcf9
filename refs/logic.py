"""Reductions of truth values: all, any and count_nonzero."""

import functools
import operator
from collections.abc import Callable

import torch

from ..meta import DimsLike, TensorLike, canonical_dims, is_empty_list
from ..prims import Monoid
from ..prims.scalar import Scalar
from .out import Out
from .pipeline import reduce
from .registry import ref

COUNTING_NONZERO = Monoid(operator.add, 0, lambda x: (x != 0).to(torch.int64))


@functools.cache
def testing(combine: Callable[[Scalar, Scalar], Scalar], dtype: torch.dtype) -> Monoid:
    """`combine` is `operator.and_` or `operator.or_`."""
    return Monoid(combine, combine is operator.and_, lambda x: x != 0, lambda s: s.to(dtype))


def _test(
    combine: Callable[[Scalar, Scalar], Scalar], input: TensorLike, dim: DimsLike, keepdim: bool
) -> TensorLike:
    # Two quirks of these ops alone: no dims means none, and uint8 stays uint8.
    dims = () if is_empty_list(dim) else canonical_dims(dim, input.ndim)
    dtype = torch.uint8 if input.dtype == torch.uint8 else torch.bool
    return reduce(testing(combine, dtype), input, dims, keepdim)


@ref("all", out=Out.TRUTH)
def all(input: TensorLike, dim: DimsLike = None, keepdim: bool = False) -> TensorLike:
    """Whether no element over `dim` is zero, as `torch.all`.

    >>> refs.all(torch.tensor([[1, 0], [2, 3]]), dim=1)
    tensor([False,  True])
    """
    return _test(operator.and_, input, dim, keepdim)


@ref("any", out=Out.TRUTH)
def any(input: TensorLike, dim: DimsLike = None, keepdim: bool = False) -> TensorLike:
    """Whether some element over `dim` is not zero, as `torch.any`.

    >>> refs.any(torch.tensor([[0, 0], [0, 3]]), dim=1)
    tensor([False,  True])
    """
    return _test(operator.or_, input, dim, keepdim)


@ref("count_nonzero", out=None)
def count_nonzero(input: TensorLike, dim: DimsLike = None) -> TensorLike:
    """How many elements over `dim` are not zero, as `torch.count_nonzero`.

    >>> refs.count_nonzero(torch.tensor([0.0, 2.0, math.nan]))
    tensor(2)
    """
    return reduce(COUNTING_NONZERO, input, canonical_dims(dim, input.ndim), False)
