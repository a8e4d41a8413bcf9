"""Medians and quantiles. Elements that `where` leaves out become NaNs that are skipped."""

import functools
import math
from typing import Any

import torch

from ... import prims
from ...meta import Shape, TensorLike, dtypes, other_dims, reduced_shape, refusal, sizes
from ...prims import Elementwise, Monoid
from ...prims.indexing import resized
from ...prims.ordering import SORTABLE
from ...prims.scalar import Scalar, fold, isfinite, isnan, where
from .. import ranks
from ..pipeline import require_elements
from ..ranks import Method
from ..sums import averaging, running_total
from .operands import IS_NEGATIVE, as_operand, refuse_if
from .pipeline import ArrayLike, Axis, Slices, weights_for
from .promotion import mean_dtype, promoted
from .registry import numpy_ref, renamed


def _plotting_position(alpha: float, beta: float) -> Method:
    """Hyndman and Fan's continuous family."""
    return lambda q, n: n * q + (alpha + q * (1 - alpha - beta)) - 1


_CONTINUOUS: dict[str, Method] = {
    "linear": ranks.linear,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(1 / 2, 1 / 2),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}
_METHODS: dict[str, Method] = {
    **ranks.INTERPOLATIONS,
    **_CONTINUOUS,
    "inverted_cdf": lambda q, n: (n * q).ceil() - 1,
    "averaged_inverted_cdf": lambda q, n: ((n * q).floor() + (n * q).ceil() - 1) / 2,
    "closest_observation": lambda q, n: (n * q).round() - 1,
}
_WHOLE_RANKS = {"lower", "higher", "nearest", "inverted_cdf", "closest_observation"}

_BLANKED = Elementwise(lambda x, keep: where(keep, x.to(mean_dtype(x.dtype)), math.nan))
_LEFT_OUT = Monoid(merge=fold.sum, identity=0, lift=lambda keep: (~keep).long())
_HUNDREDTH = Elementwise(lambda q: q.to(mean_dtype(q.dtype)) / 100)
_ZERO_UNLESS = Elementwise(lambda weight, keep: where(keep, weight, 0))
_IS_NUMBER = Elementwise(lambda x: ~isnan(x))
_IS_TRUE = Elementwise(lambda flag: flag)


@functools.cache
def _rounding_like(method: Method, dtype: torch.dtype) -> Method:
    """NumPy decides which side of a step `q` is on in the precision of `q`, so that float32's
    0.7 of 10 is 7. We do too, while that precision can tell the ranks apart.
    """

    def rounding(q: Scalar, n: Scalar) -> Scalar:
        narrow = method(q.to(dtype), n.to(dtype))
        return where(n <= 0.5 / torch.finfo(dtype).eps, narrow, method(q, n))

    return method if dtype == torch.float64 else rounding


def _rows(slices: Slices, *more: TensorLike) -> tuple[int, TensorLike | None, list[TensorLike]]:
    """The dim of the rows, how many elements each leaves out, and the input and `more` as rows."""
    a, mask = slices.a, slices.mask
    dim, rows = ranks.as_rows(
        slices.dims, a if mask is None else prims.map(_BLANKED, a, mask), *more
    )
    return dim, None if mask is None else prims.reduce(_LEFT_OUT, mask, slices.dims), rows


def _shaped(values: TensorLike, q_shape: Shape, slices: Slices) -> TensorLike:
    shape = reduced_shape(slices.a.shape, slices.dims, slices.keepdims)
    return ranks.quantiles_first(values, q_shape, shape)


def _median(name: str, summary: str, shown: str) -> Any:
    def function(
        a: ArrayLike,
        axis: Axis = None,
        out: TensorLike | None = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
        *,
        where: ArrayLike = True,
    ) -> TensorLike:
        slices = Slices.of(a, axis, keepdims, where, strict_0d=True)
        dtype = mean_dtype(slices.a.dtype)
        if sizes.known(sizes.product(slices.a.shape), "==", 0):
            return slices.reduce(averaging(dtype))  # NaN
        dim, left_out, (rows,) = _rows(slices)
        half = ranks.constant(rows, 0.5, torch.float64)
        midpoint = ranks.make_midpoint(dtype)
        values = ranks.quantiles(rows, dim, half, ranks.linear, midpoint, "nan" in name, left_out)
        return _shaped(values, (), slices)

    doc = f"""The {summary} over `axis`, as `numpy.{name}`. The input is never overwritten.

    >>> refs.numpy.{name}(torch.tensor([4.0, math.nan, 1.0]))
    tensor({shown})
    """
    return numpy_ref(renamed(function, name, doc))


median = _median("median", "median", "nan")
nanmedian = _median("nanmedian", "median of what is not NaN", "2.5000")


@functools.cache
def _first_reaching(dtype: torch.dtype) -> Monoid:
    """How many cumulative weights fall short of a share `q`, compared in `dtype`."""

    def lift(cumulative: Scalar, total: Scalar, q: Scalar) -> Scalar:
        return ((cumulative == 0) | ((cumulative / total).to(dtype) < q)).long()

    return Monoid(merge=fold.sum, identity=0, lift=lift)


@functools.cache
def _weighted_rank(skips_nan: bool) -> Elementwise:
    def settle(
        rank: Scalar, total: Scalar, q: Scalar, length: Scalar, nans: Scalar, left_out: Any = 0
    ) -> tuple[Scalar, Scalar]:
        skipped = nans if skips_nan else left_out
        is_unusable = (length > skipped) & ~(isfinite(total) & (total > 0))
        rank = where((length == skipped) | (nans > skipped), length - 1, rank)  # where a NaN is
        return where(is_unusable | ~((q >= 0) & (q <= 1)), -1, rank), is_unusable

    return Elementwise(settle)


