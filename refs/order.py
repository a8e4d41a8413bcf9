"""Order statistics. NaN is greater than any number, and tied values keep their order."""

import functools
import numbers
from typing import Any

import torch

from .. import prims
from ..meta import Size, TensorLike, canonical_dim, dtypes, reduced_shape, refusal, sizes
from ..prims import Elementwise, Monoid
from ..prims.indexing import resized
from ..prims.movement import spread
from ..prims.prim import check_operand
from ..prims.scalar import Scalar, detach, fold, isnan, where
from ..prims.torch_private import is_plain_call
from . import ranks
from .extremes import LARGEST, indexing
from .pipeline import one_dim, require_elements, reshape_all
from .registry import ref
from .sums import mean

_NUMBERS = dtypes.ORDERED - dtypes.BOOL
_DETACHED = Elementwise(detach)
_AT_INDEX_ZERO = Elementwise(lambda x: (x, 0))


def _tied(a: Scalar, b: Scalar) -> Scalar:
    return (a == b) | (isnan(a) & isnan(b))


# The value that the second operand holds, as an even share of the elements that tie with it.
_SHARED_BY_TIES = Monoid(
    lift=lambda x, value: (value, _tied(x, value).to(torch.int64)),
    merge=lambda state: (fold.max(state[0]), fold.sum(state[1])),
    identity=(-torch.inf, 0),
    finish=lambda state: state[0],
    derivative=lambda pair, state, g: (where(_tied(*pair), g.widened() / state[1], 0), 0),
)


