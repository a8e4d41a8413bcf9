"""The policy that NumPy's reductions share: axis, where, weights, dtype, initial, keepdims."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch

from ... import prims
from ...meta import Dims, DimsLike, TensorLike, dtypes, inverse_permutation, refusal, sizes
from ...prims import Monoid
from ...prims.prim import is_operand
from ...prims.scalar import Scalar
from .. import pipeline as shared
from .operands import as_operand, cast, constant
from .promotion import as_dtype, promoted

type ArrayLike = Any  # a tensor or another operand of prims, an array, a list or a number
type Axis = DimsLike
type Join = Callable[[Scalar, Scalar], Scalar]


def _is_index(axis: Any) -> TypeGuard[int]:
    if type(axis) in (int, bool):
        return type(axis) is int
    return hasattr(axis, "__index__") and not getattr(axis, "ndim", 0)


def resolve_axes(axis: Axis, ndim: int) -> Dims:
    """The dims that `axis` names, in its order. None is all of them, and () is none."""
    if axis is None:
        return tuple(range(ndim))
    dims: list[int] = []
    for given in axis if isinstance(axis, (tuple, list)) else (axis,):
        if not _is_index(given):
            raise refusal(TypeError, f"axis must be an int or a tuple of ints, but got {axis!r}")
        dim = operator.index(given)
        if not -ndim <= dim < ndim:
            raise refusal(
                np.exceptions.AxisError,
                f"axis {dim} is out of bounds for array of dimension {ndim}",
            )
        if dim % ndim in dims:
            raise refusal(ValueError, f"duplicate value in axis {axis}; list each axis once")
        dims.append(dim % ndim)
    return tuple(dims)


def aligned(value: ArrayLike, a: TensorLike, name: str) -> TensorLike:
    """The argument `name`, broadcast to the shape of `a`."""
    x = as_operand(value, a)

    def reason() -> str:
        return f"{name} has shape {tuple(x.shape)}; it must broadcast to {tuple(a.shape)}"

    if x.ndim > a.ndim:
        raise refusal(ValueError, reason())
    for size, full in zip(reversed(x.shape), reversed(a.shape), strict=False):
        if not sizes.known(size, "==", 1):
            sizes.require(size, "==", full, ValueError, reason)
    return shared.broadcast_to(x, a.shape)


def as_mask(where: ArrayLike, a: TensorLike) -> TensorLike | None:
    """`where` as bools in the shape of `a`, or None if it is left out."""
    if where is True or where is None:
        return None
    if not hasattr(where, "dtype"):
        where = cast(as_operand(where, a), torch.bool)
    mask = aligned(where, a, "where")
    dtypes.check_dtype(mask.dtype, dtypes.BOOL, TypeError, "where")
    return mask


def weights_for(weights: ArrayLike, a: TensorLike, axis: Axis) -> TensorLike:
    """Weights in the shape of `a`, from ones that have it or have that of its dims `axis`."""
    weights = as_operand(weights, a)
    shapes = f"weights have shape {tuple(weights.shape)} and the input {tuple(a.shape)}"
    dims = resolve_axes(axis, a.ndim)

    def fits(order: Sequence[int]) -> bool:
        pairs = zip(weights.shape, order, strict=False)
        return len(order) == weights.ndim and all(
            sizes.known(n, "==", a.shape[d]) for n, d in pairs
        )

    if weights.ndim == a.ndim and (fits(range(a.ndim)) or not fits(dims)):
        dims = tuple(range(a.ndim))
    kind = TypeError if axis is None else ValueError
    remedy = "pass an axis" if axis is None else f"give them the sizes of axis {axis}"
    if weights.ndim != len(dims):
        raise refusal(kind, f"{shapes}; {remedy}")
    for size, dim in zip(weights.shape, dims, strict=True):
        sizes.require(size, "==", a.shape[dim], kind, lambda: f"{shapes}; {remedy}")
    if list(dims) != sorted(dims):
        weights = prims.transpose(weights, inverse_permutation(dims))
    return (
        weights if len(dims) == a.ndim else prims.broadcast_in_dim(weights, a.shape, sorted(dims))
    )


def working_dtype(
    a: TensorLike,
    dtype: Any,
    out: TensorLike | None,
    default: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype,
) -> torch.dtype:
    """What the elements are cast to: `dtype`, or else one that holds `out`'s too, or `default`."""
    if dtype is not None:
        return as_dtype(dtype)
    return default(a.dtype) if out is None else promoted(a.dtype, out.dtype)


