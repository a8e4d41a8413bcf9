"""Sums of exponentials: logsumexp, its running form, softmax and log_softmax."""

import functools
import math
from typing import Any, NamedTuple

import torch

from .. import prims
from ..meta import DimsLike, TensorLike, canonical_dims, dtypes, is_empty_list, refusal, sizes
from ..prims import Monoid
from ..prims.movement import spread
from ..prims.scalar import Scalar, detach, exp, fold, from_parts, isfinite, log, surrogate, where
from .out import Out
from .pipeline import chosen_dtype, for_several_readers, one_dim, reduce, require_kernel, scan
from .registry import ref


def _gap(x: Scalar, top: Scalar) -> Scalar:
    """`x - top`, where an infinite top is no distance from itself."""
    return surrogate(where(x == top, 0, x - top), x)


class Exponentials(NamedTuple):
    """A sum of exponentials, `(1 + excess) * exp(top)`. The derivative flows through `excess`.

    The 1 is kept apart so that it does not swallow terms far below it.
    """

    top: Any
    excess: Any

    @staticmethod
    def of(x: Scalar) -> "Exponentials":
        if not x.dtype.is_complex:
            return Exponentials(x, 0.0)
        # A term of magnitude 0 is 0 even where its infinite angle gives no phase.
        angle = where((x.real == -math.inf) & x.imag.isinf(), 0, x.imag)
        return Exponentials(x.real, exp(from_parts(angle.zeros_like(), angle)) - 1)

    def merged(self) -> "Exponentials":
        top = detach(fold.max(self.top))
        term, tied = (1 + self.excess) * exp(self.top - top), self.top == top
        differentiated = (1 + self.excess) * exp(_gap(self.top, top))
        excess = fold.sum(surrogate(where(tied, self.excess, term), differentiated))
        return Exponentials(top, excess + (fold.sum(tied.to(top.dtype)) - 1))

    def log_total(self) -> Scalar:
        return log(1 + self.excess) if self.excess.dtype.is_complex else self.excess.log1p()


@functools.cache
def log_summing(dtype: torch.dtype, accumulator: torch.dtype) -> Monoid:
    return Monoid(
        lift=lambda x: Exponentials.of(x.to(accumulator)),
        merge=Exponentials.merged,
        identity=Exponentials(-math.inf, -1),
        finish=lambda state: (state.top + state.log_total()).to(dtype),
    )


@ref("logsumexp", out=Out.CASTS)
def logsumexp(input: TensorLike, dim: DimsLike, keepdim: bool = False) -> TensorLike:
    """`log(sum(exp(input)))` over `dim`, as `torch.logsumexp`.

    >>> refs.logsumexp(torch.tensor([1000.0, 1000.0]), 0)
    tensor(1000.6932)
    """
    dtype = dtypes.inexact_dtype(input.dtype)
    dims = canonical_dims(dim, input.ndim)
    dtypes.check_dtype(dtype, dtypes.INEXACT)
    if is_empty_list(dim) and dims and not (keepdim or sizes.is_empty(input.shape)):
        raise refusal(RuntimeError, f"dim={dim} names no dim; pass {dims} to reduce them all")
    return reduce(log_summing(dtype, dtypes.computation_dtype(dtype)), input, dims, keepdim)


@ref("logcumsumexp", "_logcumsumexp")
def logcumsumexp(input: TensorLike, dim: int) -> TensorLike:
    """The running `logsumexp` along `dim`, as `torch.logcumsumexp`.

    >>> refs.logcumsumexp(torch.zeros(2), 0)
    tensor([0.0000, 0.6931])
    """
    if dtypes.is_inexact(input.dtype):  # eager rejects integers before it checks `dim`
        one_dim(dim, input.ndim)
    dtypes.check_dtype(input.dtype, dtypes.INEXACT)
    accumulator = dtypes.widest_dtype(input.dtype, input.device)
    return scan(log_summing(input.dtype, accumulator), input, dim)


@functools.cache
def _softmax_steps(
    dtype: torch.dtype, in_logs: bool, casts_input: bool
) -> tuple[Monoid, prims.Elementwise]:
    def finish(state: Exponentials) -> tuple[Scalar, Scalar]:
        # As in eager, a row with no finite maximum is NaN, and so is its gradient.
        excess = surrogate(where(isfinite(state.top), state.excess, math.nan), state.excess)
        return detach(state.top), excess.log1p() if in_logs else 1 / (1 + excess)

    def normalize(x: Scalar, top: Scalar, correction: Scalar) -> Scalar:
        gap = _gap(read(x), top)
        return (gap - correction if in_logs else exp(gap) * correction).to(dtype)

    def read(x: Scalar) -> Scalar:
        wide = x.to(dtypes.computation_dtype(dtype))
        return surrogate(x.to(dtype).widened(), wide) if casts_input else wide

    monoid = log_summing(dtype, dtype).replace(
        lift=lambda x: Exponentials.of(read(x)), finish=finish
    )
    return monoid, prims.Elementwise(normalize)


def _softmax(input: TensorLike, dim: int, dtype: torch.dtype | None, in_logs: bool) -> TensorLike:
    dims, dtype = one_dim(dim, input.ndim), chosen_dtype(input, dtype)
    require_kernel(dtype, dtypes.FLOATS, input.shape)
    if dtype not in dtypes.FLOATS:  # and so empty
        return prims.convert_element_type(input, dtype)
    monoid, normalize = _softmax_steps(dtype, in_logs, input.dtype != dtype)
    x = for_several_readers(input)
    statistics = [spread(part, x.shape, dims) for part in prims.reduce(monoid, x, dims)]
    return prims.map(normalize, x, *statistics, contiguous=True)


@ref("softmax")
def softmax(input: TensorLike, dim: int, dtype: torch.dtype | None = None) -> TensorLike:
    """`exp(input)` scaled to sum to 1 along `dim`, as `torch.softmax`.

    >>> refs.softmax(torch.tensor([5e8, 5e8]), 0)
    tensor([0.5000, 0.5000])
    """
    return _softmax(input, dim, dtype, in_logs=False)


@ref("log_softmax")
def log_softmax(input: TensorLike, dim: int, dtype: torch.dtype | None = None) -> TensorLike:
    """The logarithm of `softmax`, as `torch.log_softmax`.

    >>> refs.log_softmax(torch.tensor([5e8, 5e8]), 0)
    tensor([-0.6931, -0.6931])
    """
    return _softmax(input, dim, dtype, in_logs=True)


def _widened(input: TensorLike, half_to_float: bool) -> torch.dtype | None:
    if half_to_float and input.device.type == "cpu":
        raise refusal(RuntimeError, "half_to_float is not for the CPU; use softmax with dtype=")
    return torch.float32 if half_to_float else None


@ref("_softmax", name="aten._softmax")
def aten_softmax(input: TensorLike, dim: int, half_to_float: bool) -> TensorLike:
    return _softmax(input, dim, _widened(input, half_to_float), in_logs=False)


@ref("_log_softmax", name="aten._log_softmax")
def aten_log_softmax(input: TensorLike, dim: int, half_to_float: bool) -> TensorLike:
    return _softmax(input, dim, _widened(input, half_to_float), in_logs=True)
