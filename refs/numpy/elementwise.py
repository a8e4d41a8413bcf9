"""NumPy's elementwise functions, each one `map` of the scalar language."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import prims
from ...meta import TensorLike, dtypes, refusal
from ...prims.scalar import FUNCTIONS, Scalar, floor_divmod, where
from .operands import IS_NEGATIVE, as_operand, refuse_if
from .pipeline import ArrayLike
from .promotion import INTEGRAL, REAL, SUPPORTED, promoted
from .registry import numpy_ref
from .ufunc import Compute, apply, binary, broadcasting_map, is_weak, typed, ufunc, unary

_ALWAYS = {True: lambda *_: True, False: lambda *_: False}


def _common_dtype(operands: Sequence[Any]) -> torch.dtype:
    return promoted(*(x if is_weak(x) else x.dtype for x in operands))


@functools.lru_cache(maxsize=1024)
def _in_dtype(function: Callable[..., Any], dtype: torch.dtype | None) -> prims.Elementwise:
    return prims.Elementwise(lambda *xs: function(*(x.to(dtype or x.dtype) for x in xs)))


def _arithmetic(
    function: Callable[..., Any], allowed: frozenset[torch.dtype] = SUPPORTED, bools: bool = False
) -> Compute:
    """`function` in the operands' common dtype. NumPy takes bools as int8 unless it has `bools`."""

    def compute(operands: Sequence[Any], dtype: torch.dtype | None) -> Any:
        common = _common_dtype(operands)
        if dtype is None:
            dtype = torch.int8 if common == torch.bool and not bools else common
        elif not torch.can_cast(common, dtype):
            raise refusal(TypeError, f"cannot cast {common} down to {dtype}; convert the inputs")
        dtypes.check_dtype(dtype, allowed, TypeError)
        return broadcasting_map(_in_dtype(function, dtype), typed(operands, dtype))

    return compute


@functools.lru_cache(maxsize=1024, typed=True)
def _raising_to(exponent: float) -> Compute:
    return _arithmetic(lambda base, _: base**exponent)


def _power(operands: Sequence[Any], dtype: torch.dtype | None) -> Any:
    exponent = operands[1]
    is_integer = not dtypes.is_inexact(dtype or _common_dtype(operands))
    # A constant exponent is multiplied out. Other floats stay operands, and share one kernel.
    is_constant = type(exponent) in (int, float) and (is_integer or exponent in (-1, 0, 0.5, 1, 2))
    compute = _raising_to(exponent) if is_constant else _arithmetic(operator.pow)
    result = compute(operands, dtype)
    why = "Integers to negative integer powers are not allowed; convert the base to a float"
    if is_integer and not is_weak(exponent):
        refuse_if(IS_NEGATIVE, exponent, ValueError, why)
    elif is_integer and exponent < 0:
        raise refusal(ValueError, why)
    return result


def _predicate(
    function: Callable[..., Any], allowed: frozenset[torch.dtype] = SUPPORTED
) -> Compute:
    """`function` of each operand in its own dtype."""

    def compute(operands: Sequence[Any], dtype: torch.dtype | None) -> Any:
        dtypes.check_dtype(dtype or torch.bool, dtypes.BOOL, TypeError, "the result")
        dtypes.check_dtype(_common_dtype(operands), allowed, TypeError)
        return broadcasting_map(_in_dtype(function, None), typed(operands, torch.bool))

    return compute


def _comparison(compare: Callable[[Any, Any], Any]) -> Compute:
    """Integers are compared exactly, whatever their dtypes, and Python's of any size."""

    def exactly(a: Scalar, b: Scalar) -> Scalar:
        common = promoted(a.dtype, b.dtype)
        if {a.dtype, b.dtype} <= INTEGRAL and common not in INTEGRAL:  # uint64 and a signed one
            unsigned = compare(a.to(torch.uint64), b.to(torch.uint64))
            return where(a < 0, compare(-1, 0), where(b < 0, compare(0, -1), unsigned))
        return compare(a.to(common), b.to(common))

    def compute(operands: Sequence[Any], dtype: torch.dtype | None) -> Any:
        common = _common_dtype(operands)
        if common in INTEGRAL:
            low, high = dtypes.value_range(common)
            beyond = [x if is_weak(x) and not low <= x <= high else 0 for x in operands]
            if any(beyond):
                return _predicate(_ALWAYS[compare(*beyond)])(operands, dtype)
        return _predicate(exactly)(typed(operands, common), dtype)

    return compute


