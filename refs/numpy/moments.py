"""Means, weighted averages, variances and standard deviations."""

import functools
import math
import numbers
from typing import Any

import torch

from ... import prims
from ...meta import TensorLike, dtypes, refusal
from ...prims import Monoid
from ...prims.scalar import Scalar, fold, maximum, sqrt, where
from ..moments import dispersion
from ..norms import Squares
from ..sums import averaging, skipping_nan
from .operands import as_operand, cast, refuse_if
from .pipeline import ArrayLike, Axis, Slices, aligned, weights_for, working_dtype
from .promotion import mean_dtype, promoted
from .registry import check_same_kind, numpy_ref, renamed

_IS_ZERO = prims.Elementwise(lambda x: x == 0)


def _inputs(
    name: str, a: ArrayLike, axis: Axis, dtype: Any, out: Any, keepdims: bool, where: ArrayLike
) -> tuple[Slices, torch.dtype, bool]:
    """The slices, the dtype to work in, and whether there may be NaN to skip."""
    a = as_operand(a)
    skips_nan = "nan" in name and dtypes.is_inexact(a.dtype)
    slices = Slices.of(a, axis, keepdims, where, strict_0d=where is True and not skips_nan)
    working = working_dtype(a, dtype, out, mean_dtype)
    if skips_nan:
        dtypes.check_dtype(working, dtypes.INEXACT, TypeError, "the result")
        check_same_kind(torch.float64, out)
    return slices, mean_dtype(working) if dtype is None else working, skips_nan


@functools.cache
def _averaging(dtype: torch.dtype) -> Monoid:
    """A mean of integers that is to be an integer is truncated."""
    if dtypes.is_inexact(dtype):
        return averaging(dtype)
    plain: Any = averaging(torch.float64)
    return plain.replace(
        lift=lambda x: plain.lift(x.to(dtype)), finish=lambda state: plain.finish(state).to(dtype)
    )


def _mean(name: str, summary: str, shown: str) -> Any:
    def function(
        a: ArrayLike,
        axis: Axis = None,
        dtype: Any = None,
        out: TensorLike | None = None,
        keepdims: bool = False,
        *,
        where: ArrayLike = True,
    ) -> TensorLike:
        slices, dtype, skips_nan = _inputs(name, a, axis, dtype, out, keepdims, where)
        return slices.reduce(skipping_nan(_averaging(dtype)) if skips_nan else _averaging(dtype))

    doc = f"""The {summary} over `axis`, as `numpy.{name}`.

    >>> refs.numpy.{name}(torch.tensor([1.0, 2.0, math.nan]))
    tensor({shown})
    """
    return numpy_ref(renamed(function, name, doc))


mean = _mean("mean", "mean", "nan")
nanmean = _mean("nanmean", "mean of what is not NaN", "1.5000")


@functools.cache
def _weighted(dtype: torch.dtype, device: torch.device) -> Monoid:
    """The mean in which an element counts as often as its weight says, and the total weight."""
    wide = dtypes.widest_dtype(dtype, device)
    plain: Any = averaging(wide)
    return plain.replace(
        lift=lambda x, weight: [weight.to(dtype).to(wide) * part for part in plain.lift(x)],
        finish=lambda state: (plain.finish(state).to(dtype), state[0].to(dtype)),
    )


@functools.cache
def _counted(dtype: torch.dtype) -> Monoid:
    plain: Any = averaging(dtype)
    return plain.replace(finish=lambda state: (plain.finish(state), state[0].to(dtype)))


