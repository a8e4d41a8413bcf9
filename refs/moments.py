"""Variance and standard deviation, from one state that cannot overflow, underflow or cancel."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..meta import DimsLike, TensorLike, canonical_dims, dtypes, refusal
from ..prims import Monoid
from ..prims.scalar import (
    Scalar,
    as_scalar,
    binade,
    detach,
    fold,
    from_parts,
    is_moderate,
    isfinite,
    maximum,
    sqrt,
    surrogate,
    times,
    unit_near,
    where,
)
from . import pipeline
from .out import Out
from .registry import ref

_EXACT_COUNT = 2**12  # of equal values, whose residual is a sum of a few ulps each


class Moments(NamedTuple):
    """Of some real values, measured in `unit`s, a power of two near the largest of them.

    Their mean is `pivot + residual`, which holds about twice the digits of either.
    """

    count: Any
    unit: Any
    pivot: Any
    residual: Any
    squares: Any  # the sum of squared deviations from the mean

    @staticmethod
    def of(x: Scalar) -> "Moments":
        zero, one = as_scalar(0, x.dtype), as_scalar(1, x.dtype)
        return Moments(one, one, x, zero, zero)

    def merged(self, least_unit: float = 0.0) -> "Moments":
        """The corrected two-pass algorithm, over weighted states."""
        size = binade(self.pivot) * self.unit
        size = fold.max(where(self.squares > 0, maximum(size, self.unit), size))
        unit = detach(unit_near(maximum(size, least_unit) if least_unit else size))
        ratio, count = self.unit * (1 / unit), fold.sum(self.count)
        centre = self.pivot * ratio
        pivot = detach(fold.sum(self.count * centre) / maximum(count, 1))
        offset = (centre - pivot) + times(self.residual, ratio)
        residual = fold.sum(self.count * offset) / maximum(count, 1)
        spread = self.count * (offset - residual) * (offset - residual)
        squares = fold.sum(times(self.squares, ratio * ratio) + spread)
        return Moments(count, unit, pivot, residual, squares)

    def merged_unscaled(self, accepts_zeros: bool) -> tuple[Scalar, "Moments"]:
        """Two passes in place of four, if the values are moderate and not all but equal."""
        count, centre = fold.sum(self.count), self.pivot * self.unit
        share = 1 / maximum(count, 1)
        pivot = fold.sum(self.count * centre) * share
        offset = (centre - pivot) + times(self.residual, self.unit)
        drift = fold.sum(self.count * offset)
        squares = fold.sum(self.squares * self.unit * self.unit + self.count * offset * offset)
        residual = drift * share
        is_spread = is_moderate(squares) & (residual * drift <= squares * 0.25)
        is_constant = (squares == 0) & (is_moderate(pivot * pivot) | (count == 0))
        if accepts_zeros:  # `squares` may be 0 by underflow, where a sum of magnitudes cannot
            is_constant = fold.sum(abs(offset) + self.squares + abs(self.unit - 1)) == 0
        return is_spread | is_constant, Moments(
            count, 1, pivot, residual, squares - residual * drift
        )

    def mean(self) -> Scalar:
        scaled = where(isfinite(self.pivot), self.pivot + self.residual, self.pivot)
        return where(self.count > 0, scaled * self.unit, float("nan"))

    def deviation(self, x: Scalar) -> Scalar:
        return (x * (1 / self.unit) - self.pivot) - self.residual

    def exact_squares(self) -> Scalar:
        """Unequal values differ by an ulp at least, so anything far less is rounding noise."""
        noise = self.pivot * (torch.finfo(self.pivot.dtype).eps / 16)
        is_noise = (self.count > _EXACT_COUNT) & (self.squares < noise * noise)
        return surrogate(where(is_noise, 0, self.squares), self.squares)


NO_MOMENTS = Moments(0, 1, 0, 0, 0)


def _pooled_squares(parts: Sequence[Moments]) -> tuple[Scalar, Scalar]:
    """The squares of the one or two parts of a number, and the unit that they share."""
    if len(parts) == 1:
        return parts[0].exact_squares(), parts[0].unit
    unit = unit_near(maximum(*(where(m.exact_squares() > 0, m.unit, 0) for m in parts)))
    real, imag = (times(m.exact_squares(), (m.unit / unit) ** 2) for m in parts)
    return real + imag, unit


@functools.cache
def dispersion(
    dtype: torch.dtype, correction: float, root: bool, with_mean: bool, device: torch.device
) -> Monoid:
    """The variance, or its `root`, of elements cast to `dtype`, and their mean if asked for."""

    def freedom(state: Sequence[Moments]) -> Scalar:
        return maximum(state[0].count - correction, 0)

    def finish(state: Sequence[Moments]) -> Any:
        squares, unit = _pooled_squares(state)
        variance = squares / freedom(state)
        spread = (sqrt(variance) * unit if root else variance * unit * unit).to(dtype.to_real())
        return (spread, from_parts(*(m.mean() for m in state)).to(dtype)) if with_mean else spread

    def derivative(x: Scalar, state: Sequence[Moments], cotangents: Any) -> Scalar:
        # By hand, since the chain rule would multiply by the unit before it divided, and overflow.
        of_spread = (cotangents[0] if with_mean else cotangents).widened()
        squares, unit = _pooled_squares(state)
        slope = where((squares == 0) & (freedom(state) > 0), 0, 1 / sqrt(squares * freedom(state)))
        parts = []
        for m, part in zip(state, x.to(dtype).widened().parts, strict=True):
            factor = times(slope, m.unit / unit) if root else m.unit / freedom(state)
            parts.append(times(of_spread, m.deviation(part) * factor) * (1 if root else 2))
        share = from_parts(*parts)
        return share + cotangents[1].widened() / state[0].count if with_mean else share

    accepts_zeros = pipeline.has_costly_fallback(device)
    return Monoid(
        lift=lambda x: [Moments.of(part) for part in x.to(dtype).widened().parts],
        merge=lambda state: [m.merged() for m in state],
        shortcut=None
        if dtype.is_complex
        else lambda state: state[0].merged_unscaled(accepts_zeros),
        identity=[NO_MOMENTS] * (2 if dtype.is_complex else 1),
        finish=finish,
        derivative=derivative,
    )


def _define(name: str, summary: str, example: str) -> Any:
    """The four differ in name alone."""

    def function(
        input: TensorLike,
        dim: DimsLike = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        if isinstance(dim, bool) and unbiased is None:  # the old torch.var(x, False)
            dim, unbiased = None, dim
        if unbiased is not None and correction is not None:
            raise refusal(TypeError, "got both unbiased and correction; pass correction alone")
        if not isinstance(unbiased, bool | None):
            raise refusal(TypeError, f"unbiased is a bool, but got {unbiased!r}; use correction=")
        if isinstance(correction, str):
            raise refusal(TypeError, f"correction must be a number, but got {correction!r}")
        if correction is None:
            correction = 1 if unbiased is None else int(unbiased)
        dtypes.check_dtype(input.dtype, dtypes.INEXACT | {torch.complex32})
        monoid = dispersion(
            input.dtype, float(correction), "std" in name, "mean" in name, input.device
        )
        return pipeline.reduce(monoid, input, canonical_dims(dim, input.ndim), keepdim)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""{summary} over `dim`, as `torch.{name}`.

    >>> refs.{name}(torch.tensor([1.0, 3.0, 5.0]))
    {example}
    """
    return ref(name, out=None if "mean" in name else Out.CASTS)(function)


var = _define("var", "The variance", "tensor(4.)")
std = _define("std", "The standard deviation", "tensor(2.)")
var_mean = _define("var_mean", "The variance and the mean", "(tensor(4.), tensor(3.))")
std_mean = _define("std_mean", "The standard deviation and the mean", "(tensor(2.), tensor(3.))")