def _join_runs(p: tuple[Scalar, Scalar], q: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
    """The last value and the length of its run. Associative on sorted values."""
    is_empty = q[1] == 0
    return where(is_empty, p[0], q[0]), q[1] + where(is_empty | _tied(p[0], q[0]), p[1], 0)


_RUN_LENGTHS = Monoid(_join_runs, (0, 0), lambda x: (x, 1), lambda state: state[1])


def _require_k(k: Size, least: int, length: Size) -> None:
    def reason() -> str:
        return f"selected number k out of range: got {k}, but it must lie in [{least}, {length}]"

    sizes.require(k, ">=", least, RuntimeError, reason)
    sizes.require(k, "<=", length, RuntimeError, reason)


def _one_a_row(picked: Any, dim: int, keepdim: bool) -> Any:
    return picked if keepdim else reshape_all(picked, reduced_shape(picked[0].shape, (dim,)))


@functools.cache
def _middle_rank(skips_nan: bool) -> Elementwise:
    def rank(length: Scalar, nans: Scalar) -> Scalar:
        if skips_nan:
            return (where(nans == length, length, length - nans) - 1) >> 1
        return where(nans > 0, length - nans, (length - 1) >> 1)  # the first NaN

    return Elementwise(rank)


def _middle(rows: TensorLike, dim: int, skips_nan: bool) -> tuple[TensorLike, TensorLike]:
    dtypes.check_dtype(rows.dtype, _NUMBERS)
    shape = resized(rows.shape, dim, 1)
    nans = spread(ranks.nan_count(rows, dim), shape, (dim,))
    length = ranks.consecutive(rows, dim, rows.shape[dim], 1)
    return prims.kth(rows, prims.map(_middle_rank(skips_nan), length, nans), dim)


def _median_of_all(input: TensorLike, skips_nan: bool) -> TensorLike:
    dims = tuple(range(input.ndim))
    if dtypes.is_inexact(input.dtype) and sizes.known(input.numel(), "==", 0):
        return mean(input)  # NaN
    require_elements(input, dims, RuntimeError)
    dim, (row,) = ranks.as_rows(dims, input)
    value = prims.reshape(_middle(row, dim, skips_nan)[0], ())
    if not input.dtype.is_floating_point or (
        type(value) is torch.Tensor and is_plain_call([value])
    ):
        return value
    everywhere = spread(prims.map(_DETACHED, value), input.shape, dims)
    return prims.reduce(_SHARED_BY_TIES, (input, everywhere), dims)


def _median(named: Any, input: TensorLike, dim: int | None, keepdim: bool, skips_nan: bool) -> Any:
    if dim is None:
        if keepdim:
            raise refusal(TypeError, "keepdim needs a dim; pass one, or drop keepdim")
        return _median_of_all(input, skips_nan)
    dims = one_dim(dim, input.ndim)
    require_elements(input, dims, IndexError)
    dim, (rows,) = ranks.as_rows(dims, input)
    return named(_one_a_row(_middle(rows, dim, skips_nan), dim, keepdim and bool(dims)))


@ref("median")
def median(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower middle value; along `dim`, with its index. As `torch.median`.

    >>> tuple(refs.median(torch.tensor([[4, 1, 3, 2]]), 1))
    (tensor([2]), tensor([3]))
    """
    return _median(torch.return_types.median, input, dim, keepdim, skips_nan=False)


@ref("nanmedian")
def nanmedian(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> Any:
    """The median of what is not NaN, as `torch.nanmedian`.

    >>> refs.nanmedian(torch.tensor([3.0, math.nan, 1.0, 2.0]))
    tensor(2.)
    """
    return _median(torch.return_types.nanmedian, input, dim, keepdim, skips_nan=True)


@ref("kthvalue")
def kthvalue(input: TensorLike, k: Size, dim: int = -1, keepdim: bool = False) -> Any:
    """The `k`th smallest value along `dim`, from 1, and its index. As `torch.kthvalue`.

    >>> tuple(refs.kthvalue(torch.tensor([7, 3, 9]), 2))
    (tensor(7), tensor(0))
    """
    k, dims = sizes.as_size(k, "k"), one_dim(dim, input.ndim)
    require_elements(input, dims, IndexError)
    _require_k(k, 1, sizes.product(input.shape[d] for d in dims))
    if not dims:
        return torch.return_types.kthvalue(prims.map(_AT_INDEX_ZERO, input))
    dtypes.check_dtype(input.dtype, _NUMBERS)
    rank = ranks.consecutive(input, dims[0], k - 1, 1)
    picked = prims.kth(input, rank, dims[0], rank_bound=k)
    return torch.return_types.kthvalue(_one_a_row(picked, dims[0], keepdim))


@ref("topk")
def topk(
    input: TensorLike, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    """The `k` largest or smallest values along `dim`, and their indices. As `torch.topk`.

    They are always sorted, and of tied values the first are taken.

    >>> tuple(refs.topk(torch.tensor([7, 3, 9, 7]), 2))
    (tensor([9, 7]), tensor([2, 0]))
    """
    k, dim = sizes.as_size(k, "k"), canonical_dim(dim, input.ndim)
    if type(largest) is not bool or type(sorted) is not bool:
        raise refusal(TypeError, f"largest and sorted are bools, but got {largest!r}, {sorted!r}")
    _require_k(k, 0, input.shape[dim] if input.ndim else 1)
    if input.dtype == torch.bool or input.dtype.is_complex:
        kind = TypeError if input.dtype.is_complex else NotImplementedError
        dtypes.check_dtype(input.dtype, _NUMBERS, kind)
    if not input.ndim:
        return torch.return_types.topk(prims.map(_AT_INDEX_ZERO, input))
    dtypes.check_dtype(input.dtype, _NUMBERS)
    first = ranks.consecutive(input, dim, 0, k)
    return torch.return_types.topk(prims.kth(input, first, dim, descending=largest, rank_bound=k))


@ref("mode")
def mode(input: TensorLike, dim: int = -1, keepdim: bool = False) -> Any:
    """The least of the commonest values along `dim`, and its last index. As `torch.mode`.

    >>> tuple(refs.mode(torch.tensor([7.0, math.nan, 3.0, 7.0])))
    (tensor(7.), tensor(3))
    """
    dims = one_dim(dim, input.ndim)
    require_elements(input, dims, IndexError)
    if not dims:
        return torch.return_types.mode(prims.map(_AT_INDEX_ZERO, input))
    (dim,) = dims
    shape = resized(input.shape, dim, 1)
    if sizes.known(input.numel(), "==", 0):  # of any dtype, as in eager
        picked = prims.map(_AT_INDEX_ZERO, prims.slice(input, dim, 0, 1), contiguous=True)
        return torch.return_types.mode(_one_a_row(picked, dim, keepdim))
    dtypes.check_dtype(input.dtype, dtypes.ORDERED)
    ordered, origins = prims.sort(input, dim)
    run_end = prims.reduce(indexing(LARGEST), prims.scan(_RUN_LENGTHS, ordered, dim), dims)
    indices = prims.gather(origins, spread(run_end, shape, dims), dim)
    picked = prims.gather(input, indices, dim), indices
    return torch.return_types.mode(_one_a_row(picked, dim, keepdim))


def _checked_q(input: TensorLike, q: Any) -> tuple[TensorLike, tuple[Size, ...]]:
    """`q` as a vector, and the shape that it had."""
    if isinstance(q, (numbers.Real, torch.SymFloat, torch.SymInt)):
        ranks.check_quantiles(float(q), 1, RuntimeError)
        return ranks.constant(input, float(q), input.dtype), ()
    check_operand(q)
    if q.ndim > 1:
        raise refusal(RuntimeError, f"q must be a scalar or 1D tensor, but got {tuple(q.shape)}")
    dtypes.check_dtype(q.dtype, {input.dtype}, RuntimeError, "q")
    if q.device != input.device:
        raise refusal(RuntimeError, f"q is on {q.device}, but the input on {input.device}; move it")
    ranks.check_quantiles(q, 1, RuntimeError)
    return (q if q.ndim else prims.reshape(q, (1,))), tuple(q.shape)


def _quantile(
    input: TensorLike, q: Any, dim: int | None, keepdim: bool, interpolation: str, skips_nan: bool
) -> TensorLike:
    if not isinstance(interpolation, str) or interpolation not in ranks.INTERPOLATIONS:
        raise refusal(
            RuntimeError if isinstance(interpolation, str) else TypeError,
            f"interpolation must be one of {', '.join(ranks.INTERPOLATIONS)}, "
            f"but got {interpolation!r}",
        )
    for size in input.shape:
        sizes.require(size, ">=", 1, RuntimeError, lambda: "input tensor must be non-empty")
    dtypes.check_dtype(input.dtype, {torch.float32, torch.float64}, RuntimeError)
    q, q_shape = _checked_q(input, q)
    dims = tuple(range(input.ndim)) if dim is None else one_dim(dim, input.ndim)
    dim, (rows,) = ranks.as_rows(dims, input)
    dtype = input.dtype if interpolation in ("linear", "midpoint") else None
    method = ranks.INTERPOLATIONS[interpolation]
    lerp = dtype and ranks.make_lerp(dtype, dtypes.widest_dtype(dtype, rows.device))
    values = ranks.quantiles(rows, dim, q, method, lerp, skips_nan)
    return ranks.quantiles_first(values, q_shape, reduced_shape(input.shape, dims, keepdim))


@ref("quantile")
def quantile(
    input: TensorLike,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> TensorLike:
    """The quantiles `q` along `dim`, as `torch.quantile`, of an input of any size.

    >>> refs.quantile(torch.tensor([4.0, 1.0, 2.0]), torch.tensor([0.25, 1.0]))
    tensor([1.5000, 4.0000])
    """
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=False)


@ref("nanquantile")
def nanquantile(
    input: TensorLike,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> TensorLike:
    """The quantiles of what is not NaN, as `torch.nanquantile`.

    >>> refs.nanquantile(torch.tensor([4.0, math.nan, 2.0]), 0.5)
    tensor(3.)
    """
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=True)
