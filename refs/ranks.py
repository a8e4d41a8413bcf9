"""Order statistics as ranks for `prims.kth`: the maths that the torch and NumPy fronts share."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import prims
from ..meta import (
    Dims,
    Size,
    TensorLike,
    dtypes,
    memory_order,
    other_dims,
    reduced_shape,
    refusal,
    sizes,
)
from ..prims import Elementwise, Monoid
from ..prims.indexing import resized
from ..prims.movement import filled_with_size, spread
from ..prims.scalar import (
    Scalar,
    ScalarLike,
    as_scalar,
    fold,
    isfinite,
    isnan,
    maximum,
    minimum,
    surrogate,
    where,
)
from ..prims.torch_private import has_values

# From a quantile and a count of values, both float64, to a fractional rank counted from 0.
type Method = Callable[[Scalar, Scalar], Scalar]

IDENTITY = Elementwise(lambda x: x)
_IMAGINARY = Elementwise(lambda z: z.imag)
_REAL_OR_NAN = Elementwise(lambda z: where(isnan(z), torch.nan, z.real))
_NAN_COUNT = Monoid(merge=fold.sum, identity=0, lift=lambda x: isnan(x).to(torch.int64))


def linear(q: Scalar, count: Scalar) -> Scalar:
    return q * (count - 1)


INTERPOLATIONS: dict[str, Method] = {
    "linear": linear,
    "lower": lambda q, n: linear(q, n).floor(),
    "higher": lambda q, n: linear(q, n).ceil(),
    "nearest": lambda q, n: linear(q, n).round(),
    "midpoint": lambda q, n: (linear(q, n).floor() + linear(q, n).ceil()) / 2,
}


def as_rows(dims: Dims, *operands: TensorLike) -> tuple[int, list[TensorLike]]:
    """Same-shaped operands with `dims` merged into one, and that dim. Rows keep no set order."""
    first = operands[0]
    if len(dims) == 1:
        return dims[0], list(operands)
    kept = other_dims(dims, first.ndim)
    dim = dims[0] if dims else 0
    merged = [d for d in memory_order(first) if d in dims]  # which most often needs no copy
    order = [*kept[:dim], *merged, *kept[dim:]]
    shape = list(reduced_shape(first.shape, dims))
    shape.insert(dim, sizes.product(first.shape[d] for d in dims))
    if order != sorted(order):
        operands = tuple(prims.transpose(x, order) for x in operands)
    return dim, [prims.reshape(x, shape) for x in operands]


def consecutive(rows: TensorLike, dim: int, start: Size, count: Size) -> TensorLike:
    """The same `count` ranks from `start`, for every row."""
    shape = resized(rows.shape, dim, count)
    return prims.broadcast_in_dim(prims.iota(rows, count, start), shape, (dim,))


def nan_count(rows: TensorLike, dim: int) -> TensorLike:
    if rows.dtype in dtypes.INEXACT:
        return prims.reduce(_NAN_COUNT, rows, (dim,))
    return filled_with_size(rows, reduced_shape(rows.shape, (dim,)), 0)


@functools.lru_cache(maxsize=256)
def _constant(value: float, dtype: torch.dtype) -> Elementwise:
    return Elementwise(lambda _: as_scalar(value, dtype))


def constant(like: TensorLike, value: float, dtype: torch.dtype) -> TensorLike:
    """`value` as a tensor of one element, so that no kernel has to be built for it."""
    return prims.map(_constant(value, dtype), prims.iota(like, 1))


def check_quantiles(q: TensorLike | float, whole: int, kind: type[Exception]) -> None:
    """Values that are traced, or on another device, are left for `kth` to refuse."""
    if isinstance(q, (int, float)):
        values = [q]
    else:
        values = q.flatten().tolist() if has_values(q) and q.device.type == "cpu" else []
    for value in values:
        if not 0 <= value <= whole:
            raise refusal(kind, f"q must be in the range [0, {whole}], but got {value}")


def per_quantile(
    rows: TensorLike, dim: int, q: TensorLike, left_out: TensorLike | None
) -> list[TensorLike]:
    """`q`, and each row's length, count of NaNs and any `left_out`, with `q` along `dim`."""
    shape = resized(rows.shape, dim, q.shape[0])
    length = prims.iota(rows, 1, rows.shape[dim])
    counts = [nan_count(rows, dim), *([] if left_out is None else [left_out])]
    return [
        *(prims.broadcast_in_dim(x, shape, (dim,)) for x in (q, length)),
        *(spread(count, shape, (dim,)) for count in counts),
    ]


