"""Reductions of truth values and of bits."""

import functools
import operator
from typing import Any

import torch

from ...meta import TensorLike, dtypes
from ...prims import Monoid
from ...prims.scalar import computed
from ..logic import COUNTING_NONZERO, testing
from .pipeline import ArrayLike, Axis, Join, Slices, working_dtype
from .promotion import INTEGRAL
from .registry import numpy_ref, renamed


def _truth(name: str, summary: str, join: Join, shown: bool) -> Any:
    def function(
        a: ArrayLike,
        axis: Axis = None,
        out: TensorLike | None = None,
        keepdims: bool = False,
        *,
        where: ArrayLike = True,
    ) -> TensorLike:
        return Slices.of(a, axis, keepdims, where).reduce(testing(join, torch.bool))

    doc = f"""Whether {summary} element over `axis` is nonzero, as `numpy.{name}`.

    >>> refs.numpy.{name}([1, 0])
    tensor({shown})
    """
    return numpy_ref(renamed(function, name, doc))


all = _truth("all", "every", operator.and_, False)
any = _truth("any", "some", operator.or_, True)


@numpy_ref
def count_nonzero(
    a: ArrayLike, axis: Axis = None, *, keepdims: bool = False, where: ArrayLike = True
) -> TensorLike:
    """How many elements over `axis` are not zero, as `numpy.count_nonzero`.

    >>> refs.numpy.count_nonzero([[0, 2], [3, 4]], axis=1)
    tensor([1, 2])
    """
    return Slices.of(a, axis, keepdims, where).reduce(COUNTING_NONZERO)


@functools.cache
def _bitwise(join: Join, dtype: torch.dtype) -> Monoid:
    identity = -1 if join is operator.and_ else 0
    return Monoid(join, identity, lambda x: computed(x, dtype), lambda bits: bits.to(dtype))


def _bits(name: str, join: Join, shown: int) -> Any:
    def function(
        a: ArrayLike,
        axis: Axis = None,
        dtype: Any = None,
        out: TensorLike | None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: ArrayLike = True,
    ) -> TensorLike:
        slices = Slices.of(a, axis, keepdims, where)
        dtype = working_dtype(slices.a, dtype, out)
        dtypes.check_dtype(dtype, INTEGRAL, TypeError)
        return slices.fold(_bitwise(join, dtype), join, dtype, initial)

    doc = f"""`numpy.bitwise_{name}.reduce`, but over every axis by default, as `sum` is.

    >>> refs.numpy.bitwise_{name}_reduce([0b110, 0b011])
    tensor({shown})
    """
    return numpy_ref(renamed(function, f"bitwise_{name}_reduce", doc))


bitwise_and_reduce = _bits("and", operator.and_, 2)
bitwise_or_reduce = _bits("or", operator.or_, 7)
bitwise_xor_reduce = _bits("xor", operator.xor, 5)