@numpy_ref
def average(
    a: ArrayLike,
    axis: Axis = None,
    weights: ArrayLike = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Any:
    """The weighted mean over `axis`, and the sum of the weights if `returned`, as `numpy.average`.

    >>> refs.numpy.average(torch.tensor([1.0, 5.0]), weights=torch.tensor([3.0, 1.0]))
    tensor(2.)
    """
    slices = Slices.of(a, axis, keepdims, where, strict_0d=True)
    dtype = mean_dtype(slices.a.dtype)
    if weights is None:
        return slices.reduce(_counted(dtype) if returned else averaging(dtype))
    weights = weights_for(weights, slices.a, axis)
    monoid = _weighted(promoted(dtype, weights.dtype), slices.a.device)
    result, total = slices.reduce(monoid, weights)
    refuse_if(_IS_ZERO, total, ZeroDivisionError, "the weights of a slice sum to zero")
    return (result, total) if returned else result


def _about_a_centre(dtype: torch.dtype, ddof: float, root: bool) -> Monoid:
    """The mean square, or its `root`, of the differences between two operands."""

    def finish(state: tuple[Scalar, Squares]) -> Scalar:
        count, (unit, total) = state
        square = total / maximum(count.to(total.dtype) - ddof, 0)
        return (sqrt(square) * unit if root else square * unit * unit).to(dtype.to_real())

    return Monoid(
        lift=lambda x, centre: (1, Squares.of(x.to(dtype).widened() - centre)),
        merge=lambda state: (fold.sum(state[0]), state[1].merged()),
        identity=(0, Squares(0, 0)),
        finish=finish,
    )


@functools.cache
def _spread(
    dtype: torch.dtype,
    ddof: float,
    root: bool,
    skips_nan: bool,
    centred: bool,
    device: torch.device,
) -> Monoid:
    monoid: Any = (
        _about_a_centre(dtype, ddof, root)
        if centred
        else dispersion(dtype, ddof, root, False, device)
    )
    if not skips_nan:
        return monoid

    def finish(state: Any) -> Scalar:
        count = state[0] if centred else state[0].count
        return where(count > ddof, monoid.finish(state), math.nan)  # never inf, unlike `var`

    return monoid.replace(finish=finish).only(lambda x, *_: ~x.isnan())


def _dispersion(name: str, summary: str, shown: str) -> Any:
    def function(
        a: ArrayLike,
        axis: Axis = None,
        dtype: Any = None,
        out: TensorLike | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: ArrayLike = True,
        mean: ArrayLike = None,
        correction: float | None = None,
    ) -> TensorLike:
        if correction is not None and ddof != 0:
            raise refusal(ValueError, f"got ddof={ddof} and correction={correction}; pass one")
        slices, working, skips_nan = _inputs(name, a, axis, dtype, out, keepdims, where)
        result = working.to_real() if dtype is None else working
        if "std" in name:
            check_same_kind(torch.float64, out)
        working = mean_dtype(working)
        if slices.a.dtype.is_complex:
            working = torch.promote_types(working, torch.complex64)
        centre = [] if mean is None else [aligned(mean, slices.a, "mean")]
        if centre and dtype is None and not (skips_nan or isinstance(mean, (int, float))):
            working = promoted(working, centre[0].dtype)
            result = working.to_real()
        lost = ddof if correction is None else correction
        if not isinstance(lost, numbers.Real):
            raise refusal(TypeError, f"ddof and correction are real numbers, but got {lost!r}")
        monoid = _spread(
            working, float(lost), "std" in name, skips_nan, bool(centre), slices.a.device
        )
        spread = slices.reduce(monoid, *centre)
        if "std" in name and spread.ndim:  # NumPy truncates a single root, but no array of them
            dtypes.check_dtype(result, dtypes.INEXACT, TypeError, "the result")
        return cast(spread, result)

    doc = f"""The {summary} over `axis`, as `numpy.{name}`.

    >>> refs.numpy.{name}(torch.tensor([1.0, 5.0, math.nan]))
    tensor({shown})
    """
    return numpy_ref(renamed(function, name, doc))


var = _dispersion("var", "variance", "nan")
std = _dispersion("std", "standard deviation", "nan")
nanvar = _dispersion("nanvar", "variance of what is not NaN", "4.")
nanstd = _dispersion("nanstd", "standard deviation of what is not NaN", "2.")
