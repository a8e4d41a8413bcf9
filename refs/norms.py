"""Vector norms, scaled so that no power overflows or underflows on the way to the result."""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch

from .. import prims
from ..meta import DimsLike, TensorLike, canonical_dims, dtypes, each_dim, refusal
from ..prims import Monoid
from ..prims.prim import check_operand
from ..prims.scalar import (
    Scalar,
    binade,
    detach,
    fold,
    is_moderate,
    isinf,
    isnan,
    maximum,
    sign,
    sqrt,
    surrogate,
    times,
    unit_near,
    where,
)
from . import pipeline
from .extremes import SMALLEST
from .pipeline import broadcast_together, chosen_dtype, reduce, require_elements
from .registry import ref

_NORMED = dtypes.INEXACT | {torch.complex32}


class Squares(NamedTuple):
    """A sum of squares, `total * unit**2`."""

    unit: Any
    total: Any

    @staticmethod
    def of(x: Scalar, conjugating: bool = True) -> "Squares":
        if not x.dtype.is_complex:
            return Squares(x, 1.0)
        unit = unit_near(maximum(binade(x.real), binade(x.imag)))
        z = x * (1 / unit)
        square = (z * z.conj()).real if conjugating else z * z
        return Squares(unit, where(isinf(x), math.inf, square))

    def merged(self, least_unit: float = 0.0) -> "Squares":
        size = fold.max(binade(self.unit))
        unit = unit_near(maximum(size, least_unit) if least_unit else size)
        scaled = self.unit * (1 / unit)
        return Squares(unit, fold.sum(self.total * scaled * scaled))

    def merged_unscaled(self, accepts_zeros: bool) -> tuple[Scalar, "Squares"]:
        """One pass in place of two, if the values are moderate."""
        total = fold.sum(self.total * self.unit * self.unit)
        is_zero = accepts_zeros and fold.sum(abs(self.unit)) == 0
        return is_moderate(abs(total)) | is_zero, Squares(1, total)


def _euclidean(dtype: torch.dtype, device: torch.device) -> Monoid:
    accepts_zeros = pipeline.has_costly_fallback(device)

    def derivative(x: Scalar, state: Squares, cotangent: Scalar) -> Scalar:
        x = x.to(dtype).widened()
        slope = where(state.total == 0, 0, 1 / sqrt(state.total))
        return times(cotangent.widened(), where(isinf(x), sign(x), x * (1 / state.unit) * slope))

    return Monoid(
        lift=lambda x: Squares.of(x.to(dtype).widened()),
        merge=Squares.merged,
        shortcut=lambda state: state.merged_unscaled(accepts_zeros),
        identity=Squares(0, 0),
        finish=lambda state: sqrt(state.total) * state.unit,
        derivative=derivative,
    )


