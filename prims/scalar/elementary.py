"""Magnitudes, powers, roots and transcendental functions on Scalars."""

import math
from collections.abc import Callable
from typing import cast

import torch

from ...meta import dtypes, refusal
from .arithmetic import binade, computed, inexact, maximum, minimum, partwise, unit_near, where
from .value import (
    FUNCTIONS,
    Scalar,
    ScalarLike,
    apply,
    as_scalar,
    check_representable,
    elementwise,
    from_parts,
    result_dtype,
)

_LONGEST_PRODUCT = 4  # a float power up to this is multiplied out, at one rounding a factor


def _real_op(op: str, *values: ScalarLike) -> Scalar:
    dtype = inexact(*values)
    if dtype.is_complex:
        raise refusal(TypeError, f"{op} takes real scalars; write it on .real and .imag")
    return apply(op, *(computed(value, dtype) for value in values)).to(dtype)


def _unary(op: str) -> Callable[[Scalar], Scalar]:
    def function(input: Scalar) -> Scalar:
        return _real_op(op, input)

    function.__name__ = op
    return elementwise()(function)


tanh, erf, expm1, log1p = map(_unary, ("tanh", "erf", "expm1", "log1p"))
FUNCTIONS.update(real=lambda input: input.real, imag=lambda input: input.imag)


@elementwise("arctan2")
def atan2(input: ScalarLike, other: ScalarLike) -> Scalar:
    return _real_op("atan2", input, other)


@elementwise()
def copysign(input: ScalarLike, other: ScalarLike) -> Scalar:
    return _real_op("copysign", input, other)


@elementwise()
def complex(real: Scalar, imag: ScalarLike) -> Scalar:
    return from_parts(real, as_scalar(imag, real.dtype))


@elementwise()
def isnan(input: Scalar) -> Scalar:
    return input != input


@elementwise()
def isinf(input: Scalar) -> Scalar:
    if input.dtype.is_complex:
        return isinf(input.real) | isinf(input.imag)
    return abs(input) == math.inf if input.dtype.is_floating_point else isnan(input)


@elementwise()
def isposinf(input: Scalar) -> Scalar:
    return isinf(input) & ~signbit(input)


@elementwise()
def isneginf(input: Scalar) -> Scalar:
    return isinf(input) & signbit(input)


@elementwise()
def isfinite(input: Scalar) -> Scalar:
    if input.dtype.is_complex:
        return isfinite(input.real) & isfinite(input.imag)
    return abs(input) < math.inf if input.dtype.is_floating_point else ~isnan(input)


@elementwise()
def signbit(input: Scalar) -> Scalar:
    if input.dtype.is_complex:
        raise refusal(TypeError, "a complex number has no sign; write it on .real and .imag")
    return (copysign(1, input) if input.dtype.is_floating_point else input) < 0


@elementwise("absolute")
def abs(input: Scalar) -> Scalar:
    if input.dtype.is_complex:
        return hypot(input.real, input.imag)
    return partwise("abs", input) if input.dtype.is_signed else input


@elementwise("sgn")
def sign(input: Scalar) -> Scalar:
    if input.dtype.is_complex:
        return where(input == 0, 0, input / abs(input))
    zero, one = as_scalar(0, input.dtype), as_scalar(1, input.dtype)
    return where(input > 0, one, where(input < 0, -1, zero)).to(input.dtype)


@elementwise()
def hypot(input: ScalarLike, other: ScalarLike) -> Scalar:
    dtype = inexact(input, other)
    a, b = computed(input, dtype), computed(other, dtype)
    unit = unit_near(maximum(binade(a), binade(b)))
    p, q = a * (1 / unit), b * (1 / unit)
    length = where((a == 0) & (b == 0), 0, sqrt(p * p + q * q) * unit)
    return where(isinf(a) | isinf(b), abs(where(isinf(a), a, b)), length).to(dtype)


@elementwise()
def exp(input: Scalar) -> Scalar:
    if not input.dtype.is_complex:
        return _real_op("exp", input)
    x, y = input.widened().parts
    turned = where((y == 0) & isinf(x), y, exp(x) * sin(y))
    return from_parts(exp(x) * cos(y), turned).to(input.dtype)


@elementwise()
def log(input: Scalar) -> Scalar:
    if not input.dtype.is_complex:
        return _real_op("log", input)
    z = input.widened()
    return from_parts(log(abs(z)), atan2(z.imag, z.real)).to(input.dtype)


@elementwise()
def sqrt(input: Scalar) -> Scalar:
    if not input.dtype.is_complex:
        return _real_op("sqrt", input)
    x, y = input.widened().parts
    larger = where(isinf(y), math.inf, sqrt(0.5 * abs(x) + hypot(0.5 * x, 0.5 * y)))
    smaller = where(isinf(y), y, where(larger == 0, y, 0.5 * y / larger))
    upper = ~signbit(y)
    left = from_parts(where(upper, smaller, -smaller), where(upper, larger, -larger))
    return where(x < 0, left, from_parts(larger, smaller)).to(input.dtype)


def odd(of_size: Callable[[Scalar], Scalar], x: Scalar) -> Scalar:
    """An odd function, from its values at |x|. Unlike `copysign`, this keeps the slope at 0."""
    negative = signbit(x)
    result = of_size(where(negative, -x, x))
    return where(negative, -result, result)


def _half_exp(x: Scalar) -> Scalar:
    """exp(x) / 2, also where exp(x) overflows."""
    root = _real_op("exp", 0.5 * x)
    return 0.5 * root * root


@elementwise()
def sinh(input: Scalar) -> Scalar:
    def of_size(m: Scalar) -> Scalar:
        grown = expm1(m)
        return where(m > 20, _half_exp(m), 0.5 * (grown + grown / (grown + 1)))

    return odd(of_size, computed(input, inexact(input))).to(inexact(input))


