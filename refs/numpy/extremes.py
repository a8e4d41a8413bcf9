"""Maxima, minima, their places and their difference. Complex numbers are ordered by real part,
then by imaginary part.
"""

import functools
import math
from typing import Any

import torch

from ... import prims
from ...meta import TensorLike, dtypes, refusal
from ...prims import Monoid
from ...prims.scalar import Scalar, as_scalar, fold, isnan, position, where
from ..extremes import EXTENT, LARGEST, NO_INDEX, SMALLEST, locating
from ..sums import skipping_nan
from .operands import IS_NEGATIVE, cast, refuse_if
from .pipeline import ArrayLike, Axis, Join, Slices, working_dtype
from .promotion import INTEGRAL
from .registry import check_same_kind, numpy_ref, renamed


def _beats(extreme: Monoid, a: Scalar, b: Scalar) -> Scalar:
    return ~isnan(b) & (isnan(a) | (a > b if extreme is LARGEST else a < b))


@functools.cache
def _locating(extreme: Monoid, is_complex: bool) -> Monoid:
    if not is_complex:
        return locating(extreme)

    def combine(p: tuple[Scalar, Scalar], q: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        takes = _beats(extreme, q[0], p[0]) | (~_beats(extreme, p[0], q[0]) & (q[1] < p[1]))
        return where(takes, q[0], p[0]), where(takes, q[1], p[1])

    end = complex(extreme.identity, extreme.identity)
    return Monoid(combine, (end, NO_INDEX), lambda z: (z, position()))


@functools.cache
def _valuing(extreme: Monoid, is_complex: bool) -> Monoid:
    return (
        _locating(extreme, True).replace(finish=lambda state: state[0]) if is_complex else extreme
    )


def _nan_if_empty(monoid: Monoid) -> Monoid:
    """Tells a slice with no elements from one whose extreme is the identity, an infinity."""

    def finish(state: tuple[Any, Scalar]) -> Scalar:
        inner, count = state
        return where(count > 0, monoid.finish(inner) if monoid.finish else inner, math.nan)

    parts: dict[str, Any] = {
        "lift": lambda x: (monoid.lift(x) if monoid.lift else x, as_scalar(1, torch.int32)),
        "identity": (monoid.identity, 0),
        "finish": finish,
    }
    if merge := monoid.merge:
        return Monoid(merge=lambda state: (merge(state[0]), fold.max(state[1])), **parts)
    combine: Any = monoid.combine
    return Monoid(lambda p, q: (combine(p[0], q[0]), p[1] | q[1]), **parts)


@functools.cache
def _extreme(extreme: Monoid, dtype: torch.dtype, skips_nan: bool) -> tuple[Monoid, Join]:
    """The Monoid, and how `initial` joins its result."""

    def join(initial: Scalar, result: Scalar) -> Scalar:
        takes = _beats(extreme, initial, result)
        if skips_nan:
            takes = (takes & ~isnan(initial)) | isnan(result)
        return where(takes, initial, result)

    monoid = _valuing(extreme, dtype.is_complex)
    return skipping_nan(_nan_if_empty(monoid)) if skips_nan else monoid, join


def _extreme_value(name: str, summary: str, shown: str) -> Any:
    extreme = LARGEST if "max" in name else SMALLEST

    def function(
        a: ArrayLike,
        axis: Axis = None,
        out: TensorLike | None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: ArrayLike = True,
    ) -> TensorLike:
        slices = Slices.of(a, axis, keepdims, where)
        if initial is None:
            if slices.mask is not None:
                raise refusal(ValueError, "where may leave a slice empty; pass initial too")
            slices.require_elements("pass initial")
        dtype = working_dtype(slices.a, None, out)
        monoid, join = _extreme(extreme, dtype, "nan" in name and dtypes.is_inexact(dtype))
        return slices._replace(a=cast(slices.a, dtype)).fold(monoid, join, dtype, initial)

    doc = f"""The {summary} over `axis`, as `numpy.{name}`. Ties share the gradient evenly.

    >>> refs.numpy.{name}(torch.tensor([1.0, 5.0, math.nan]))
    tensor({shown})
    """
    return numpy_ref(renamed(function, name, doc))


max = _extreme_value("max", "largest value", "nan")
min = _extreme_value("min", "smallest value", "nan")
amax = _extreme_value("amax", "largest value", "nan")
amin = _extreme_value("amin", "smallest value", "nan")
nanmax = _extreme_value("nanmax", "largest value that is not NaN", "5.")
nanmin = _extreme_value("nanmin", "smallest value that is not NaN", "1.")


@functools.cache
def _indexing(extreme: Monoid, is_complex: bool, skips_nan: bool) -> Monoid:
    monoid = _locating(extreme, is_complex).replace(
        finish=lambda state: where(state[1] == NO_INDEX, -1, state[1]), derivative=None
    )
    return skipping_nan(monoid) if skips_nan else monoid


def _extreme_place(name: str, summary: str, shown: int) -> Any:
    extreme = LARGEST if "max" in name else SMALLEST

    def function(
        a: ArrayLike,
        axis: Axis = None,
        out: TensorLike | None = None,
        *,
        keepdims: bool = False,
        where: ArrayLike = True,
    ) -> TensorLike:
        slices = Slices.of(a, axis, keepdims, where)
        slices.require_elements("reduce an axis with elements")
        if out is not None:
            dtypes.check_dtype(out.dtype, INTEGRAL - {torch.uint64}, TypeError, "out")
        index = slices.reduce(_indexing(extreme, slices.a.dtype.is_complex, "nan" in name))
        if "nan" in name:
            refuse_if(IS_NEGATIVE, index, ValueError, "All-NaN slice encountered; leave it out")
        return index

    doc = f"""The first place of the {summary} over `axis`, as `numpy.{name}`.

    Over several axes it is a row-major index among them. It is -1 if `where` leaves nothing.

    >>> refs.numpy.{name}(torch.tensor([1.0, 5.0, math.nan]))
    tensor({shown})
    """
    return numpy_ref(renamed(function, name, doc))


argmax = _extreme_place("argmax", "largest value", 2)
argmin = _extreme_place("argmin", "smallest value", 2)
nanargmax = _extreme_place("nanargmax", "largest value that is not NaN", 1)
nanargmin = _extreme_place("nanargmin", "smallest value that is not NaN", 0)


def _span(low: Scalar, high: Scalar, dtype: torch.dtype) -> Scalar:
    return where(high < low, 0, high.to(dtype) - low.to(dtype))  # crossed if all is masked


@functools.cache
def _spanning(dtype: torch.dtype) -> Monoid:
    return EXTENT.replace(finish=lambda state: _span(state[0], state[1], dtype))


@numpy_ref
def ptp(
    a: ArrayLike,
    axis: Axis = None,
    out: TensorLike | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> TensorLike:
    """The largest value less the smallest, as `numpy.ptp`. It is 0 if `where` leaves nothing.

    >>> refs.numpy.ptp(torch.tensor([4, 9, 2]))
    tensor(7)
    """
    slices = Slices.of(a, axis, keepdims, where)
    slices.require_elements("reduce an axis with elements")
    dtype = working_dtype(slices.a, None, out)
    if dtype == torch.bool:
        raise refusal(TypeError, "bools cannot be subtracted; convert the input to integers")
    check_same_kind(dtype, out)
    if not slices.a.dtype.is_complex:
        return slices.reduce(_spanning(dtype))
    ends = [slices.reduce(_valuing(extreme, True)) for extreme in (SMALLEST, LARGEST)]
    return cast(prims.map(lambda low, high: _span(low, high, low.dtype), *ends), dtype)