def _power(order: float, dtype: torch.dtype, device: torch.device) -> Monoid:
    """A state is `(top, total)`, for a sum of powers of `total * top**order`."""

    def power_of_ratio(size: Scalar, top: Scalar, exponent: float) -> Scalar:
        if -1 < order < 2:  # a root could bring back a ratio that left the range
            size, top, exponent = sqrt(sqrt(size)), sqrt(sqrt(top)), 4 * exponent
        return surrogate(where(size == top, 1, size / top), size / top) ** exponent

    def merge(state: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        size, total = state
        top = detach((fold.max if order > 0 else fold.min)(size))
        return top, fold.sum(total * power_of_ratio(size, top, order))

    def root(total: Scalar, exponent: float) -> Scalar:
        return total.to(dtypes.widest_dtype(total.dtype, device)) ** exponent

    def finish(state: tuple[Scalar, Scalar]) -> Scalar:
        half = root(state[1], 0.5 / order)  # at a small order, the whole could leave the range
        return state[0] * half * half

    def derivative(x: Scalar, state: tuple[Scalar, Scalar], cotangent: Scalar) -> Scalar:
        x, (top, total) = x.to(dtype).widened(), state
        slope = power_of_ratio(abs(x), top, order - 1) * root(total, 1 / order - 1).to(total.dtype)
        return where(x == 0, 0, times(cotangent.widened(), sign(x) * slope))

    return Monoid(
        lift=lambda x: (abs(x.to(dtype).widened()), 1.0),
        merge=merge,
        identity=(0 if order > 0 else math.inf, 0),
        finish=finish,
        derivative=derivative,
    )


@functools.cache
def norming(order: float, dtype: torch.dtype, device: torch.device, result: torch.dtype) -> Monoid:
    """The `order`-norm of elements cast to `dtype`."""

    def size(x: Scalar) -> Scalar:
        return abs(x.to(dtype).widened())

    def outward(x: Scalar, cotangent: Scalar) -> Scalar:
        # By hand, since the chain rule through a complex abs scales the cotangent, and overflows.
        return times(cotangent.widened(), sign(x.to(dtype).widened()))

    def among_ties(x: Scalar, extreme: Scalar, cotangent: Scalar) -> Scalar:
        tied = (size(x) == extreme) | isnan(x)
        return where(tied, outward(x, cotangent) / fold.sum(tied.to(torch.int64)), 0)

    if order == 0:
        monoid = Monoid(operator.add, 0, lambda x: (x.to(dtype) != 0).to(torch.int64))
    elif order == 1:
        monoid = Monoid(operator.add, 0, size, derivative=lambda x, _, g: outward(x, g))
    elif order == math.inf:
        monoid = Monoid(merge=fold.max, identity=0, lift=size, derivative=among_ties)
    elif order == -math.inf:
        monoid = SMALLEST.replace(lift=size, derivative=among_ties)
    else:
        monoid = _euclidean(dtype, device) if order == 2 else _power(order, dtype, device)
    finish = monoid.finish or (lambda state: state)
    return monoid.replace(finish=lambda state: finish(state).to(result))


@functools.cache
def _summing_powers(order: float, dtype: torch.dtype) -> Monoid:
    return Monoid(
        operator.add,
        0,
        lambda x: abs(x.to(dtype).widened()) ** order,
        lambda total: total.to(dtype.to_real()),
    )


def _order(order: Any) -> float:
    if isinstance(order, complex):
        raise refusal(RuntimeError, f"the order must be a real number, but got {order!r}")
    if isinstance(order, str) or not hasattr(order, "__float__"):
        raise refusal(TypeError, f"the order must be a number, but got {order!r}")
    return float(order)


def _cast_dtype(x: TensorLike, dtype: torch.dtype | None) -> torch.dtype:
    dtypes.check_dtype(x.dtype, _NORMED)
    if dtype is None:
        return x.dtype
    dtypes.check_dtype(dtype, _NORMED, RuntimeError, "dtype=")
    if dtype.is_complex != x.dtype.is_complex or torch.promote_types(x.dtype, dtype) != dtype:
        raise refusal(
            RuntimeError,
            f"dtype={dtype} must hold the input's {x.dtype} and be complex only if that is; "
            "convert the input first",
        )
    return dtype


def _norm(
    x: TensorLike,
    order: float,
    dim: DimsLike,
    keepdim: bool,
    dtype: torch.dtype,
    result: torch.dtype,
) -> TensorLike:
    if order < 0 or order == math.inf:
        require_elements(x, each_dim(dim, x.ndim), RuntimeError)
    monoid = norming(order, dtype, x.device, result)
    return reduce(monoid, x, canonical_dims(dim, x.ndim), keepdim)


@ref("linalg_vector_norm", name="linalg.vector_norm")
def vector_norm(
    x: TensorLike,
    ord: float = 2,
    dim: DimsLike = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> TensorLike:
    """The `ord`-norm over `dim`, as `torch.linalg.vector_norm`.

    >>> refs.linalg.vector_norm(torch.tensor([3e25, 4e25]))
    tensor(5.0000e+25)
    """
    order, dtype = _order(ord), _cast_dtype(x, dtype)
    return _norm(x, order, dim, keepdim, dtype, dtype.to_real())


@ref("norm", name="aten.norm")
def aten_norm(
    input: TensorLike,
    p: float | None = 2,
    dim: DimsLike = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> TensorLike:
    return vector_norm(input, 2 if p is None else p, dim, keepdim, dtype=dtype)


@ref()
def norm(
    input: TensorLike,
    p: float | str | None = "fro",
    dim: DimsLike = None,
    keepdim: bool = False,
    out: TensorLike | None = None,  # for its place among the arguments: `ref` fills it
    dtype: torch.dtype | None = None,
) -> TensorLike:
    """The `p`-norm over `dim`, as `torch.norm`. The nuclear norm is no reduction, and is refused.

    >>> refs.norm(torch.tensor([[3.0, 0.0], [0.0, 4.0]]))
    tensor(5.)
    """
    if isinstance(p, str) and (p != "fro" or (isinstance(dim, (tuple, list)) and len(dim) > 2)):
        raise refusal(
            RuntimeError,
            f"p={p!r} over dim={dim} is no vector norm; use a number, or linalg.matrix_norm",
        )
    return vector_norm(input, 2 if p in (None, "fro") else p, dim, keepdim, dtype=dtype)


@ref("linalg__powsum", name="linalg._powsum", out=None)
def powsum(
    x: TensorLike,
    ord: float = 2,
    dim: DimsLike = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> TensorLike:
    """The sum of `abs(x) ** ord`: a norm before its root, as `torch.linalg._powsum`."""
    dtype = chosen_dtype(x, dtype)
    dtypes.check_dtype(dtype, _NORMED)
    return reduce(_summing_powers(_order(ord), dtype), x, canonical_dims(dim, x.ndim), keepdim)


@functools.cache
def _difference(dtype: torch.dtype) -> prims.Elementwise:
    return prims.Elementwise(lambda a, b: a.to(dtype).widened() - b.to(dtype).widened())


@ref("dist")
def dist(input: TensorLike, other: TensorLike, p: float = 2) -> TensorLike:
    """The `p`-norm of `input - other`, as `torch.dist`.

    >>> refs.dist(torch.tensor([3.0, 5.0]), torch.tensor([0.0, 1.0]))
    tensor(5.)
    """
    check_operand(other)
    dtype = dtypes.promoted(input, other)
    subtracts = torch.bool not in (input.dtype, other.dtype)
    dtypes.check_dtype(dtype if subtracts else torch.bool, _NORMED)
    difference = prims.map(_difference(dtype), *broadcast_together(input, other))
    return _norm(difference, _order(p), None, False, difference.dtype, dtype.to_real())
