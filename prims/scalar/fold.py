"""Folds: inside a Monoid's `merge`, one value joined across all the states being merged."""

from ...meta import refusal
from .arithmetic import extreme, partwise
from .expr import POSITION
from .value import Scalar, apply, opaque


def _fold(op: str, x: Scalar) -> Scalar:
    return apply(f"fold_{op}", x)


@opaque
def sum(x: Scalar) -> Scalar:
    return partwise("add", x, table_op=_fold)


@opaque
def prod(x: Scalar) -> Scalar:
    if x.dtype.is_complex:
        raise refusal(TypeError, f"fold.prod takes a real scalar, but got {x.dtype}; use combine")
    return partwise("mul", x, table_op=_fold)


@opaque
def max(x: Scalar) -> Scalar:
    return extreme("max", x, table_op=_fold)


@opaque
def min(x: Scalar) -> Scalar:
    return extreme("min", x, table_op=_fold)


@opaque
def position() -> Scalar:
    """Inside a `lift` or a `derivative`: the element's row-major place among the reduced dims."""
    return Scalar(POSITION)