def _weighted(slices: Slices, q: TensorLike, weights: TensorLike, skips_nan: bool) -> TensorLike:
    """The inverted CDF, in which each value has its weight. Laid out as by `ranks.quantiles`."""
    if slices.mask is not None:
        weights = prims.map(_ZERO_UNLESS, weights, slices.mask)
    refuse_if(IS_NEGATIVE, weights, ValueError, "weights must be non-negative")
    dim, left_out, (rows, weights) = _rows(slices, weights)
    length = rows.shape[dim]
    ordered, origins = prims.sort(rows, dim)
    weights = prims.gather(weights, origins, dim)
    if skips_nan:
        weights = prims.map(_ZERO_UNLESS, weights, prims.map(_IS_NUMBER, ordered))
    cumulative = prims.scan(running_total(torch.float64, rows.device), weights, dim)
    total = prims.slice(cumulative, dim, length - 1, 1)

    shape = resized(rows.shape, dim, q.shape[0])
    pairs, own = (*shape[: dim + 1], *rows.shape[dim:]), other_dims((dim,), rows.ndim + 1)
    operands = [prims.broadcast_in_dim(x, pairs, own) for x in (cumulative, total)]
    operands.append(prims.broadcast_in_dim(q, pairs, (dim,)))
    rank, is_unusable = prims.map(
        _weighted_rank(skips_nan),
        prims.reduce(_first_reaching(mean_dtype(q.dtype)), operands, (dim + 1,)),
        prims.broadcast_in_dim(total, shape, range(rows.ndim)),
        *ranks.per_quantile(rows, dim, q, left_out),
    )
    refuse_if(_IS_TRUE, is_unusable, ValueError, "weights included NaN, inf or were all zero")
    return ranks.dim_last(ranks.IDENTITY, dim, prims.gather(ordered, rank, dim))


def _checked_q(q: ArrayLike, a: TensorLike, whole: int) -> tuple[TensorLike, Shape]:
    """`q` out of `whole` as a vector of shares of 1, and the shape that it had."""
    given, q = q, as_operand(q, a)
    dtypes.check_dtype(q.dtype, SORTABLE, TypeError, "q")
    ranks.check_quantiles(given if type(given) in (int, float) else q, whole, ValueError)
    if q.ndim > 2:
        raise refusal(ValueError, f"q has shape {tuple(q.shape)}; pass a scalar or 1d one")
    vector = prims.reshape(q, (sizes.product(q.shape),))
    return vector if whole == 1 else prims.map(_HUNDREDTH, vector), tuple(q.shape)


def _interpolated_dtype(
    a: torch.dtype, q: torch.dtype, method: str, is_weak: bool
) -> torch.dtype | None:
    """None if the method picks elements as they are."""
    if method in _WHOLE_RANKS or (method == "linear" and not q.is_floating_point):
        return None
    if a == torch.bool:
        raise refusal(TypeError, f"method {method!r} cannot interpolate bools; convert them")
    return mean_dtype(a) if is_weak else promoted(a, mean_dtype(q))


def _quantile(name: str, summary: str, whole: int, shown: str) -> Any:
    skips_nan = "nan" in name

    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axis = None,
        out: TensorLike | None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: ArrayLike = None,
        where: ArrayLike = True,
    ) -> TensorLike:
        a, is_weak = as_operand(a), type(q) in (int, float)
        dtypes.check_dtype(a.dtype, SORTABLE, TypeError)
        q, q_shape = _checked_q(q, a, whole)
        if not isinstance(method, str) or method not in _METHODS:
            raise refusal(ValueError, f"{method!r} is not a method; use {', '.join(_METHODS)}")
        if weights is not None and method != "inverted_cdf":
            raise refusal(ValueError, f"method {method!r} takes no weights; use 'inverted_cdf'")
        slices = Slices.of(a, axis, keepdims, where, strict_0d=True)
        weights = None if weights is None else weights_for(weights, a, axis)
        if skips_nan and sizes.known(sizes.product(a.shape), "==", 0):
            return slices.reduce(averaging(mean_dtype(a.dtype)))  # as NumPy: no dims for q
        require_elements(a, slices.dims, IndexError)
        if weights is not None:
            return _shaped(_weighted(slices, q, weights, skips_nan), q_shape, slices)
        dtype = _interpolated_dtype(a.dtype, q.dtype, method, is_weak)
        place = _METHODS[method]
        if method not in _CONTINUOUS:
            place = _rounding_like(place, mean_dtype(q.dtype))
        dim, left_out, (rows,) = _rows(slices)
        lerp = None if dtype is None else ranks.make_lerp(dtype, dtype)
        values = ranks.quantiles(rows, dim, q, place, lerp, skips_nan, left_out)
        return _shaped(values, q_shape, slices)

    doc = f"""The {summary} over `axis`, as `numpy.{name}`.

    The input is never overwritten. With `where`, bools and integers give float64.

    >>> refs.numpy.{name}(torch.tensor([4.0, math.nan, 1.0]), {whole / 4}, method="lower")
    tensor({shown})
    """
    return numpy_ref(renamed(function, name, doc))


quantile = _quantile("quantile", "quantiles `q`", 1, "nan")
percentile = _quantile("percentile", "percentiles `q`", 100, "nan")
nanquantile = _quantile("nanquantile", "quantiles of what is not NaN", 1, "1.")
nanpercentile = _quantile("nanpercentile", "percentiles of what is not NaN", 100, "1.")