@functools.cache
def masked(monoid: Monoid) -> Monoid:
    """`monoid` with a mask for its last operand."""
    return monoid.only(lambda *elements: elements[-1], extra_operands=1)


@functools.cache
def _starting(join: Join, dtype: torch.dtype) -> prims.Elementwise:
    return prims.Elementwise(lambda initial, result: join(initial, result).to(dtype))


def broadcast_initial(initial: ArrayLike, dtype: torch.dtype, like: TensorLike) -> TensorLike:
    """Return the argument `initial` as a `dtype`, in the shape of `like`."""
    if not is_operand(initial):
        initial = constant(initial, dtype, like)
    elif initial.ndim:
        raise refusal(ValueError, f"initial has shape {tuple(initial.shape)}; pass one number")
    return shared.broadcast_to(cast(initial, dtype), like.shape)


class Slices(NamedTuple):
    """An input, cut into the slices that each give one element of the result."""

    a: TensorLike
    dims: Dims  # ascending
    keepdims: bool
    mask: TensorLike | None  # bools in the shape of `a`

    @staticmethod
    def of(
        a: ArrayLike, axis: Axis, keepdims: bool, where: ArrayLike, *, strict_0d: bool = False
    ) -> "Slices":
        """Most of NumPy lets a 0-d input take axis 0 or -1. The means are `strict_0d`."""
        a = as_operand(a)
        if not isinstance(keepdims, (int, np.bool_)):
            raise refusal(TypeError, f"keepdims must be True or False, but got {keepdims!r}")
        if not (a.ndim or strict_0d) and _is_index(axis) and axis in (0, -1):
            axis = None
        dims = tuple(sorted(resolve_axes(axis, a.ndim)))
        return Slices(a, dims, bool(keepdims), as_mask(where, a))

    def reduce(self, monoid: Monoid, *more: TensorLike) -> Any:
        """`monoid` over the unmasked elements of each slice, and of `more` operands like `a`."""
        if self.mask is not None:
            monoid, more = masked(monoid), (*more, self.mask)
        return shared.reduce(monoid, (self.a, *more), self.dims, self.keepdims)

    def fold(self, monoid: Monoid, join: Join, dtype: torch.dtype, initial: Any) -> TensorLike:
        """`reduce`, and then `join` each result with `initial`, if there is one."""
        result = self.reduce(monoid)
        if initial is None:
            return result
        return prims.map(_starting(join, dtype), broadcast_initial(initial, dtype, result), result)

    def require_elements(self, remedy: str) -> None:
        """For a reduction with no identity."""
        for dim in self.dims:
            sizes.require(
                self.a.shape[dim],
                ">=",
                1,
                ValueError,
                lambda: (
                    f"shape {tuple(self.a.shape)} is empty along a reduced axis, and the "
                    f"operation has no identity; {remedy}"
                ),
            )

    def scan(self, monoid: Monoid) -> TensorLike:
        """`monoid` of each prefix along the one dim, or else of the flattened input."""
        operands = [self.a] if self.mask is None else [self.a, self.mask]
        monoid = monoid if self.mask is None else masked(monoid)
        if len(self.dims) == 1:
            return prims.scan(monoid, operands, self.dims[0])
        flat = (sizes.product(self.a.shape),)
        return prims.scan(monoid, [prims.reshape(x, flat) for x in operands], 0)