add = binary("add", _arithmetic(operator.add, bools=True), "[-5, 2, 4]")
multiply = binary("multiply", _arithmetic(operator.mul, bools=True), "[-14, 0, 4]")
remainder = binary("remainder", _arithmetic(operator.mod, REAL), "[1, 0, 0]")
mod = binary("mod", _arithmetic(operator.mod, REAL), "[1, 0, 0]")
fmod = binary("fmod", _arithmetic(FUNCTIONS["fmod"], REAL), "[-1, 0, 0]")
floor_divide = binary("floor_divide", _arithmetic(operator.floordiv, REAL), "[-4, 0, 1]")
power = binary("power", _power, "[49, 0, 4]")
left_shift = binary("left_shift", _arithmetic(operator.lshift, INTEGRAL), "[-28, 0, 8]")
right_shift = binary("right_shift", _arithmetic(operator.rshift, INTEGRAL), "[-2, 0, 0]")

equal = binary("equal", _comparison(operator.eq), "[False, False, True]")
not_equal = binary("not_equal", _comparison(operator.ne), "[True, True, False]")
less = binary("less", _comparison(operator.lt), "[True, True, False]")
less_equal = binary("less_equal", _comparison(operator.le), "[True, True, True]")
greater = binary("greater", _comparison(operator.gt), "[False, False, False]")
greater_equal = binary("greater_equal", _comparison(operator.ge), "[False, False, True]")

logical_and = binary("logical_and", _predicate(FUNCTIONS["logical_and"]), "[True, False, True]")
logical_or = binary("logical_or", _predicate(FUNCTIONS["logical_or"]), "[True, True, True]")
logical_xor = binary("logical_xor", _predicate(FUNCTIONS["logical_xor"]), "[False, True, False]")
logical_not = unary("logical_not", _predicate(FUNCTIONS["logical_not"]), "[False, True, False]")

signbit = unary("signbit", _predicate(FUNCTIONS["signbit"], REAL), "[True, False, False]")
isinf = unary("isinf", _predicate(FUNCTIONS["isinf"]), "[True, False, True]")
isposinf = unary("isposinf", _predicate(FUNCTIONS["isposinf"], REAL), "[False, False, True]")
isneginf = unary("isneginf", _predicate(FUNCTIONS["isneginf"], REAL), "[True, False, False]")


@ufunc
def divmod(
    x1: ArrayLike,
    x2: ArrayLike,
    out1: TensorLike | None = None,
    out2: TensorLike | None = None,
    /,
    *,
    out: Any = None,
    where: ArrayLike = True,
    dtype: Any = None,
) -> tuple[TensorLike, TensorLike]:
    """`floor_divide` and `remainder` in one pass, as `numpy.divmod`.

    >>> refs.numpy.divmod(-7, 2)
    (tensor(-4), tensor(1))
    """
    if out is None:
        out = out1, out2
    elif out1 is not None or out2 is not None:
        raise refusal(TypeError, "got out both by position and by keyword; pass it once")
    return apply(_arithmetic(floor_divmod, REAL), [x1, x2], out, where, dtype)


@numpy_ref
def sinc(x: ArrayLike) -> TensorLike:
    """`sin(pi x) / (pi x)`, as `numpy.sinc`. Its derivatives are right at 0 and near it.

    >>> refs.numpy.sinc([0.0, 1.0]).tolist()
    [1.0, -0.0]
    """
    x = as_operand(x)
    return prims.map(_in_dtype(FUNCTIONS["sinc"], promoted(x.dtype, math.pi)), x)