def _at_ranks(rows: TensorLike, ranks: TensorLike, dim: int) -> TensorLike:
    if not rows.dtype.is_complex:
        return prims.kth(rows, ranks, dim)[0]
    # By real part, then by imaginary part: the second ordering is stable, so it keeps the first.
    rows = prims.gather(rows, prims.sort(prims.map(_IMAGINARY, rows), dim)[1], dim)
    return prims.gather(rows, prims.kth(prims.map(_REAL_OR_NAN, rows), ranks, dim)[1], dim)


@functools.cache
def _bracketing(method: Method, skips_nan: bool) -> Elementwise:
    """The ranks on either side of a quantile, and how far it lies from the lower."""

    def bracket(q: Scalar, length: Scalar, nans: Scalar, left_out: ScalarLike = 0) -> Any:
        count = (length - nans).double()
        place = maximum(minimum(method(q.double(), count), count - 1), 0)
        if not skips_nan:
            place = where(nans > left_out, length - 1, place)  # where a NaN is
        place = where((q >= 0) & (q <= 1), place, -1)  # which `kth` refuses
        return place.floor().long(), place.ceil().long(), place - place.floor()

    return Elementwise(bracket)


@functools.cache
def make_lerp(dtype: torch.dtype, wide: torch.dtype) -> Elementwise:
    """Return the interpolation to a `dtype`, computed in `wide`. NumPy's has them equal."""

    def interpolate(below: Scalar, above: Scalar, fraction: Scalar) -> Scalar:
        a, b = below.to(wide), above.to(wide)
        t, rest = fraction.to(wide.to_real()), (1 - fraction).to(wide.to_real())
        weighted = value = a * rest + b * t
        if wide == dtype:
            # With no precision to spare, only a step from the nearer end is monotonic. The
            # weighted mean still serves when the gap overflows or an end is infinite.
            stepped = where(fraction < 0.5, a + (b - a) * t, b - (b - a) * rest)
            value = where(isfinite(b - a), stepped, weighted)
        return surrogate(where(a == b, a, value), weighted).to(dtype)

    return Elementwise(interpolate)


@functools.cache
def make_midpoint(dtype: torch.dtype) -> Elementwise:
    """Return the mean of a median's two elements as a `dtype`, rounded once."""

    def average(below: Scalar, above: Scalar, _: Scalar) -> Scalar:
        a, b = below.to(dtype).widened(), above.to(dtype).widened()
        weighted = a * 0.5 + b * 0.5  # which does not overflow, but rounds subnormals twice
        return surrogate(where(isfinite(a + b), (a + b) * 0.5, weighted), weighted).to(dtype)

    return Elementwise(average)


def quantiles(
    rows: TensorLike,
    dim: int,
    q: TensorLike,
    method: Method,
    interpolation: Elementwise | None,
    skips_nan: bool,
    left_out: TensorLike | None = None,
) -> TensorLike:
    """The quantiles `q`, a vector, of rows that are not empty, along a new last dim.

    `interpolation` takes the two nearest elements and the fraction between them; with None,
    `method` gives whole ranks. `left_out` counts the NaNs of each row that stand for no value,
    and are skipped even without `skips_nan`.
    """
    count, operands = q.shape[0], per_quantile(rows, dim, q, left_out)
    lower, upper, fraction = prims.map(_bracketing(method, skips_nan), *operands)
    if interpolation is None:
        return dim_last(IDENTITY, dim, _at_ranks(rows, lower, dim))
    ends = _at_ranks(rows, prims.concatenate([lower, upper], dim), dim)
    below, above = prims.slice(ends, dim, 0, count), prims.slice(ends, dim, count, count)
    return dim_last(interpolation, dim, below, above, fraction)


def dim_last(function: Elementwise, dim: int, *operands: TensorLike) -> TensorLike:
    """A map whose contiguous result has `dim` moved to the end."""
    ndim = operands[0].ndim
    if dim != ndim - 1:
        operands = tuple(prims.transpose(x, (*other_dims((dim,), ndim), dim)) for x in operands)
    return prims.map(function, *operands, contiguous=True)


def quantiles_first(
    values: TensorLike, q_shape: tuple[Size, ...], shape: tuple[Size, ...]
) -> TensorLike:
    """The result of `quantiles` with the shape `(*q_shape, *shape)`."""
    values = prims.reshape(values, (*shape, *q_shape))
    order = (*range(len(shape), values.ndim), *range(len(shape)))
    return prims.transpose(values, order) if q_shape and shape else values