@elementwise()
def cosh(input: Scalar) -> Scalar:
    x = computed(input, inexact(input))
    return (_half_exp(x) + _half_exp(-x)).to(inexact(input))


@elementwise()
def sin(input: Scalar) -> Scalar:
    if not input.dtype.is_complex:
        return _real_op("sin", input)
    x, y = input.widened().parts
    return from_parts(sin(x) * cosh(y), cos(x) * sinh(y)).to(input.dtype)


@elementwise()
def cos(input: Scalar) -> Scalar:
    if not input.dtype.is_complex:
        return _real_op("cos", input)
    x, y = input.widened().parts
    return from_parts(cos(x) * cosh(y), -sin(x) * sinh(y)).to(input.dtype)


@elementwise()
def square(input: Scalar) -> Scalar:
    return pow(input, 2)


@elementwise()
def reciprocal(input: Scalar) -> Scalar:
    return 1 / input


@elementwise()
def rsqrt(input: Scalar) -> Scalar:
    return (1 / sqrt(input.widened())).to(inexact(input))


@elementwise("expit")
def sigmoid(input: Scalar) -> Scalar:
    return (1 / (1 + exp(-computed(input, inexact(input))))).to(inexact(input))


@elementwise()
def logaddexp(input: ScalarLike, other: ScalarLike) -> Scalar:
    dtype = inexact(input, other)
    a, b = computed(input, dtype), computed(other, dtype)
    high, low = where(a < b, b, a), where(a < b, a, b)
    return (high + log1p(exp(where(isinf(a) & (a == b), 0, low - high)))).to(dtype)


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """Square and multiply, wrapping as the dtype does. A negative exponent truncates to 0."""
    result, factor = as_scalar(1, base.dtype), base
    for bit in range(8 * base.dtype.itemsize):
        result = where((exponent >> bit) & 1 != 0, result * factor, result)
        factor = factor * factor
    return where((exponent < 0) & (abs(base) != 1), 0, result)


@elementwise("power")
def pow(input: ScalarLike, exponent: ScalarLike) -> Scalar:
    dtype = result_dtype(input, exponent)
    base = as_scalar(input, dtype).widened()
    if not dtypes.is_inexact(dtype):
        if isinstance(exponent, int) and exponent < 0:
            raise refusal(
                RuntimeError, f"an integer has no power of exponent={exponent}; cast it to a float"
            )
        check_representable("exponent", exponent, dtype)
        return _integer_power(base, as_scalar(exponent, base.dtype)).to(dtype)
    if isinstance(exponent, (int, float)):
        if exponent in range(-1, _LONGEST_PRODUCT + 1):
            factors = [1 / base] if exponent < 0 else [base] * int(exponent)
            return as_scalar(math.prod(factors[1:], start=(factors or [1])[0]), dtype)
        if exponent == 0.5 and not dtype.is_complex:
            return sqrt(base).to(dtype)
    power = as_scalar(exponent, base.dtype)
    if dtype.is_complex:
        of_zero = where(power.real > 0, 0, as_scalar(math.nan * (1 + 1j), base.dtype))
        return where(power == 0, 1, where(base == 0, of_zero, exp(power * log(base)))).to(dtype)
    return apply("pow", base, power).to(dtype)


def _normalize_bound(name: str, bound: ScalarLike | None, dtype: torch.dtype) -> ScalarLike | None:
    """Return the clamp bound `name`, or None if it excludes no value of the integer `dtype`."""
    if bound is None or isinstance(bound, Scalar):
        return bound
    if dtypes.is_inexact(dtype):
        check_representable(name, bound, dtypes.computation_dtype(dtype))
        return bound
    low, high = dtypes.value_range(dtype)
    bound = cast(int, bound)
    if low <= bound <= high:
        return bound
    if (bound < low) == (name == "min"):
        return None
    raise refusal(RuntimeError, f"clamp's {name}={bound} is outside the range of {dtype}")


@elementwise("clip", "clamp_min")
def clamp(input: Scalar, min: ScalarLike | None = None, max: ScalarLike | None = None) -> Scalar:
    input = input.to(result_dtype(input, *(x for x in (min, max) if x is not None)))
    min, max = _normalize_bound("min", min, input.dtype), _normalize_bound("max", max, input.dtype)
    # Not maximum() alone, which would halve the gradient at a bound.
    if min is not None:
        input = where(input >= min, input, maximum(input, min))
    return input if max is None else where(input <= max, input, minimum(input, max))


@elementwise()
def clamp_max(input: Scalar, max: ScalarLike) -> Scalar:
    return clamp(input, max=max)


@elementwise()
def relu(input: Scalar, inplace: bool = False) -> Scalar:
    return where(input <= 0, 0, input)


@elementwise()
def fmax(input: Scalar, other: Scalar) -> Scalar:
    return where((input >= other) | (other != other), input, other)


@elementwise()
def fmin(input: Scalar, other: Scalar) -> Scalar:
    return where((input <= other) | (other != other), input, other)


@elementwise()
def full_like(input: Scalar, fill_value: ScalarLike, *, dtype: torch.dtype | None = None) -> Scalar:
    check_representable("fill_value", fill_value, dtype or input.dtype)
    return as_scalar(fill_value, dtype or input.dtype)


@elementwise()
def zeros_like(input: Scalar, *, dtype: torch.dtype | None = None) -> Scalar:
    return full_like(input, 0, dtype=dtype)


@elementwise()
def ones_like(input: Scalar, *, dtype: torch.dtype | None = None) -> Scalar:
    return full_like(input, 1, dtype=dtype)
