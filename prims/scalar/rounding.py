"""Rounding, division with a remainder, and shifts on Scalars. No operand value is an error."""

import torch

from ...meta import refusal
from .arithmetic import computed, partwise, true_divide, where
from .elementary import copysign
from .value import (
    FUNCTIONS,
    Scalar,
    ScalarLike,
    apply,
    as_scalar,
    elementwise,
    opaque,
    result_dtype,
)


@elementwise()
def floor(input: Scalar) -> Scalar:
    return partwise("floor", input) if input.dtype.is_floating_point else input


@elementwise()
def ceil(input: Scalar) -> Scalar:
    return -floor(-input) if input.dtype.is_floating_point else input


@elementwise("fix")
def trunc(input: Scalar) -> Scalar:
    return where(input < 0, ceil(input), floor(input))


@elementwise()
def round(input: Scalar) -> Scalar:
    return partwise("round", input) if input.dtype.is_floating_point else input


@elementwise()
def frac(input: Scalar) -> Scalar:
    return input - trunc(input)


def _divide_uint64(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """Halve the dividend so that signed division serves, then put the last bit right."""
    bits = apply("quot", (a >> 1).to(torch.int64), b.to(torch.int64)).to(torch.uint64) << 1
    estimate = where(b >= 2**63, 0, bits)
    quotient = estimate + (a - estimate * b >= b).to(torch.uint64)
    return where(b == 0, 0, quotient), where(b == 0, 0, a - quotient * b)


@opaque
def floor_divmod(input: ScalarLike, other: ScalarLike) -> tuple[Scalar, Scalar]:
    """Python's divmod. An integer zero divisor gives (0, 0), as in NumPy."""
    dtype = result_dtype(input, other)
    if dtype == torch.uint64:
        return _divide_uint64(as_scalar(input, dtype), as_scalar(other, dtype))
    a, b = computed(input, dtype), computed(other, dtype)
    left = apply("rem", a, b)
    overshot = (left != 0) & ((left < 0) != (b < 0))
    rest = where(overshot, left + b, left)
    if not dtype.is_floating_point:
        return (apply("quot", a, b) - overshot).to(dtype), rest.to(dtype)
    quotient = round((a - left) / b) - overshot
    quotient = where(b == 0, floor(a / b), where(quotient == 0, copysign(0, a / b), quotient))
    signed_zero = partwise("surrogate", copysign(0, b), rest)
    return quotient.to(dtype), where(rest == 0, signed_zero, rest).to(dtype)


FUNCTIONS["divmod"] = floor_divmod


@elementwise()
def floor_divide(input: ScalarLike, other: ScalarLike) -> Scalar:
    return floor_divmod(input, other)[0]


@elementwise()
def remainder(input: ScalarLike, other: ScalarLike) -> Scalar:
    return floor_divmod(input, other)[1]


@elementwise()
def fmod(input: ScalarLike, other: ScalarLike) -> Scalar:
    if result_dtype(input, other) == torch.uint64:
        return remainder(input, other)
    return partwise("rem", input, other)


@elementwise("divide")
def div(input: ScalarLike, other: ScalarLike, *, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is None:
        return true_divide(input, other)
    if rounding_mode not in ("floor", "trunc"):
        raise refusal(ValueError, f"rounding_mode is {rounding_mode!r}; pass 'floor' or 'trunc'")
    dtype = result_dtype(input, other)
    if rounding_mode == "floor" or not dtype.is_signed:
        return floor_divide(input, other)
    if dtype.is_floating_point:
        return trunc(true_divide(input, other))
    return partwise("quot", input, other)


def _shift_operands(input: ScalarLike, other: ScalarLike) -> tuple[Scalar, Scalar, Scalar]:
    dtype = result_dtype(input, other)
    count = computed(other, dtype)
    return computed(input, dtype), count, (count >= 0) & (count < 8 * dtype.itemsize)


@elementwise("lshift")
def bitwise_left_shift(input: ScalarLike, other: ScalarLike) -> Scalar:
    value, count, in_range = _shift_operands(input, other)
    return where(in_range, apply("shl", value, count), 0).to(result_dtype(input, other))


@elementwise("rshift")
def bitwise_right_shift(input: ScalarLike, other: ScalarLike) -> Scalar:
    dtype = result_dtype(input, other)
    value, count, in_range = _shift_operands(input, other)
    shifted = apply("shr", value, where(in_range, count, -1))
    if dtype == torch.uint64:  # clear the copies of the sign bit
        shifted = where(in_range, shifted & ~(-2 << (63 - count)), 0)
    return shifted.to(dtype)
