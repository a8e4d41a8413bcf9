"""Sums, products and means, whole and running."""

import functools
from typing import Any

import torch

from .. import prims
from ..meta import DimsLike, Shape, TensorLike, canonical_dims, dtypes, refusal, sizes
from ..prims import Monoid, products
from ..prims.scalar import (
    Scalar,
    computed,
    detach,
    fold,
    from_parts,
    isfinite,
    isnan,
    surrogate,
    where,
)
from ..prims.summation import HEADROOM, running_sum
from .out import Out
from .pipeline import chosen_dtype, follows_cpu, one_dim, reduce, require_kernel, scan
from .registry import ref

_REAL = dtypes.ORDERED | dtypes.WIDE_UNSIGNED


@functools.cache
def summing(dtype: torch.dtype) -> Monoid:
    return Monoid(lambda p, q: p + q, 0, lambda x: computed(x, dtype), lambda s: s.to(dtype))


@functools.cache
def averaging(dtype: torch.dtype) -> Monoid:
    """Keeps a second, shrunken sum for when the first overflows though the mean does not."""

    def lift(x: Scalar) -> tuple[int, Scalar, Scalar]:
        value = computed(x, dtype)
        return 1, value, detach(value * (1 / HEADROOM))

    def finish(state: tuple[Scalar, Scalar, Scalar]) -> Scalar:
        count, total, shrunken = state
        plain, rescued = total / count, shrunken / count * HEADROOM
        parts = [where(isfinite(a), a, b) for a, b in zip(plain.parts, rescued.parts, strict=True)]
        return surrogate(from_parts(*parts), plain).to(dtype)

    def shortcut(state: tuple[Scalar, Scalar, Scalar]) -> Any:
        total = fold.sum(state[1])
        return isfinite(total), (fold.sum(state[0]), total, total * (1 / HEADROOM))

    return Monoid(
        merge=lambda state: tuple(map(fold.sum, state)),
        shortcut=shortcut,
        identity=(0, 0, 0),
        lift=lift,
        finish=finish,
    )


@functools.cache
def skipping_nan(monoid: Monoid) -> Monoid:
    return monoid.only(lambda x: ~isnan(x))


@functools.cache
def running_total(dtype: torch.dtype, device: torch.device) -> Monoid:
    return running_sum(lambda x: x.to(dtype), dtype, device)


@functools.cache
def make_prod_monoid(dtype: torch.dtype, device: torch.device) -> Monoid:
    wide = dtypes.widest_dtype(dtype, device)
    if not dtypes.is_inexact(dtype):
        return summing(dtype).replace(combine=lambda p, q: p * q, identity=1)
    return products.make_product_monoid(lambda x: computed(x.to(dtype), wide), dtype)


@functools.cache
def running_product(dtype: torch.dtype, device: torch.device) -> Monoid:
    wide = dtypes.widest_dtype(dtype, device)
    if not dtypes.is_inexact(dtype):
        return make_prod_monoid(dtype, device)
    make_monoid = products.make_cumulative_product_monoid
    # On a GPU, a separate exponent takes longer than the memory traffic of 2-byte elements.
    if dtype in dtypes.HALVES and wide == torch.float32 and device.type != "mps":
        make_monoid = products.make_float64_product_monoid
    return make_monoid(lambda x: computed(x.to(dtype), wide), dtype)


def _total_dtype(
    input: TensorLike,
    dtype: torch.dtype | None,
    allowed: frozenset[torch.dtype] = dtypes.STANDARD,
    work: Shape | None = None,
) -> torch.dtype:
    if dtype is None:
        dtype = dtypes.sum_dtype(input.dtype)
    if not follows_cpu(input):
        allowed |= {torch.complex32}
    require_kernel(dtype, allowed, input.shape if work is None else work, "the result")
    return dtype


def _running_dtype(input: TensorLike, dim: int, dtype: torch.dtype | None) -> torch.dtype:
    work = input.shape if one_dim(dim, input.ndim) else (0,)  # eager just copies a 0-d tensor
    return _total_dtype(input, dtype, dtypes.STANDARD - dtypes.BOOL, work)


def _mean_dtype(
    input: TensorLike, dtype: torch.dtype | None, kind: type[Exception] = NotImplementedError
) -> torch.dtype:
    dtype = chosen_dtype(input, dtype)
    dtypes.check_dtype(dtype, dtypes.INEXACT | {torch.complex32}, kind, "the mean")
    return dtype


