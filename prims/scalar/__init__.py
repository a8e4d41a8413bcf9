"""The scalar language: Python over operators and elementwise torch calls, traced to expressions."""

from . import fold, special
from .arithmetic import (
    binade,
    computed,
    detach,
    gate,
    is_moderate,
    maximum,
    minimum,
    surrogate,
    times,
    unit_near,
    where,
)
from .elementary import exp, hypot, isfinite, isinf, isnan, log, sign, sqrt
from .expr import Expr
from .fold import position
from .function import Function
from .rounding import floor_divmod
from .value import FUNCTIONS, Scalar, ScalarLike, as_scalar, from_parts

__all__ = [
    "FUNCTIONS",
    "Expr",
    "Function",
    "Scalar",
    "ScalarLike",
    "as_scalar",
    "binade",
    "computed",
    "detach",
    "exp",
    "floor_divmod",
    "fold",
    "from_parts",
    "gate",
    "hypot",
    "is_moderate",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "maximum",
    "minimum",
    "position",
    "sign",
    "special",
    "sqrt",
    "surrogate",
    "times",
    "unit_near",
    "where",
]