def _nan_skipping_dtype(input: TensorLike, dtype: torch.dtype | None) -> torch.dtype:
    """Eager's CPU kernel neither reads complex numbers nor turns floats into them."""
    if follows_cpu(input):
        dtypes.check_dtype(input.dtype, _REAL)
        if input.dtype.is_floating_point:
            return _total_dtype(input, dtype, dtypes.ORDERED)
    return _total_dtype(input, dtype)


@ref("sum", out=Out.SETS_DTYPE)
def sum(
    input: TensorLike,
    dim: DimsLike = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> TensorLike:
    """The sum over `dim`, as `torch.sum`.

    >>> refs.sum(torch.ones(2, 3, dtype=torch.int8), dim=1)
    tensor([3, 3])
    """
    dims = canonical_dims(dim, input.ndim)
    return reduce(summing(_total_dtype(input, dtype)), input, dims, keepdim)


@ref("nansum", out=Out.SETS_DTYPE)
def nansum(
    input: TensorLike,
    dim: DimsLike = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> TensorLike:
    """The sum of what is not NaN, as `torch.nansum`.

    >>> refs.nansum(torch.tensor([4.0, math.nan, 5.0]))
    tensor(9.)
    """
    dims = canonical_dims(dim, input.ndim)
    return reduce(skipping_nan(summing(_nan_skipping_dtype(input, dtype))), input, dims, keepdim)


@ref("prod", out=Out.SETS_DTYPE)
def prod(
    input: TensorLike,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> TensorLike:
    """The product over `dim`, as `torch.prod`.

    >>> refs.prod(torch.tensor([2, 3, 4]))
    tensor(24)
    """
    dims = canonical_dims(None, input.ndim) if dim is None else one_dim(dim, input.ndim)
    return reduce(make_prod_monoid(_total_dtype(input, dtype), input.device), input, dims, keepdim)


@ref("mean", out=Out.SETS_INEXACT_DTYPE)
def mean(
    input: TensorLike,
    dim: DimsLike = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> TensorLike:
    """The mean over `dim`, as `torch.mean`.

    >>> refs.mean(torch.full((4,), 2e38))
    tensor(2.0000e+38)
    """
    dtype, dims = _mean_dtype(input, dtype), canonical_dims(dim, input.ndim)
    return reduce(averaging(_total_dtype(input, dtype)), input, dims, keepdim)


@ref("nanmean", out=Out.SETS_INEXACT_DTYPE)
def nanmean(
    input: TensorLike,
    dim: DimsLike = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> TensorLike:
    """The mean of what is not NaN, as `torch.nanmean`.

    >>> refs.nanmean(torch.tensor([4.0, math.nan, 5.0]))
    tensor(4.5000)
    """
    _mean_dtype(input, None)
    dims = canonical_dims(dim, input.ndim)
    dtype = _nan_skipping_dtype(input, _mean_dtype(input, dtype, RuntimeError))
    return reduce(skipping_nan(averaging(dtype)), input, dims, keepdim)


@ref("cumsum", out=Out.SETS_DTYPE)
def cumsum(input: TensorLike, dim: int, *, dtype: torch.dtype | None = None) -> TensorLike:
    """The running sum along `dim`, as `torch.cumsum`.

    >>> refs.cumsum(torch.tensor([1, 2, 3]), 0)
    tensor([1, 3, 6])
    """
    return scan(running_total(_running_dtype(input, dim, dtype), input.device), input, dim)


@ref("cumprod", out=Out.SETS_DTYPE)
def cumprod(input: TensorLike, dim: int, *, dtype: torch.dtype | None = None) -> TensorLike:
    """The running product along `dim`, as `torch.cumprod`.

    >>> refs.cumprod(torch.tensor([1, 2, 3]), 0)
    tensor([1, 2, 6])
    """
    return scan(running_product(_running_dtype(input, dim, dtype), input.device), input, dim)


@ref("trace")
def trace(input: TensorLike) -> TensorLike:
    """The sum of a matrix's diagonal, as `torch.trace`.

    >>> refs.trace(torch.arange(6).reshape(2, 3))
    tensor(4)
    """
    if follows_cpu(input):
        dtypes.check_dtype(input.dtype, dtypes.STANDARD - dtypes.BOOL)
    if input.ndim != 2:
        raise refusal(RuntimeError, f"expected a matrix, but got shape {tuple(input.shape)}")
    length = sizes.smaller(*input.shape)
    columns = prims.reshape(prims.iota(input, length), (length, 1))
    return sum(prims.gather(prims.slice(input, 0, 0, length), columns, 1))
